"""A tree-structured Parzen estimator: of points drawn near the good trials, the one least like the other trials."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latebloom.config.space import Choice, Dimension, Point, Space
from latebloom.samplers.base import TPE_STARTUP, EarlierSweep, TrialHistory
from latebloom.samplers.earlier import varied_keys
from latebloom.samplers.merit import has_result, leads, ranks
from latebloom.samplers.parzen import Group, Kernel, joined, split
from latebloom.samplers.positions import positions
from latebloom.samplers.prior import Prior
from latebloom.samplers.random import Random

_RANDOM_EVERY = 6  # most results are early ones, and TPE alone would crowd around whatever starts fastest
_CANDIDATES = 24
_MOST_STARTING = 64


class Tpe(Random):
    """It learns from every trial that has a result: paused, pruned and running as well as finished.

    A point depends only on the seed, its index and the history, so a resume needs no state.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._columns = {dimension.key: column for column, dimension in enumerate(space.dimensions)}
        self._is_conditional = any(dimension.when for dimension in space.dimensions)
        self._priors: list[Prior] = []
        self._rows: dict[int, tuple[Point, np.ndarray]] = {}  # by a point's id, which holding the point keeps its own

    def learn_from(self, earlier: Sequence[EarlierSweep]) -> None:
        self._priors = [Prior(self.space, sweep) for sweep in earlier if varied_keys(self.space, sweep)]

    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        scored = [trial for trial in history if has_result(trial)]
        is_ready = len(scored) >= TPE_STARTUP or self._priors
        if not is_ready or index % _RANDOM_EVERY == 0 or not self.space.dimensions:
            return super().sample(index, fixed, history)
        good, others = self._groups(scored)
        if not good.weights.any():  # Every trial has failed.
            return super().sample(index, fixed, history)
        # Trials that have only just started count as poor, so that workers do not all go to one place.
        starting = [trial for trial in history[-_MOST_STARTING:] if not has_result(trial)]
        others = joined([others, Group(self._positions(starting), np.ones(len(starting)))])
        kernel = Kernel(self.space, good)
        candidates = kernel.draw(good, _CANDIDATES, np.random.default_rng([self.seed % 2**64, index]))
        judged = candidates
        if fixed or self._is_conditional:
            judged = positions(self.space, [self._point(row, fixed) for row in candidates])
        scores = kernel.density(good, judged) - kernel.density(others, judged)
        return self._point(candidates[scores.argmax()], fixed)

    def _groups(self, scored: Sequence[TrialHistory]) -> tuple[Group, Group]:
        """The good trials and the others, with those of earlier sweeps."""
        own = ranks(scored)
        (best, weights), (rest, rest_weights) = split(own)
        shown = np.concatenate([best, rest])
        rows = self._positions([scored[number] for number in shown.tolist()])
        gains = leads([scored[number] for number in shown[: len(best) + 1]]) if len(rest) else None
        if gains is not None:
            weights = gains / gains.sum() * len(gains)
        good = [Group(rows[: len(best)], weights)]
        others = [Group(rows[len(best) :], rest_weights)]
        for prior in self._priors:
            earlier_good, earlier_others = prior.groups(rows, own[shown], len(scored))
            good.append(earlier_good.scaled(1 / len(self._priors)))
            others.append(earlier_others.scaled(1 / len(self._priors)))
        return joined(good), joined(others)

    def _positions(self, trials: Sequence[TrialHistory]) -> np.ndarray:
        points = [trial.point for trial in trials]
        if new := [point for point in points if id(point) not in self._rows]:
            self._rows.update(zip(map(id, new), zip(new, positions(self.space, new), strict=True), strict=True))
        return np.array([self._rows[id(point)][1] for point in points]).reshape(-1, len(self._columns))

    def _point(self, row: np.ndarray, fixed: Point) -> Point:
        def value(dimension: Dimension) -> Any:
            position = float(row[self._columns[dimension.key]])
            if isinstance(dimension.distribution, Choice):
                return dimension.distribution.nth(int(position))
            return dimension.distribution.at(position)

        return self.space.point(value, fixed)
