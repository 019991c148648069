"""What a sweep stores: the record of events, checkpoints, and the tables derived from them."""
