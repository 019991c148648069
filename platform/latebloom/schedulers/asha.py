"""The scheduler `asha`."""

import math
from bisect import bisect_right, insort
from collections import defaultdict

import numpy as np

from latebloom.schedulers.stopping_rule import StoppingRule


class Asha(StoppingRule):
    """Rungs at `grace` times the powers of `factor`, each passed by the best 1 in `factor`.

    It decides as Ray's `ASHAScheduler` does, which reads a whole rung for each decision. Here rungs are kept in order.
    """

    def __init__(self, epochs: int, grace: int | None = None, factor: float | None = None) -> None:
        self._factor = factor or 4
        first = min(grace or 1, epochs)
        super().__init__(epochs, first, lambda epoch: epoch * self._factor)
        rungs = int(np.log(epochs / first) / np.log(self._factor) + 1)
        self._rung_epochs = [first * self._factor**power for power in range(rungs)]  # not always whole
        self._rewards: dict[int, list[float]] = defaultdict(list)  # by rung: the negated values, sorted
        self._entered: dict[str, set[int]] = defaultdict(set)  # each trial's rungs

    def _stops(self, trial: str, decision: int, value: float) -> bool:
        reached = bisect_right(self._rung_epochs, self._decision_epochs[decision])
        entered = self._entered[trial]
        rung = next((rung for rung in reversed(range(reached)) if rung not in entered), None)
        if rung is None:
            return False
        entered.add(rung)
        rewards = self._rewards[rung]
        stops = bool(rewards) and -value < _percentile(rewards, (1 - 1 / self._factor) * 100)
        insort(rewards, -value)
        return stops

    def _criterion(self) -> str:
        return f"and ASHA continues the best 1 in {self._factor:g}"


def _percentile(ordered: list[float], percent: float) -> float:
    """`np.percentile` to the last bit, from only the two values that it lies between."""
    position = (len(ordered) - 1) * (percent / 100)
    below = math.floor(position)
    return float(np.quantile(ordered[below : below + 2], position - below))
