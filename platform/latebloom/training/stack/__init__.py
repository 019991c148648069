"""Several trials' steps and evaluations, computed at once under `torch.func.vmap`."""
