"""Which recorded configuration a replay starts next: one at random, or the nearest to what a sampler asks for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from latebloom.config.space import Choice, Dimension, Point, Range, Space
from latebloom.errors import InputError
from latebloom.replay.curves import Curve
from latebloom.samplers.base import Sampler, TrialHistory

MakeSampler = Callable[[Space, int], Sampler]


class Coordinates:
    """The recorded configurations as points of a space.

    A table does not say which parameters were drawn on a log scale, so a number stands for its quantile.
    """

    def __init__(self, curves: Sequence[Curve]) -> None:
        dimensions = []
        self._columns: dict[str, np.ndarray] = {}
        for key in curves[0].params:
            values = [curve.params.get(key) for curve in curves]
            if all(value is None or _is_number(value) for value in values):
                numbers = [-math.inf if value is None or math.isnan(value) else value for value in values]
                levels, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
                if len(levels) > 1:
                    self._columns[key] = ((np.cumsum(counts) - counts / 2) / len(curves))[codes]
                    dimensions.append(Dimension(key, Range(0, 1)))
            else:
                levels, codes = np.unique([repr(value) for value in values], return_inverse=True)
                if 1 < len(levels) < len(curves):  # a label that never repeats teaches nothing
                    self._columns[key] = codes
                    dimensions.append(Dimension(key, Choice(tuple(range(len(levels))))))
        if not dimensions:
            raise InputError(
                "a sampler needs parameters that vary: hp_* columns in the table, or a trials.parquet beside it. "
                "Leave --sampler out to take configurations in random order."
            )
        self.space = Space(tuple(dimensions))

    def point(self, row: int) -> Point:
        return {key: column[row].item() for key, column in self._columns.items()}

    def distances(self, point: Point) -> np.ndarray:
        squares = []
        for dimension in self.space.dimensions:
            column = self._columns[dimension.key]
            if isinstance(dimension.distribution, Choice):
                squares.append(column != point[dimension.key])
            else:
                squares.append((column - point[dimension.key]) ** 2)
        return np.sum(squares, axis=0, dtype=float)


class Shuffled:
    """Every configuration once, in random order, and then again in another."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._generator = np.random.default_rng(seed)
        self._unused: list[int] = []

    def take(self, progress: Callable[[], list[tuple[int, int]]]) -> int:
        self._refill()
        return self._unused.pop()

    def _refill(self) -> None:
        if not self._unused:
            self._unused = self._generator.permutation(self._count).tolist()


class Nearest(Shuffled):
    """The unused configuration nearest to the sampler's point. The sampler learns of the one that was trained."""

    def __init__(self, curves: Sequence[Curve], coordinates: Coordinates, make: MakeSampler, seed: int) -> None:
        super().__init__(len(curves), seed)
        self._curves = curves
        self._coordinates = coordinates
        self._sampler = make(coordinates.space, seed)
        self._history: list[TrialHistory] = []

    def take(self, progress: Callable[[], list[tuple[int, int]]]) -> int:
        """`progress` gives each trial so far as its row and the number of its evaluations that have been paid for."""
        for history, (row, paid) in zip(self._history, progress(), strict=True):
            if paid > len(history.epochs):
                curve = self._curves[row]
                for index in range(len(history.epochs), paid):
                    history.add(curve.epochs[index], curve.values[index])
                history.failed = paid == len(curve.epochs) and curve.diverged
        self._refill()
        distances = self._coordinates.distances(self._sampler.sample(len(self._history), {}, self._history))
        row = self._unused.pop(int(distances[self._unused].argmin()))
        self._history.append(TrialHistory(self._coordinates.point(row)))
        return row


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
