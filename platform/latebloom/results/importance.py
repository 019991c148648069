"""Which searched values bear on a trial's rank by more than chance would, by permutation tests.

Only ranks are used, so a huge loss or a divergence counts as a last place and no more. Errors are left out of that, as
a few with another cause would hide any effect on the metric. Failures get a test of their own.

Each parameter is tested on what the others that matter leave unexplained. Without that, one that a sampler merely
settles on would seem to matter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from statistics import NormalDist
from typing import Any

import numpy as np

from latebloom.config.space import Choice, Dimension, Range
from latebloom.config.space_changes import is_number
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

FEWEST_TRIALS = 8
_FALSE_ALARMS = 0.05  # the chance of naming any parameter where none matters
_FOR_FAILURES = 0.01  # the part of that which goes to the test of failures, if there are any
_MOST_TRIALS = 1000  # A larger search is sampled evenly along its ranking.
_SHUFFLES = 1000  # or more, where many parameters share the false alarms
_MOST_SHUFFLES = 5000
_MOST_WAVES = 8  # cosines that describe the effect of a number
_MOST_CHOICES = 50


@dataclass(frozen=True)
class Importance:
    trials: int  # that have the parameter and a result
    chance: float | None  # of so strong a link without any effect; None where it cannot be tested
    matters: bool = False
    share: float = 0.0  # of the variation in rank that only it explains, if it matters
    best_value: Any = None  # if it matters: of those tried, the one that does best once the others are allowed for
    causes_failures: bool = False  # whether errors, divergence and skips depend on it


@dataclass(frozen=True)
class _Column:
    rows: np.ndarray  # of the trials that have the parameter
    shapes: np.ndarray  # (trials, forms that its effect may take); 0 in the other rows
    weights: np.ndarray  # of those forms in its own test, as a trend or one peak is likelier than many
    smooth: np.ndarray  # (rows, forms): fewer forms, for finding where it does best


def compared_trials(ranking: Sequence[TrialState]) -> list[TrialState]:
    """Those whose rank says something of their values."""
    return [trial for trial in ranking if trial.evaluations or trial.status.is_failed]


def importances(ranking: Sequence[TrialState], dimensions: Sequence[Dimension]) -> dict[str, Importance]:
    """By key: those that matter, the largest share first, then the others from the least likely to be chance."""
    trials = compared_trials(ranking)
    ran = [trial for trial in trials if not _is_error(trial)]
    sample = _sample(trials)
    failed = np.array([trial.status.is_failed for trial in sample], dtype=float)
    causing_failures = _Tests(failed, sample, dimensions, _FOR_FAILURES).select()
    sample = _sample(ran)
    tests = _Tests(_scores(sample), sample, dimensions, _FALSE_ALARMS - (_FOR_FAILURES if failed.any() else 0))
    mattering = tests.select()
    shares = tests.shares(mattering)

    found = {}
    for key in (dimension.key for dimension in dimensions):
        others = [other for other in mattering if other != key]
        found[key] = Importance(
            trials=sum(key in trial.point for trial in ran),
            chance=tests.chance(key, others) if key in tests.columns else None,
            matters=key in mattering,
            share=shares.get(key, 0.0),
            best_value=sample[tests.best_row(key, others)].point[key] if key in mattering else None,
            causes_failures=key in causing_failures,
        )

    def order(key: str) -> tuple[bool, float, bool, float]:
        each = found[key]
        return not each.matters, -each.share, not each.causes_failures, each.chance or math.inf

    return {key: found[key] for key in sorted(found, key=order)}


def _is_error(trial: TrialState) -> bool:
    return trial.status in (TrialStatus.ERROR, TrialStatus.RULED_OUT) or trial.has_open_error


def _sample(ranking: list[TrialState]) -> list[TrialState]:
    return ranking[:: math.ceil(len(ranking) / _MOST_TRIALS) or 1]


def _scores(ranking: Sequence[TrialState]) -> np.ndarray:
    """Ranks, spread as a normal variable is. Ties share one, or their order would look like an effect."""
    scores: list[float] = []
    for _, tied in groupby(ranking, key=lambda trial: trial.best_value if trial.usable else None):
        count = len(list(tied))
        middle = len(scores) + (count + 1) / 2
        scores += [NormalDist().inv_cdf(middle / (len(ranking) + 1))] * count
    return np.array(scores)


def _column(dimension: Dimension, trials: Sequence[TrialState], scores: np.ndarray) -> _Column | None:
    """None if too few trials have it, or they do not differ in it or in their results."""
    distribution = dimension.distribution
    values = {row: trial.point[dimension.key] for row, trial in enumerate(trials) if dimension.key in trial.point}
    numbers: dict[int, Any]
    if isinstance(distribution, Choice) and not all(map(is_number, distribution.values)):
        numbers = {row: distribution.position(value) for row, value in values.items()}
        describe = _choices
    else:
        numbers = values
        describe = partial(_waves, log=isinstance(distribution, Range) and distribution.log)
    # A trial from before the key was searched may have had no number for it, as with a `clip_norm` of null.
    numbers = {row: number for row, number in numbers.items() if is_number(number)}
    rows = np.array(list(numbers), dtype=int)
    if len(rows) < FEWEST_TRIALS or len(set(numbers.values())) < 2 or not np.ptp(scores[rows]):
        return None
    own, weights, smooth = describe(np.array(list(numbers.values()), dtype=float))
    shapes = np.zeros((len(trials), own.shape[1]))
    shapes[rows] = own - own.mean(axis=0)
    return _Column(rows, shapes, weights, smooth)


def _choices(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A form for each of the commonest."""
    distinct, counts = np.unique(positions, return_counts=True)
    commonest = distinct[np.argsort(-counts, kind="stable")[:_MOST_CHOICES]]
    shapes = (positions[:, None] == commonest).astype(float)
    return shapes, np.ones(len(commonest)), shapes


def _waves(numbers: np.ndarray, log: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cosines over a blend of the values' ranks and their own scale, which suits crowded and sparse stretches."""
    distinct, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2) / len(numbers)
    scaled = np.log(distinct) if log and distinct[0] > 0 else distinct
    places = (ranks + np.interp(scaled, scaled[[0, -1]], ranks[[0, -1]]))[inverse] / 2
    orders = 1 + np.arange(min(len(distinct) - 1, max(len(numbers) // 6, 2), _MOST_WAVES))
    # Cosines are level at both ends, so only a polynomial shows a trend that goes on beyond the range.
    smooth = np.vander(places - 0.5, min(len(orders), 3) + 1)
    return np.cos(np.pi * places[:, None] * orders), np.minimum(2 / orders, 1) ** 1.5, smooth


class _Tests:
    """Freedman and Lane's test: what the given parameters leave unexplained is shuffled among the trials."""

    def __init__(
        self, scores: np.ndarray, trials: Sequence[TrialState], dimensions: Sequence[Dimension], false_alarms: float
    ) -> None:
        self.columns = {each.key: column for each in dimensions if (column := _column(each, trials, scores))}
        self._scores = scores
        self._level = false_alarms / max(len(self.columns), 1)
        self._chances: dict[tuple[str, ...], float] = {}
        self._shuffles: dict[int, np.ndarray] = {}  # by the number of trials

    def select(self) -> list[str]:
        """Adds the clearest while it is beyond chance, then drops any that the later ones explain."""
        chosen: list[str] = []
        while rest := [key for key in self.columns if key not in chosen]:
            clear = [key for key in rest if self.chance(key, chosen) <= self._level]
            if not clear:
                break
            chosen.append(min(clear, key=lambda key: np.divide(*self._unexplained([*chosen, key]))))
        for key in chosen[:-1]:
            if self.chance(key, [other for other in chosen if other != key]) > self._level:
                chosen.remove(key)
        return chosen

    def chance(self, key: str, given: list[str]) -> float:
        asked = (key, *sorted(given))
        if asked not in self._chances:
            self._chances[asked] = self._test(self.columns[key], given)
        return self._chances[asked]

    def shares(self, keys: list[str]) -> dict[str, float]:
        """Of the scores' variance: what is lost without each, less what its forms would explain by chance."""
        if not keys:
            return {}
        left, freedom = self._unexplained(keys)
        shares = {}
        for key in keys:
            without, more_freedom = self._unexplained([other for other in keys if other != key])
            shares[key] = max(without - left * more_freedom / freedom, 0.0)
        # Parameters that move together can each mask the other, and then their shares overlap.
        return {key: share / max(sum(shares.values()), 1.0) for key, share in shares.items()}

    def best_row(self, key: str, given: list[str]) -> int:
        column = self.columns[key]
        forms = np.column_stack([column.smooth, self._span(given, column.rows)])
        coefficients = np.linalg.lstsq(forms, self._scores[column.rows])[0]
        return int(column.rows[np.argmin(column.smooth @ coefficients[: column.smooth.shape[1]])])

    def _unexplained(self, keys: list[str]) -> tuple[float, int]:
        """The share of the scores' variance, and its degrees of freedom."""
        span = self._span(keys, np.arange(len(self._scores)))
        left = self._scores - span @ (span.T @ self._scores)
        return float(left.var() / self._scores.var()), max(len(left) - span.shape[1], 1)

    def _test(self, column: _Column, given: list[str]) -> float:
        span = self._span(given, column.rows)
        scores = self._scores[column.rows]
        left = scores - span @ (span.T @ scores)
        shapes = column.shapes[column.rows] * column.weights
        shapes -= span @ (span.T @ shapes)
        if left @ left < 1e-9 or np.abs(shapes).max() < 1e-9:
            return 1.0
        shuffled = left[self._orders(len(left))]  # (shuffles, trials), the first as it is
        variation = left @ left - np.square(shuffled @ span).sum(axis=1)
        links = np.square(shuffled @ shapes).sum(axis=1) / np.maximum(variation, 1e-12)
        return float(np.mean(links >= links[0] * (1 - 1e-9)))

    def _span(self, keys: list[str], rows: np.ndarray) -> np.ndarray:
        """Orthonormal columns for a constant and the effects of these parameters."""
        shapes = np.column_stack([np.ones(len(rows)), *(self.columns[key].shapes[rows] for key in keys)])
        vectors, sizes, _ = np.linalg.svd(shapes, full_matrices=False)
        return vectors[:, sizes > 1e-9 * sizes[0]]

    def _orders(self, count: int) -> np.ndarray:
        """Seeded, so that a record always gives the same report."""
        if count not in self._shuffles:
            orders = np.tile(np.arange(count), (max(_SHUFFLES, min(math.ceil(2 / self._level), _MOST_SHUFFLES)), 1))
            orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
            self._shuffles[count] = orders
        return self._shuffles[count]
