"""A chart's axis: its limits, its scale and its ticks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from matplotlib.ticker import LogLocator, MaxNLocator

_HUGE = 1e150  # Beyond it, differences and ratios overflow.
_TINY = 1 / _HUGE
_LOG_RATIO = 12  # Values that span this factor get a log axis.
_MARGIN = 0.04  # of the values' span, at each end
_PIN_INSET = 0.015  # of the axis's length


def drawable(value: float) -> bool:
    """False for NaN, for infinity and for values near it."""
    return abs(value) < _HUGE


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    log: bool = False
    names: Sequence[str] = ()  # of the positions 0, 1, 2, ...
    integer: bool = False  # whether ticks are at whole numbers only

    @classmethod
    def around(cls, title: str, values: Iterable[float], log: bool | None = None, integer: bool = False) -> Self:
        """With a margin. Unless `log` decides, logarithmic where the values are positive and span a wide range."""
        known = [value for value in values if drawable(value)] or [0.0, 1.0]
        low = float(min(known))
        high = float(max(known))
        if high - low <= max(1e-9 * abs(high), _TINY):
            margin = 0.1 * abs(high) + 0.1
            return cls(title, low - margin, high + margin, integer=integer)
        if log is None:
            log = high >= _LOG_RATIO * low
        if log and low > _TINY:
            factor = (high / low) ** _MARGIN
            return cls(title, low / factor, high * factor, log=True)
        margin = _MARGIN * (high - low)
        return cls(title, low - margin, high + margin, integer=integer)

    @classmethod
    def of_names(cls, title: str, names: Sequence[str]) -> Self:
        return cls(title, -0.6, len(names) - 0.4, names=names)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def pin(self, value: float) -> float:
        """The value itself or, if it is off the scale, one just inside the nearer end."""
        if self.log:
            factor = self.high**_PIN_INSET / self.low**_PIN_INSET
            return min(max(value, self.low * factor), self.high / factor)
        inset = _PIN_INSET * (self.high - self.low)
        return min(max(value, self.low + inset), self.high - inset)

    def ticks(self, most: int) -> dict[float, str]:
        """Labels by their position, for an axis of numbers."""
        if self.log and self.high >= 6 * self.low:
            return {value: _label(value, digits=4) for value in self._log_ticks(most)}
        locator = MaxNLocator(most, steps=[1, 2, 5, 10], integer=self.integer, min_n_ticks=2)
        values = locator.tick_values(self.low, self.high)
        gap = values[1] - values[0]
        digits = max(4, math.ceil(math.log10(max(abs(self.low), abs(self.high)) / gap)) + 1)
        return {value: _label(value, digits) for value in values if self.holds(value)}

    def _log_ticks(self, most: int) -> list[float]:
        """The densest of 1, 2, 5, 10; 1, 3, 10; and 1, 10 that fits. Failing that, decades are skipped."""
        for multiples in ((1, 2, 5), (1, 3), (1,)):
            locator = LogLocator(subs=multiples, numticks=1000)
            values = [value for value in locator.tick_values(self.low, self.high) if self.holds(value)]
            if len(values) <= most:
                return values
        return values[:: math.ceil(len(values) / most)]


def _label(value: float, digits: int) -> str:
    """Such as 0.25, 1e-5 or 2e6."""
    mantissa, _, exponent = f"{value:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa
