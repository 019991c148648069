"""Notices, in a trial outside a sweep, that the goal's metric gets worse as the model learns."""

import math
from collections.abc import Mapping

from latebloom.config.direction import direction_warning
from latebloom.config.loop_settings import Goal

_EVALUATIONS = 5


class DirectionWatch:
    """Use it from a trial's start only: later on, overfitting makes any validation metric worse."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._curve: list[tuple[float, float]] = []

    def observe(self, metrics: Mapping[str, float], is_last: bool) -> str | None:
        """Take in an evaluation. Returns the warning, at most once."""
        metric = self._goal.metric
        if metric is None or len(self._curve) == _EVALUATIONS:
            return None
        self._curve.append((metrics.get("train/loss", math.nan), metrics.get(metric, math.nan)))
        if len(self._curve) < _EVALUATIONS and not is_last:
            return None
        return direction_warning(metric, self._goal.mode, [self._curve])
