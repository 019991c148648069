"""The scale on which a parameter is fitted, and the values that it can take."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from latebloom.config.space import Distribution, Range

_SHARE = re.compile(
    r"(?<![a-z])(drop(out|path)?|pdrop|momentum|beta[12]|betas|ema|smoothing|prob|probability)(?![a-z])"
)
_LOG_RATIO = 10  # between the largest and the smallest value above 0


@dataclass(frozen=True)
class Scale:
    """`complement` is the logarithm of 1 - value, on which 0.9, 0.99 and 0.999 are evenly spaced."""

    kind: Literal["log", "linear", "complement"]
    floor: float
    ceiling: float


def choose_scale(name: str, values: np.ndarray, searched: Sequence[Distribution] = ()) -> Scale:
    """A sweep's range says which. A table or a list of choices shows it by its values."""
    distinct = np.unique(values)
    ranges = [each for each in searched if isinstance(each, Range)]
    lowest = min([distinct[0], *(each.low for each in ranges)])
    if lowest < 0:
        return Scale("linear", -math.inf, math.inf)
    floor = 1.0 if lowest >= 1 and (distinct == distinct.round()).all() else 0.0
    is_near_one = 0.9 <= distinct[-1] <= 1 and np.median(distinct) >= 0.75
    is_share = is_near_one or (distinct[-1] <= 1 and _SHARE.search(name.lower()) is not None)
    ceiling = 1.0 if is_share else math.inf
    if ranges:
        return Scale("log" if any(each.log for each in ranges) else "linear", floor, ceiling)
    if is_near_one:
        return Scale("complement" if distinct[-1] < 1 else "linear", floor, ceiling)
    return Scale("log" if lowest > 0 or _is_log_spaced(distinct[1:]) else "linear", floor, ceiling)


def _is_log_spaced(distinct: np.ndarray) -> bool:
    if len(distinct) < 2 or distinct[-1] < _LOG_RATIO * distinct[0]:
        return False
    middle = distinct[(len(distinct) - 1) // 2]
    return bool(abs(middle - math.sqrt(distinct[0] * distinct[-1])) < abs(middle - (distinct[0] + distinct[-1]) / 2))
