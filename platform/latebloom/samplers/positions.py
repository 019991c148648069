"""Points as rows of numbers: a range's value by its quantile, and a choice's by its place in the list."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from latebloom.config.space import Choice, Distribution, Point, Range, Space
from latebloom.config.space_changes import is_number

_FAR = 1.0  # in widths of a range: a value further outside it than this counts as that far
NOT_LISTED = -1.0  # the position of a value that a choice does not offer


def position(distribution: Distribution, value: Any) -> float:
    """Below 0 or above 1 for a number outside a range, and NaN for what is no number."""
    if isinstance(distribution, Choice):
        place = distribution.position(value)
        return NOT_LISTED if place is None else place
    if not is_number(value):
        return math.nan
    if distribution.low <= value <= distribution.high:
        return distribution.quantile(value)
    if distribution.low == distribution.high or (distribution.log and value <= 0):
        return -_FAR if value < distribution.low else 1 + _FAR
    return min(max(distribution.unit(value), -_FAR), 1 + _FAR)


def positions(space: Space, points: Sequence[Point]) -> np.ndarray:
    """(points, dimensions), with NaN for a key that a point lacks."""
    rows = [
        [position(each.distribution, point[each.key]) if each.key in point else math.nan for each in space.dimensions]
        for point in points
    ]
    return np.array(rows, dtype=float).reshape(len(points), len(space.dimensions))


def can_stand_for(distribution: Distribution, value: Any) -> bool:
    """Whether the distribution has the value, or a number to take its place."""
    if isinstance(distribution, Range):
        return is_number(value)
    return distribution.holds(value) or (is_number(value) and any(map(is_number, distribution.values)))


def nearest_value(distribution: Distribution, value: Any) -> Any:
    """For a value that passes `can_stand_for`, the nearest that the distribution could draw."""
    if isinstance(distribution, Range):
        inside = min(max(value, distribution.low), distribution.high)
        if distribution.step or distribution.integer:
            return distribution.at(distribution.quantile(inside))
        return float(inside)
    if (place := distribution.position(value)) is not None:
        return distribution.nth(place)
    numbers = [listed for listed in distribution.values if is_number(listed)]
    if min(*numbers, value) > 0:
        return min(numbers, key=lambda listed: abs(math.log(listed) - math.log(value)))
    return min(numbers, key=lambda listed: abs(listed - value))
