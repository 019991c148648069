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
_WIDTH = 0.7  # of what Scott's rule gives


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
        rows = np.where(np.isnan(good.rows), 0, good.rows)
        counts = weights.sum(axis=0)
        means = (weights * rows).sum(axis=0) / np.maximum(counts, 1e-9)
        variances = ((weights * (rows - means) ** 2).sum(axis=0) + _EVEN_VARIANCE) / (counts + 1)
        agreement = np.maximum(1 - variances / _EVEN_VARIANCE, 0.05)
        scott = (counts + 1) ** (-1 / (len(distributions) + 4))
        self._widths = np.minimum(_WIDTH * scott * np.sqrt(variances / agreement), 1)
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
        # The squared gaps along the ranges are summed as products of matrices, which is many times faster.
        ours, ours_known = self._in_widths(at)
        theirs, theirs_known = self._in_widths(group.rows)
        heights = -np.log(np.minimum(math.sqrt(2 * math.pi) * self._widths, 1))
        totals = (ours_known * heights - ours**2 / 2) @ theirs_known.T  # (rows, trials)
        totals += ours @ theirs.T - ours_known @ (theirs**2 / 2).T
        for column in np.flatnonzero(self._is_choice):
            other = self._switch_chances[column]
            same = other + (1 - other) * self._options[column]
            gaps = at[:, column, None] - group.rows[:, column]
            totals += np.where(np.isnan(gaps), 0, np.where(gaps == 0, math.log(same), math.log(other)))
        peaks = totals.max(axis=1, initial=0)  # taken out, or hundreds of dimensions would overflow
        sums = np.exp(totals - peaks[:, None]) @ group.weights + np.exp(-peaks)
        return peaks + np.log(sums / (group.weights.sum() + 1))

    def _in_widths(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of the ranges, with 0 for everything else, and a 1 for each such value."""
        is_known = ~(np.isnan(rows) | self._is_choice)
        return np.where(is_known, rows / self._widths, 0), is_known.astype(float)
