"""`loop.mup`: maximal-update parametrisation of a task's own model, through its initial weights and its optimizer."""
