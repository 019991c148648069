"""Pause trials at rungs, and continue whichever the evidence favours."""

import math
from bisect import insort

from .scheduler import Allowance, Piece, Scheduler


class Promote(Scheduler):
    def __init__(self, epochs: int, grace: int | None = None, factor: float | None = None) -> None:
        super().__init__(epochs)
        self._factor = factor or 2
        self._stops = [min(grace or 1, epochs)]
        while self._stops[-1] < epochs:
            self._stops.append(min(math.ceil(self._stops[-1] * self._factor), epochs))
        self._rungs: list[list[tuple[float, str]]] = [[] for _ in self._stops]
        self._level: dict[str, int] = {}
        self._paused: dict[str, int] = {}

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        level = self._level.get(trial, -1)
        while level + 1 < len(self._stops) and self._stops[level + 1] <= epoch:
            level += 1
            insort(self._rungs[level], (value if math.isfinite(value) else math.inf, trial))
        self._level[trial] = level

    def end(self, trial: str) -> None:
        self._paused.pop(trial, None)

    def review(self, trial: str, epoch: int) -> None:
        self._paused[trial] = self._level.get(trial, -1)

    def choose(self, allowance: Allowance) -> Piece | None:
        for trial, level in self._paused.items():
            if level < 0:
                del self._paused[trial]
                return Piece(trial, self._stops[0])
        closing = allowance.trials == 0 or (allowance.epochs is not None and allowance.epochs <= self.epochs)
        for level in reversed(range(len(self._stops) - 1)):
            share = len(self._rungs[level]) / self._factor
            for _, trial in self._rungs[level][: math.ceil(share) if closing else int(share)]:
                if self._paused.get(trial) == level:
                    del self._paused[trial]
                    return Piece(trial, self._stops[level + 1])
        return Piece(None, self._stops[0]) if allowance.trials != 0 else None
