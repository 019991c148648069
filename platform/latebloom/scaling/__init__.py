"""Scaling laws, and advice on how many workers to give a trial."""
