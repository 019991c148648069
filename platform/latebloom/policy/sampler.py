"""Samplers that need no results: point n is a function of the seed and n, so a resume needs no state."""

import hashlib
import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..sweep.space import Dimension, Point, Space


@dataclass(frozen=True)
class Tried:
    """A trial as a sampler sees it. Lower is better; `values[i]` was measured at `epochs[i]` and may be NaN."""

    point: Point
    epochs: list[int]
    values: list[float]
    failed: bool = False  # diverged, or ended by an error


class Sampler(ABC):
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed = space, seed

    @abstractmethod
    def sample(self, index: int, fixed: Point, tried: Sequence[Tried]) -> Point:
        """Point number `index`, which keeps the `fixed` values. `tried` holds every trial so far, in order."""


class Random(Sampler):
    def sample(self, index: int, fixed: Point, tried: Sequence[Tried]) -> Point:
        return self.space.point(lambda d: fixed[d.key] if d.key in fixed else d.distribution.at(self._unit(index, d)))

    def _unit(self, index: int, dimension: Dimension) -> float:
        digest = hashlib.blake2b(f"{self.seed}/{index}/{dimension.key}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48


class Sobol(Random):
    def __init__(self, space: Space, seed: int) -> None:
        from scipy.stats import qmc

        super().__init__(space, seed)
        self._columns = {dimension.key: column for column, dimension in enumerate(space.dimensions)}
        self._engine = qmc.Sobol(max(1, len(self._columns)), rng=seed)
        self._rows: list[Any] = []

    def _unit(self, index: int, dimension: Dimension) -> float:
        with warnings.catch_warnings(action="ignore"):  # SciPy asks for powers of two; a search cannot promise that.
            while len(self._rows) <= index:
                self._rows.extend(self._engine.random(64))
        return float(self._rows[index][self._columns[dimension.key]])


def grid_size(dimensions: Sequence[Dimension]) -> int:
    """An upper bound on the number of cells, exact without conditions."""
    return math.prod(dimension.distribution.count or 1 for dimension in dimensions)


def grid_cells(dimensions: Sequence[Dimension]) -> list[Point]:
    """Every combination once, the last dimension fastest. One that a cell switches off does not multiply it."""
    keys = {dimension.key for dimension in dimensions}
    cells = []
    for indices in itertools.product(*(range(dimension.distribution.count or 1) for dimension in dimensions)):
        cell: Point = {}
        for dimension, index in zip(dimensions, indices, strict=True):
            if all(key in cell and cell[key] in allowed for key, allowed in dimension.when.items() if key in keys):
                cell[dimension.key] = dimension.distribution.nth(index)
            elif index:
                break
        else:
            cells.append(cell)
    return cells
