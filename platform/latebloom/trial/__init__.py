"""The worker side of a search: the loop joined to its checkpoints, driven by orders."""
