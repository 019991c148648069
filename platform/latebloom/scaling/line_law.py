"""value = E + A / compute^gamma, for runs along one line of scale, where compute is size times data.

It passes through any three runs, so a few say little of their noise. Its ranges come from a posterior with the priors
below.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.levels import MIN_LOG_GAP, levels
from latebloom.scaling.runs import Runs
from latebloom.scaling.two_term_law import Interval, check_positive, design_problem, fit_runs

MIN_POINTS = 3
# Each prior is log-normal: its median, and the standard deviation of its logarithm.
_GAMMA_PRIOR = (0.2, 0.9)
_NOISE_PRIOR = (0.025, 1.0)  # of one run, as a share of the difference between the best and the worst
_MISFIT = 0.2  # the standard deviation, in log, of the gain beyond the runs from what the law gives
_GAMMAS = np.geomspace(0.005, 3, 240)
_NOISES = np.geomspace(0.001, 1, 30)
_DRAWS_PER_PAIR = 8
_DRAWS = 4000
_OFF_LINE = math.log(1.5)  # in size, at equal compute
_POOR_FIT = 0.1  # a miss, as a share of the difference between the best and the worst


class LineForecast(NamedTuple):
    """`low` and `high` hold 95% of the outcomes of one run."""

    value: float
    low: float
    high: float
    warnings: list[str]


@dataclass(frozen=True)
class _Curves:
    """Laws of a loss, as `last + slope * ((compute / largest)^-gamma - 1) / gamma`, which is stable near gamma = 0."""

    last: np.ndarray
    slope: np.ndarray
    gamma: np.ndarray
    noise: np.ndarray

    @property
    def floor(self) -> np.ndarray:
        return self.last - self.slope / self.gamma

    def at(self, beyond: Any) -> np.ndarray:
        """`beyond` is the logarithm of compute over the largest run's."""
        return self.last + self.slope * np.expm1(-self.gamma * beyond) / self.gamma


@dataclass(frozen=True, kw_only=True)
class LineLaw:
    E: float
    A: float  # below 0 for a maximised metric
    gamma: float
    intervals: dict[str, Interval]  # 95%, of E and gamma
    is_maximised: bool
    warnings: list[str]
    points: np.ndarray = field(repr=False, compare=False)  # rows (size, data, value)
    _curves: _Curves = field(repr=False, compare=False)  # draws from the posterior

    def predict(self, size: Any, data: Any) -> Any:
        """The value, for numbers or arrays."""
        return self.E + self.A * np.exp(-self.gamma * (np.log(size) + np.log(data)))

    def forecast(self, size: float, data: float) -> LineForecast:
        check_positive(size=size, data=data)
        sign = -1 if self.is_maximised else 1
        compute = np.log(self.points[:, :2]).sum(axis=1)
        offset = float(_off_line(self.points, size, data))
        misfit, noise, worth = np.random.default_rng(1).standard_normal((3, _DRAWS))
        # Off the line, compute is worth more or less than on it, by about as much as size differs.
        beyond = math.log(size) + math.log(data) - compute.max() + offset * worth
        nearest = self._curves.at(beyond.clip(compute.min() - compute.max(), 0))
        outcomes = nearest + (self._curves.at(beyond) - nearest) * np.exp(_MISFIT * misfit) + self._curves.noise * noise
        low, high = _interval(sign * outcomes.clip(min=_bound(self.points[:, 2], self.is_maximised)))
        value = float(self.predict(size, data))
        warnings = []
        if abs(offset) > _OFF_LINE:
            warnings.append(
                f"size {size:.4g} on data {data:.4g} lies off the line of the runs, where that much compute goes to "
                f"size {size / math.exp(offset):.3g} on data {data * math.exp(offset):.3g}. The law holds only along "
                "that line, so this forecast is rough. Grow size and data in the same way as the runs do."
            )
        return LineForecast(value, min(low, value), max(high, value), warnings)

    def data_for(self, size: float) -> float:
        """The amount of data that goes with this size on the line."""
        check_positive(size=size)
        logs = np.log(self.points[:, :2])
        if np.ptp(logs[:, 0]) <= MIN_LOG_GAP:
            raise InputError("these runs have one size, so no amount of data follows from a size. Give SIZE:DATA.")
        slope, intercept = np.polyfit(logs[:, 0], logs[:, 1], 1)
        return float(np.exp(intercept + slope * math.log(size)))


def fit_line_law(
    size: Sequence[float], data: Sequence[float], values: Sequence[float], is_maximised: bool = False
) -> LineLaw:
    """Raises `InputError` for runs that cannot determine the law."""
    points = _points(size, data, values)
    sign = -1 if is_maximised else 1
    compute = np.log(points[:, :2]).sum(axis=1)
    beyond = compute - compute.max()
    losses = sign * points[:, 2]
    different = len(set(levels(np.exp(beyond))))
    if different < MIN_POINTS:
        raise InputError(
            f"a law along one line of scale needs at least {MIN_POINTS} runs whose size times data are more than "
            f"{MIN_LOG_GAP:.0%} apart, and there are {different}. Add another size."
        )
    if losses[beyond.argmax()] >= losses[beyond.argmin()] or np.polyfit(beyond, losses, 1)[0] >= 0:
        raise InputError(
            f"the metric does not {'rise' if is_maximised else 'fall'} as size and data grow, so there is no law to "
            "fit. Widen the range of sizes, give the larger ones more data, or search each size for longer."
        )
    bound = _bound(points[:, 2], is_maximised)
    curves, ruled_out = _posterior(beyond, losses, bound)
    gamma = float(np.median(curves.gamma))
    floor, excess = _least_squares(np.exp(-gamma * beyond), losses, bound)
    misses = floor + excess * np.exp(-gamma * beyond) - losses
    warnings = _warnings(points, float(np.abs(misses).max()))
    if is_maximised and ruled_out > 0.5:
        warnings.append(f"no value is above {-bound:g}, so the law takes that for the most that the metric can be.")
    return LineLaw(
        E=sign * floor,
        A=sign * excess * math.exp(gamma * compute.max()),
        gamma=gamma,
        intervals={"E": _interval(sign * curves.floor), "gamma": _interval(curves.gamma)},
        is_maximised=is_maximised,
        warnings=warnings,
        points=points,
        _curves=curves,
    )


def forecast_metric(
    size: Sequence[float],
    data: Sequence[float],
    values: Sequence[float],
    is_maximised: bool,
    target_size: float,
    target_data: float,
) -> LineForecast:
    """By the law with a term each for size and data where the runs determine it, and else by the law of their line."""
    points = _points(size, data, values)
    columns = ("size", "data", "the metric")
    if not is_maximised and (points[:, 2] > 0).all() and not design_problem(points, columns):
        try:
            law = fit_runs(Runs(columns, points, points[:0], []))
        except InputError:
            pass  # The loss falls with only one of the two, which the line's law allows.
        else:
            found = law.forecast(target_size, target_data)
            low, high = found.intervals["loss"]
            # That interval is the law's. A run also misses the law, as the fitted and the held-out ones do.
            margin = 1 + max([2.5 * law.mean_error, *(abs(run.error) for run in law.held_out)])
            return LineForecast(found.loss, min(low, found.loss) / margin, max(high, found.loss) * margin, law.warnings)
    line = fit_line_law(size, data, values, is_maximised)
    forecast = line.forecast(target_size, target_data)
    return forecast._replace(warnings=[*line.warnings, *forecast.warnings])


def _points(size: Sequence[float], data: Sequence[float], values: Sequence[float]) -> np.ndarray:
    points = np.array(sorted(zip(size, data, values, strict=True)), float).reshape(-1, 3)
    if not len(points):
        raise InputError(f"there are no runs to fit a law to. It needs at least {MIN_POINTS}.")
    for one_size, one_data, value in points:
        check_positive(size=one_size, data=one_data)
        if not math.isfinite(value):
            raise InputError(f"the run of size {one_size:g} on data {one_data:g} has no finite value. Leave it out.")
    return points


def _bound(values: np.ndarray, is_maximised: bool) -> float:
    """The least that the metric can be as a loss: no loss turns negative, and no share passes 1 or 100."""
    if values.min() < 0:
        return -math.inf
    if not is_maximised:
        return 0.0
    return -next((ceiling for ceiling in (1.0, 100.0) if values.max() <= ceiling), math.inf)


def _posterior(beyond: np.ndarray, losses: np.ndarray, bound: float) -> tuple[_Curves, float]:
    """Draws of the law, and the share of the posterior that passes the bound and is left out.

    Given gamma and the noise, which lie on a grid, the law is linear, with flat priors on its level and its fall.
    """
    random = np.random.default_rng(0)
    shapes = np.expm1(-_GAMMAS[:, None] * beyond)  # (gammas, runs)
    heights = shapes.max(axis=1)
    shapes /= heights[:, None]  # From 1 down to 0, so that the flat prior favours no gamma.
    centres = shapes.mean(axis=1)
    centred = shapes - centres[:, None]
    spreads = (centred**2).sum(axis=1)
    falls = centred @ losses / spreads
    squares = ((losses - losses.mean() - falls[:, None] * centred) ** 2).sum(axis=1)

    row, column, _ = np.indices((len(_GAMMAS), len(_NOISES), _DRAWS_PER_PAIR)).reshape(3, -1)
    gamma = _GAMMAS[row]
    noise = _NOISES[column] * np.ptp(losses)
    log_weights = _log_prior(gamma, _GAMMA_PRIOR) + _log_prior(_NOISES[column], _NOISE_PRIOR)
    log_weights -= (len(losses) - 2) * np.log(noise) + squares[row] / (2 * noise**2) + np.log(spreads[row]) / 2
    fall = random.normal(falls[row], noise / np.sqrt(spreads[row]))
    last = random.normal(losses.mean(), noise / math.sqrt(len(losses))) - fall * centres[row]
    slope = fall * gamma / heights[row]
    allowed = np.flatnonzero((fall > 0) & (last - slope / gamma >= bound))
    if not len(allowed):
        raise InputError("the metric changes too fast between these runs for a power law. Widen the range of sizes.")
    weights = np.exp(log_weights[allowed] - log_weights[allowed].max())
    drawn = random.choice(allowed, _DRAWS, p=weights / weights.sum())
    kept = np.logaddexp.reduce(log_weights[allowed]) - np.logaddexp.reduce(log_weights[fall > 0])
    return _Curves(last[drawn], slope[drawn], gamma[drawn], noise[drawn]), -math.expm1(kept)


def _log_prior(values: np.ndarray, prior: tuple[float, float]) -> np.ndarray:
    median, deviation = prior
    return -((np.log(values / median) / deviation) ** 2) / 2


def _least_squares(shape: np.ndarray, losses: np.ndarray, bound: float) -> tuple[float, float]:
    """The floor and the excess for which `floor + excess * shape` is nearest, with the floor within the bound."""
    excess, floor = np.polyfit(shape, losses, 1)
    if floor >= bound:
        return float(floor), float(excess)
    return bound, float(shape @ (losses - bound) / (shape @ shape))


def _off_line(points: np.ndarray, size: Any, data: Any) -> Any:
    """The logarithm of a size over the one that the points' line has at the same compute."""
    logs = np.log(points[:, :2])
    slope, intercept = np.polyfit(logs.sum(axis=1), logs[:, 0], 1)
    return np.log(size) - intercept - slope * (np.log(size) + np.log(data))


def _warnings(points: np.ndarray, worst_miss: float) -> list[str]:
    warnings = []
    if np.abs(_off_line(points, points[:, 0], points[:, 1])).max() > _OFF_LINE:
        warnings.append(
            "the runs do not lie on one line of size and data, and this law knows only their product. "
            "With at least three sizes on three amounts of data, the two get a term each."
        )
    if worst_miss > _POOR_FIT * np.ptp(points[:, 2]):
        warnings.append(
            f"the law misses one of its own runs by {worst_miss:.3g}, so it describes them poorly. "
            "Search each size for longer, or widen the range of sizes."
        )
    return warnings


def _interval(values: np.ndarray) -> Interval:
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
