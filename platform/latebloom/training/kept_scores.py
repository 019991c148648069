"""Every sample's scores, for a metric that ranks them and so cannot be a sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from latebloom.errors import InputError

MOST_SCORES = 20_000_000  # samples times classes, in one split


class Scored(NamedTuple):
    scores: Tensor  # (samples, classes), or (samples, 1) for two classes
    target: Tensor  # (samples,)
    weight: Tensor  # (samples,)


class KeptScores:
    """Batches in main memory, which are joined only when they are read."""

    def __init__(self, *parts: Scored) -> None:
        self._parts = list(parts)
        self._count = sum(part.scores.numel() for part in parts)

    def extend(self, other: "KeptScores") -> None:
        self._count += other._count
        if self._count > MOST_SCORES:
            raise InputError(
                f"auroc keeps every score of a split, and this one has more than {MOST_SCORES:,} (samples times "
                "classes). Score fewer with loop.max_batches, or with loop.full_train: false for the training set."
            )
        self._parts += other._parts

    def whole(self) -> Scored:
        widths = sorted({part.scores.shape[1] for part in self._parts})
        if len(widths) > 1:
            raise InputError(
                f"auroc got {widths[0]} scores a sample in one batch and {widths[-1]} in another. "
                "Put the classes along the last axis."
            )
        if len(self._parts) == 1:
            return self._parts[0]
        return Scored(*map(torch.cat, zip(*self._parts, strict=True)))

    def joined(self) -> "KeptScores":
        return KeptScores(self.whole())
