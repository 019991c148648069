"""Where a curve is heading. Lower is better."""

import math
from dataclasses import dataclass

_READINGS_PER_DOUBLING = 4  # of the epoch. Closer evaluations differ mostly by noise.

_Reading = tuple[int, float]  # an epoch, and the value there


def forecast(value: float, before: float | None) -> float:
    """The value at the next rung, if the last change repeats. A loss falls by a ratio, and never through zero."""
    if before is None or math.isinf(before) or math.isinf(value):
        return value
    if value > 0 and before > 0:
        return value * (value / before)
    return value + (value - before)


@dataclass(frozen=True)
class Pace:
    """Of a trial that has improved at every reading."""

    at_horizon: float  # its value there, if it keeps this pace
    is_slowing: bool  # it gained more in each epoch on the way to its previous rung


@dataclass(frozen=True)
class Lead:
    """What a trial has to catch up with."""

    value: float  # the leader's best
    has_peaked: bool  # most of the leaders have, and early

    def is_threatened_by(self, pace: Pace) -> bool:
        """It takes two signs while the leaders improve, and one once they have peaked."""
        signs = (pace.at_horizon < self.value, not pace.is_slowing)
        return any(signs) if self.has_peaked else all(signs)


class Streak:
    """Follows one trial from its first rung, for as long as each reading is better than the last."""

    def __init__(self) -> None:
        self._at_rungs: list[_Reading] = []
        self._latest: list[_Reading] = []  # the last two
        self._is_broken = False

    def add(self, epoch: int, value: float, is_at_rung: bool) -> None:
        if self._is_broken or not (is_at_rung or self._is_due(epoch)):
            return
        if value >= (self._latest[-1][1] if self._latest else math.inf):
            self._is_broken = True
        self._latest = [*self._latest[-1:], (epoch, value)]
        if is_at_rung:
            self._at_rungs.append((epoch, value))

    def pace(self, horizon: int) -> Pace | None:
        """At its latest rung: the slower of its pace since the previous rung, and since the previous reading."""
        rungs = self._at_rungs
        if self._is_broken or len(rungs) < 2:
            return None
        before, now = max(rungs[-2:], self._latest, key=lambda pair: _extend(pair[0], pair[1], horizon))
        is_slowing = len(rungs) > 2 and now[1] > _extend(rungs[-3], rungs[-2], now[0], start=before)
        return Pace(_extend(before, now, horizon), is_slowing)

    def _is_due(self, epoch: int) -> bool:
        return bool(self._latest) and _step(epoch) > _step(self._latest[-1][0])


def _step(epoch: int) -> int:
    return int(_READINGS_PER_DOUBLING * math.log2(epoch))


def _extend(first: _Reading, second: _Reading, epoch: int, start: _Reading | None = None) -> float:
    """The value at `epoch`, going on from `start` (by default `second`) at the pace between two readings."""
    begin, value = start or second
    times = max(epoch - begin, 0) / (second[0] - first[0])
    if min(value, second[1]) > 0:
        return float(value * (second[1] / first[1]) ** times)
    return value + (second[1] - first[1]) * times
