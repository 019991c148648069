"""How far apart two configurations are, from their values on several seeds or folds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from latebloom.results.confirmation import LEVEL, Interval

_ROUNDING = 1e-12  # of the values' size: a spread below it is none
_FEWEST_ALIKE = 3  # A coarse metric often gives the same difference on two seeds by chance.


@dataclass(frozen=True)
class Gap:
    """The second's mean minus the first's."""

    paired: bool
    counts: tuple[int, int]
    means: tuple[float, float]
    interval: Interval | None  # None where the values have no spread to measure chance by
    adjusted: Interval | None  # widened for having picked the best of `choices` on these very values
    choices: int

    @property
    def is_clear(self) -> bool:
        return self.adjusted is not None and not self.adjusted.low <= 0 <= self.adjusted.high


def gap_between(a: Mapping[str, float], b: Mapping[str, float], choices: tuple[int, int] = (1, 1)) -> Gap | None:
    """Values are by seed or fold. They are paired if two or more are shared; otherwise this is Welch's interval."""
    if min(len(a), len(b)) < 2:
        return None
    shared = [key for key in a if key in b]
    paired = len(shared) > 1
    first = [a[key] for key in (shared if paired else a)]
    second = [b[key] for key in (shared if paired else b)]
    means = statistics.fmean(first), statistics.fmean(second)
    error, freedom = _paired_error(first, second) if paired else _welch_error(first, second)
    # Picking flatters both sides, and the two partly cancel. So the wider choice bounds it, and shares the 5%.
    widest = max(choices)
    interval = adjusted = None
    rounding = _ROUNDING * max(map(abs, first + second))
    # Where the seed moves both by the same amount, a difference without spread is a sure one.
    is_exact = len(shared) >= _FEWEST_ALIKE and statistics.stdev(first) > rounding < abs(means[1] - means[0])
    if error > rounding or is_exact:
        interval = _around(means[1] - means[0], error, freedom, LEVEL)
        adjusted = _around(means[1] - means[0], error, freedom, 1 - (1 - LEVEL) / widest)
    return Gap(paired, (len(first), len(second)), means, interval, adjusted, widest)


def _paired_error(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The standard error, and its degrees of freedom."""
    differences = [later - earlier for earlier, later in zip(first, second, strict=True)]
    return statistics.stdev(differences) / math.sqrt(len(differences)), len(differences) - 1


def _welch_error(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    own, other = (statistics.stdev(values) / math.sqrt(len(values)) for values in (first, second))
    error = math.hypot(own, other)
    if not error:
        return 0.0, 1.0
    return error, 1 / ((own / error) ** 4 / (len(first) - 1) + (other / error) ** 4 / (len(second) - 1))


def _around(mean: float, error: float, freedom: float, level: float) -> Interval:
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, (1 + level) / 2)) * error
    return Interval(mean, mean - margin, mean + margin)
