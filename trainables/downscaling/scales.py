"""Interpolation over gaps, and the normalisation that the training split alone decides."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .grids import Samples


def filled(coarse: Tensor, fallback: Tensor) -> Tensor:
    """Spread values two cells into the gaps, which is as far as bicubic interpolation looks."""
    for _ in range(2):
        known = ~coarse.isnan()
        near = F.avg_pool2d(coarse.nan_to_num(), 3, 1, 1) / F.avg_pool2d(known.to(coarse.dtype), 3, 1, 1)
        coarse = coarse.where(known, near)
    return torch.where(coarse.isnan(), fallback, coarse)


def interpolate(coarse: Tensor, factor: tuple[int, int], mode: str = "bilinear") -> Tensor:
    size = coarse.shape[2] * factor[0], coarse.shape[3] * factor[1]
    return F.interpolate(coarse, size, mode=mode, align_corners=False)


class Scales(NamedTuple):
    """Each is (channels, 1, 1)."""

    coarse_mean: Tensor
    coarse_spread: Tensor
    static_mean: Tensor
    static_spread: Tensor
    detail: Tensor  # the root-mean-square error of bilinear interpolation


def _average(values: Tensor) -> Tensor:
    return values.nanmean((0, 2, 3), dtype=torch.float64).float().nan_to_num()[:, None, None]


def _size(values: Tensor) -> Tensor:
    size = _average(values.square()).sqrt()
    return size.where(size > 0, 1)


def measure(train: Samples, factor: tuple[int, int]) -> Scales:
    coarse_mean = _average(train.coarse)
    static_mean = _average(train.static)
    smooth = interpolate(filled(train.coarse, coarse_mean)[:, : train.fine.shape[1]], factor)
    detail = _size((train.fine - smooth).where(train.valid, torch.nan))
    return Scales(
        coarse_mean, _size(train.coarse - coarse_mean), static_mean, _size(train.static - static_mean), detail
    )
