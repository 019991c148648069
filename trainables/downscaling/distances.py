"""Errors between predicted and true grids (n, channels, H, W), over the `valid` cells (n, 1, H, W)."""

import torch
from torch import Tensor
from torch.nn import functional as F

import latebloom as lb


def gradient_difference(error: Tensor, valid: Tensor) -> lb.Mean:
    """The squared error in the step between neighbouring cells, along both axes, where both are valid."""
    steps = [error.diff(dim=axis).flatten(2) for axis in (2, 3)]
    pairs = [(valid[:, :, 1:] & valid[:, :, :-1]).flatten(2), (valid[..., 1:] & valid[..., :-1]).flatten(2)]
    return lb.mean(torch.cat(steps, 2).square(), torch.cat(pairs, 2))


def alignment(predicted: Tensor, true: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine of the angle between the vectors, and the valid cells where the true one has a direction."""
    return F.cosine_similarity(predicted, true, dim=1), valid[:, 0] & (true != 0).any(1)
