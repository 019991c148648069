"""Which configuration to try next: a base class, and a file for each algorithm."""
