"""A search space: named dimensions, and the way from a point in it to a nested configuration."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from latebloom.config.values import Values, copied

Point = dict[str, Any]
"""One value for each active dimension, by dotted key: `{"params.lr": 0.01, "loop.clip_norm": 1.0}`."""


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. With `step`, only `low`, `low + step`, and so on."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    step: float | None = None

    @property
    def is_bounded(self) -> bool:
        """False where `low` and `high` only cut off tails that are all but never drawn."""
        return True

    @property
    def count(self) -> int | None:
        """How many values there are, or None for a continuous range."""
        if not self.step and not self.integer:
            return None
        if self.integer:  # Floats would miscount a range of 64-bit seeds.
            return int((self.high - self.low) // (self.step or 1)) + 1
        return math.floor((self.high - self.low) / (self.step or 1) + 1e-9) + 1

    def nth(self, index: int) -> float:
        value = self.low + index * (self.step or 1)
        return round(value) if self.integer else float(f"{value:.12g}")

    def at(self, unit: float) -> float:
        """The value at a quantile from 0 to 1."""
        count = self.count
        if not self.log:
            if count is None:
                return min(self.low + unit * (self.high - self.low), self.high)
            return self.nth(min(int(unit * count), count - 1))
        if count is None:
            return min(max(self.low * (self.high / self.low) ** unit, self.low), self.high)
        step = self.step or 1
        # Each value owns the stretch up to the next, so that the highest is drawn too.
        value = self.low * ((self.low + count * step) / self.low) ** unit
        return self.nth(min(int((value - self.low) / step), count - 1))

    def unit(self, value: float) -> float:
        """How far along the range a value lies, from 0 to 1, on the range's own scale."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def quantile(self, value: float) -> float:
        """The inverse of `at`. Where a stretch of quantiles gives the value, about its middle."""
        count = self.count
        if count is None:
            return self.unit(value) if self.high > self.low else 0.5
        step = self.step or 1
        return min(Range(self.low, self.low + count * step, self.log).unit(value + step / 2), 1.0)

    def holds(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.low <= value <= self.high and (not self.integer or isinstance(value, int))


@dataclass(frozen=True)
class Choice:
    """One of a list of values, which need not be hashable. A `grid` is enumerated by every sampler."""

    values: tuple[Any, ...]
    grid: bool = False
    weights: tuple[float, ...] = ()  # one for each value, or none for equal chances

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", Values(self.values))

    @property
    def count(self) -> int:
        return len(self.values)

    def nth(self, index: int) -> Any:
        return self.values[index]

    @cached_property
    def _running_weights(self) -> list[float]:
        return list(itertools.accumulate(self.weights))

    def at(self, unit: float) -> Any:
        if self.weights:
            index = bisect_right(self._running_weights, unit * self._running_weights[-1])
        else:
            index = int(unit * self.count)
        return self.values[min(index, self.count - 1)]

    def holds(self, value: Any) -> bool:
        return self.position(value) is not None

    def position(self, value: Any) -> int | None:
        """Of the listed value that is the same in type too or, failing that, equal."""
        try:
            return self.values.index(value)
        except ValueError:
            return None


Distribution = Range | Choice


@dataclass(frozen=True)
class Dimension:
    """A searched key. With `when`, it exists only while each named key has one of the listed values."""

    key: str
    distribution: Distribution
    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def active(self, point: Point) -> bool:
        return all(key in point and point[key] in allowed for key, allowed in self.when.items())


@dataclass(frozen=True)
class Space:
    """Dimensions, each after those that it depends on, and the nested fixed values that they sit among."""

    dimensions: tuple[Dimension, ...]
    template: Mapping[str, Any] = field(default_factory=dict)
    fixed_keys: frozenset[str] = frozenset()  # the dotted keys that are not searched, or whose `when` cannot hold

    def point(self, pick: Callable[[Dimension], Any], fixed: Point | None = None) -> Point:
        """Ask `pick` for the value of each dimension that is active given the earlier ones, unless it is `fixed`."""
        fixed = fixed or {}
        point: Point = {}
        for dimension in self.dimensions:
            if dimension.active(point):
                point[dimension.key] = fixed[dimension.key] if dimension.key in fixed else pick(dimension)
        return point

    def middle(self, fixed: Point | None = None) -> Point:
        return self.point(lambda dimension: dimension.distribution.at(0.5), fixed)

    def as_listed(self, point: Point) -> Point:
        """With each choice as the space lists it, where the point has 1.0 for 1, or a key's text for the key."""
        listed = dict(point)
        for dimension in self.dimensions:
            choice = dimension.distribution
            if isinstance(choice, Choice) and dimension.key in point:
                position = choice.position(point[dimension.key])
                if position is not None:
                    listed[dimension.key] = choice.nth(position)
        return listed

    def configuration(self, point: Point) -> dict[str, Any]:
        """A copy of the template with the point's values put in, and its inactive dimensions left out."""

        def present(node: Any) -> bool:
            return not isinstance(node, Dimension) or node.key in point

        def fill(node: Any) -> Any:
            if isinstance(node, Dimension):
                return copied(point[node.key])
            if isinstance(node, Mapping):
                return {key: fill(value) for key, value in node.items() if present(value)}
            if isinstance(node, list):
                return [fill(value) for value in node if present(value)]
            return node

        return fill(self.template)
