"""What to train next, and replay of those decisions on recorded curves."""
