"""The scheduler `median`."""

import math
from bisect import insort
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from latebloom.schedulers.stopping_rule import StoppingRule

_GROWTH = 1.25  # Each decision forces an evaluation, so not every epoch has one.
_FEWEST_OTHERS = 3


@dataclass
class _History:
    values: list[float] = field(default_factory=list)
    mean: float = math.nan
    next_decision: int = 0


class Median(StoppingRule):
    """Decides as Ray's `MedianStoppingRule` does, each time that a trial has trained a quarter longer.

    Ray's class averages every trial's history anew for each decision. Here the running means are kept, in order.
    """

    def __init__(self, epochs: int, grace: int | None = None) -> None:
        super().__init__(epochs, grace or 1, lambda epoch: max(epoch + 1, int(epoch * _GROWTH)))
        self._histories: dict[str, _History] = defaultdict(_History)
        self._means: list[list[float]] = [[] for _ in self._decision_epochs]

    def _stops(self, trial: str, decision: int, value: float) -> bool:
        history = self._histories[trial]
        for skipped in range(history.next_decision, decision):
            self._add_mean(skipped, history.mean)
        history.values.append(value)
        history.mean = float(np.mean(history.values))
        history.next_decision = decision + 1
        others = self._means[decision]
        stops = len(others) >= _FEWEST_OTHERS and min(history.values) > _median(others)
        self._add_mean(decision, history.mean)
        return stops

    def _add_mean(self, decision: int, mean: float) -> None:
        if math.isfinite(mean):
            insort(self._means[decision], mean)

    def _criterion(self) -> str:
        return "and its best value is worse than the median trial's average so far"


def _median(ordered: list[float]) -> float:
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2
