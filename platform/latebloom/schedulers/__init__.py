"""Which trial to train next and how far: a base class, and a file for each algorithm."""
