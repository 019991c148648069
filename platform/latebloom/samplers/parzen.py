"""Parzen estimators: densities over a space, with a kernel round each trial. Rows are as in `positions.py`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latebloom.config.space import Choice, Space

_GOOD_FRACTION = 0.1
_FEWEST_GOOD = 2
_MOST_GOOD = 25
_MOST_OTHERS = 200  # bounds the cost of a sample, which the driver pays between jobs
_EVEN_VARIANCE = 1 / 12  # of a quantile that is drawn evenly
_WIDTH = 1.0
_PRIOR = 1.0
_ARD = 0.5


class Group(NamedTuple):
    """Trials, and how much each counts."""

    rows: np.ndarray  # (trials, dimensions)
    weights: np.ndarray  # (trials,)

    def scaled(self, factor: float) -> "Group":
        return Group(self.rows, self.weights * factor)


def joined(groups: Sequence[Group]) -> Group:
    return Group(np.concatenate([each.rows for each in groups]), np.concatenate([each.weights for each in groups]))


def split(ranks: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The numbers and the weights of the good trials, and those of the others. A failure, at rank 1, is never good."""
    order = np.argsort(ranks, kind="stable")
    count = min(max(math.ceil(_GOOD_FRACTION * len(order)), _FEWEST_GOOD), _MOST_GOOD, int((ranks < 1).sum()))
    others = order[count:]
    if len(others) > _MOST_OTHERS:
        others = others[np.linspace(0, len(others) - 1, _MOST_OTHERS).astype(int)]
    return [(order[:count], np.arange(count, 0, -1) * 2 / (count + 1)), (others, np.ones(len(others)))]


class Kernel:
    """Narrow along the dimensions on which the good trials agree, and wide along the others.

    Along a range it is a normal curve. Along a choice it keeps the trial's option or, with a chance, takes any. Where
    a trial has no value it is even.
    """

    def __init__(self, space: Space, good: Group) -> None:
        distributions = [dimension.distribution for dimension in space.dimensions]
        self._options = np.array([each.count if isinstance(each, Choice) else 0 for each in distributions])
        self._is_choice = self._options > 0
        weights = good.weights[:, None] * ~np.isnan(good.rows)  # (trials, dimensions)
        rows = np.nan_to_num(good.rows)
        counts = weights.sum(axis=0)
        means = (weights * rows).sum(axis=0) / np.maximum(counts, 1e-9)
        variances = ((weights * (rows - means) ** 2).sum(axis=0) + _PRIOR * _EVEN_VARIANCE) / (counts + _PRIOR)
        agreement = np.maximum(1 - variances / _EVEN_VARIANCE, 0.05)
        scott = (counts + 1) ** (-1 / (len(distributions) + 4))
        self._widths = np.minimum(_WIDTH * scott * np.sqrt(variances) / agreement**_ARD, 1)
        self._switch_chances = np.clip(2 / (counts + 2), 0.15, 1)

    def draw(self, group: Group, count: int, generator: np.random.Generator) -> np.ndarray:
        """(count, dimensions), inside the space."""
        centres = group.rows[generator.choice(len(group.rows), count, p=group.weights / group.weights.sum())]
        evenly = generator.random(centres.shape)
        moved = np.clip(centres, 0, 1) + self._widths * generator.standard_normal(centres.shape)
        quantiles = np.where(np.isnan(centres), evenly, 1 - np.abs(1 - moved % 2))  # reflected at the ends
        stays = (centres >= 0) & (generator.random(centres.shape) >= self._switch_chances)
        return np.where(self._is_choice, np.where(stays, centres, np.floor(evenly * self._options)), quantiles)

    def density(self, group: Group, at: np.ndarray) -> np.ndarray:
        """The logarithm of the group's density at each row, over the even one. One more trial is spread evenly."""
        gaps = at[:, None, :] - group.rows  # (rows, trials, dimensions)
        logs = -0.5 * (gaps / self._widths) ** 2 - np.log(np.minimum(2.5 * self._widths, 1))
        if self._is_choice.any():
            other = self._switch_chances
            same = other + (1 - other) * np.maximum(self._options, 1)
            logs = np.where(self._is_choice, np.where(gaps == 0, np.log(same), np.log(other)), logs)
        logs[np.isnan(gaps)] = 0
        totals = logs.sum(axis=2)
        peaks = totals.max(axis=1, initial=0)  # taken out, or hundreds of dimensions would overflow
        sums = np.exp(totals - peaks[:, None]) @ group.weights + np.exp(-peaks)
        return peaks + np.log(sums / (group.weights.sum() + 1))
