"""The trials that have reached one epoch: how they rank there, and whether that ranking looks trustworthy."""

import math
from bisect import bisect_left, insort
from collections import deque

_PEERS = 30  # each arrival is compared with this many before it, so that its cost does not grow with the search
_BENEFIT_OF_DOUBT = 4  # imagined trials in agreement, so that the first few real ones cannot swing a verdict

_Key = tuple[float, float, int]


def forecast(value: float, before: float | None) -> float:
    """The value at the next rung, if the last change repeats. A loss falls by a ratio, and never through zero."""
    if before is None or math.isinf(before) or math.isinf(value):
        return value
    return value * (value / before) if value > 0 and before > 0 else value + (value - before)


class Rung:
    """Trials are known by number. Lower is better, and what is not finite comes as infinity."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.values: dict[int, float] = {}
        self.waiting: set[int] = set()
        self.promoted: set[int] = set()
        self.settled: set[int] = set()  # promoted, and ended past their peak before the next rung
        self._keys: dict[int, _Key] = {}
        self._by_forecast: list[_Key] = []
        self._by_train: list[_Key] = []
        self._by_change: list[_Key] = []
        self._peers: deque[tuple[float, float]] = deque(maxlen=_PEERS)
        self._agreeing = self._compared = self._improved = self._worsened = 0

    def __len__(self) -> int:
        return len(self.values)

    def add(self, number: int, value: float, before: float | None, train: float) -> None:
        """`before` is the trial's value at its previous rung."""
        self.values[number] = value
        expected = forecast(value, before)
        self._keys[number] = (expected, train, number)
        insort(self._by_forecast, self._keys[number])
        if math.isinf(value):
            return
        if before is not None and math.isfinite(before):
            insort(self._by_change, (value - before, expected, number))
            self._improved += value < before
            self._worsened += value > before
        if math.isfinite(train):
            insort(self._by_train, (train, expected, number))
            for other_value, other_train in self._peers:
                if value != other_value and train != other_train:
                    self._compared += 1
                    self._agreeing += (value < other_value) == (train < other_train)
            self._peers.append((value, train))

    @property
    def agreement(self) -> float | None:
        """From 1, if training and validation order the trials alike, to -1. None without a training metric."""
        count = len(self._by_train)
        if not count:
            return None
        tau = 2 * self._agreeing / self._compared - 1 if self._compared else 0.0
        return (tau * count + _BENEFIT_OF_DOUBT) / (count + _BENEFIT_OF_DOUBT)

    @property
    def progress(self) -> float:
        """From 1, if every trial has improved since its previous rung, to -1."""
        return (self._improved - self._worsened) / (self._improved + self._worsened + _BENEFIT_OF_DOUBT)

    @property
    def front(self) -> int | None:
        """The trial with the best forecast."""
        return self._by_forecast[0][2] if self._by_forecast else None

    def ahead_of(self, number: int) -> int:
        """How many trials have a better forecast."""
        return bisect_left(self._by_forecast, self._keys[number])

    def order(self, trust: float) -> list[int]:
        """The trials, most promising first.

        With full trust that is by forecast. With none, the forecast takes turns with two signs of a late
        bloomer: the best training metric, and the best change since the previous rung.
        """
        if trust >= 1:
            return [key[2] for key in self._by_forecast]
        turns = [(place + 1.0, 0, key[2]) for place, key in enumerate(self._by_forecast)]
        for keys in (self._by_train, self._by_change):
            turns += [((place + 1) / (1 - trust), 1, key[2]) for place, key in enumerate(keys)]
        return list(dict.fromkeys(number for _, _, number in sorted(turns)))

    def first_waiting(self, trust: float) -> tuple[int, int]:
        """The most promising trial that waits here, and how many trials come before it."""
        order = self.order(trust) if trust < 1 else (key[2] for key in self._by_forecast)
        return next((number, place) for place, number in enumerate(order) if number in self.waiting)
