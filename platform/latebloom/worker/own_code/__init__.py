"""Trials of a function or a script, which have a training loop of their own."""
