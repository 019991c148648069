"""A user's second module, which a loaded model must do without."""

SCALE = 3.0


def squash(x):
    return SCALE * x.tanh()
