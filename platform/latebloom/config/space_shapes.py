"""Ranges that are not drawn from evenly: normal, beta, and any continuous one rounded to multiples."""

import math
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist
from typing import Self

from latebloom.config.space import Range

TAIL = 6  # standard deviations; samplers and checks ask for the quantiles 0 and 1, which must be finite
_STANDARD = NormalDist()


@dataclass(frozen=True, kw_only=True)
class Normal(Range):
    """With `log`, the value's natural logarithm is normal."""

    mean: float
    std: float

    @classmethod
    def of(cls, mean: float, std: float, log: bool) -> Self:
        ends = (mean - TAIL * std, mean + TAIL * std)
        low, high = map(math.exp, ends) if log else ends
        return cls(low, high, log, mean=mean, std=std)

    @property
    def is_bounded(self) -> bool:
        return False

    def at(self, unit: float) -> float:
        if not 0 < unit < 1:
            return self.low if unit <= 0 else self.high
        value = self.mean + self.std * min(max(_STANDARD.inv_cdf(unit), -TAIL), TAIL)
        return math.exp(value) if self.log else value

    def unit(self, value: float) -> float:
        return _STANDARD.cdf(((math.log(value) if self.log else value) - self.mean) / self.std)


@dataclass(frozen=True, kw_only=True)
class Beta(Range):
    """The beta distribution, stretched from `low` to `high`."""

    a: float
    b: float

    def at(self, unit: float) -> float:
        from scipy.special import betaincinv

        return super().at(float(betaincinv(self.a, self.b, unit)))

    def quantile(self, value: float) -> float:
        from scipy.special import betainc

        return float(betainc(self.a, self.b, self.unit(value)))


@dataclass(frozen=True, kw_only=True)
class Rounded(Range):
    """A draw from `source`, at the nearest multiple of `step`, which may lie just outside the source's ends."""

    source: Range
    multiples: range

    @classmethod
    def of(cls, source: Range, step: float) -> Self:
        half = Fraction(1, 2)
        # An end that lies halfway between two multiples is all that would round to the outer one.
        first = math.floor(_decimal(source.low) / _decimal(step) + half)
        last = max(math.ceil(_decimal(source.high) / _decimal(step) - half), first)
        low, high = _multiple(first, step), _multiple(last, step)
        return cls(low, high, source.log, isinstance(step, int), step, source=source, multiples=range(first, last + 1))

    @property
    def is_bounded(self) -> bool:
        return self.source.is_bounded

    @property
    def count(self) -> int | None:
        """None without bounds, or a search that ran out of likely values would go on to list the far tails."""
        return self.multiples.stop - self.multiples.start if self.is_bounded else None

    def nth(self, index: int) -> float:
        return _multiple(self.multiples[index], self.step or 1)

    def at(self, unit: float) -> float:
        step = self.step or 1
        return min(max(_multiple(round(self.source.at(unit) / step), step), self.low), self.high)

    def unit(self, value: float) -> float:
        return self.source.unit(self._within_source(value))

    def quantile(self, value: float) -> float:
        half = (self.step or 1) / 2
        return sum(self.source.quantile(self._within_source(end)) for end in (value - half, value + half)) / 2

    def _within_source(self, value: float) -> float:
        return min(max(value, self.source.low), self.source.high)


def _decimal(number: float) -> Fraction:
    """As it was written, so that three times 0.1 is 0.3."""
    return Fraction(repr(number))


def _multiple(times: int, step: float) -> float:
    return times * step if isinstance(step, int) else float(times * _decimal(step))
