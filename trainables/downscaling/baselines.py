"""Predictions that need no network."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .grids import Grids, Samples
from .ridge import Ridge, best_penalty
from .scales import Scales, filled, interpolate

_MAX_RIDGE_SAMPLES = 4096  # bounds the memory and time of the decomposition


class Baselines:
    def __init__(self, grids: Grids, scales: Scales) -> None:
        self._train = grids.splits["train"]
        self._factor = grids.factor
        self._scales = scales

    def _filled(self, coarse: Tensor) -> Tensor:
        return filled(coarse, self._scales.coarse_mean.to(coarse.device))

    def bilinear(self, batch: Sequence[Tensor]) -> Tensor:
        return interpolate(self._filled(batch[0])[:, : len(self._scales.detail)], self._factor)

    def bicubic(self, batch: Sequence[Tensor]) -> Tensor:
        return interpolate(self._filled(batch[0])[:, : len(self._scales.detail)], self._factor, "bicubic")

    def ridge(self, batch: Sequence[Tensor]) -> Tensor:
        smooth = self.bilinear(batch)
        if batch[0].shape[1:] != self._train.coarse.shape[1:]:  # It has no answer for a patch.
            return torch.full_like(smooth, torch.nan)
        ridge, penalty = self._fitted
        return smooth + ridge.predict(self._features(batch[0]), penalty).view(smooth.shape)

    def _features(self, coarse: Tensor) -> Tensor:
        return (self._filled(coarse) / self._scales.coarse_spread.to(coarse.device)).flatten(1)

    @cached_property
    def _fitted(self) -> tuple[Ridge, float]:
        stride = -(-len(self._train.fine) // _MAX_RIDGE_SAMPLES)
        train = Samples(*(part[::stride] for part in self._train))
        features = self._features(train.coarse)
        residuals = (train.fine - self.bilinear(train)).where(train.valid, torch.nan).flatten(1)
        return Ridge(features, residuals), best_penalty(features, residuals)
