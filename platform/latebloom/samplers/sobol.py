"""A scrambled Sobol sequence, which covers a space more evenly than random points do."""

import warnings
from typing import Any

from latebloom.config.space import Dimension, Space
from latebloom.samplers.random import Random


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
