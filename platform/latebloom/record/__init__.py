"""What a sweep stores: events, checkpoints and the tables derived from them."""
