"""An earlier sweep as a prior for TPE, which counts for less as results come, and for nothing if they contradict it."""

import numpy as np

from latebloom.config.space import Choice, Space
from latebloom.samplers.base import EarlierSweep
from latebloom.samplers.earlier import varied_keys
from latebloom.samplers.parzen import Group, split
from latebloom.samplers.positions import positions

_WORTH = 5  # good trials of the new sweep, at most
_HALVED_AT = 30  # results of the new sweep
_NEIGHBOURS = 3
_FULL_AGREEMENT = 0.4  # a correlation of ranks, which noise and a narrow search keep well short of 1
_BENEFIT_OF_DOUBT = 4  # results that are taken to agree fully


class Prior:
    def __init__(self, space: Space, earlier: EarlierSweep) -> None:
        keys = varied_keys(space, earlier)
        points = [{key: trial.point[key] for key in keys if key in trial.point} for trial in earlier]
        self._rows = positions(space, points)
        self._ranks = np.array([trial.rank for trial in earlier])
        self._is_choice = np.array([isinstance(each.distribution, Choice) for each in space.dimensions])
        self._good, self._others = (Group(self._rows[numbers], weights) for numbers, weights in split(self._ranks))
        self._expected: dict[bytes, float] = {}  # by row

    def groups(self, rows: np.ndarray, ranks: np.ndarray, results: int) -> tuple[Group, Group]:
        """Its good trials and its others, given some of the new sweep's trials and the number of all its results."""
        fading = _HALVED_AT / (_HALVED_AT + results)
        factor = self._trust(rows, ranks) * fading * min(1, _WORTH / len(self._good.rows))
        return self._good.scaled(factor), self._others.scaled(factor)

    def _trust(self, rows: np.ndarray, ranks: np.ndarray) -> float:
        """From 0 to 1: how well it would have foretold the order of these trials."""
        expected = np.array([self._expected_rank(row) for row in rows])
        if len(rows) < 3 or not np.ptp(expected) or not np.ptp(ranks):
            return 1.0
        agreement = float(np.corrcoef(expected, ranks)[0, 1]) / _FULL_AGREEMENT
        return min(max((len(rows) * agreement + _BENEFIT_OF_DOUBT) / (len(rows) + _BENEFIT_OF_DOUBT), 0), 1)

    def _expected_rank(self, row: np.ndarray) -> float:
        key = row.tobytes()
        if key not in self._expected:
            gaps = np.abs(self._rows - row)
            distances = np.nansum(np.where(self._is_choice, np.minimum(gaps, 1), gaps) ** 2, axis=1)
            self._expected[key] = float(self._ranks[np.argsort(distances)[:_NEIGHBOURS]].mean())
        return self._expected[key]
