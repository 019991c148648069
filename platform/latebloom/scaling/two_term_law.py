"""L = E + A / N^alpha + B / D^beta, fitted to runs of size N on data D, and how far it can be trusted."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.levels import MIN_LOG_GAP, levels
from latebloom.scaling.runs import Runs
from latebloom.scaling.solver import DELTA, MAX_EXPONENT, best_law, objective, predict, resampled_laws

RESAMPLES = 500
COEFFICIENTS = ("E", "A", "B", "alpha", "beta")
_MIN_POINTS = 6  # one more than the law has coefficients
_FEW_POINTS = 15
_MIN_HELD_OUT = 3
_POOR_ERROR = 0.03  # relative error in loss
_OUTLIER_RATIO = 1.5  # ratio between a loss and the law's

Interval = tuple[float, float]
HeldOutBy = Literal["where", "target", "refit"]


@dataclass(frozen=True)
class Prediction:
    """A run that a fit has not seen. `error` is relative, and negative where the prediction is too low."""

    size: float
    data: float
    loss: float
    predicted: float
    error: float


@dataclass(frozen=True)
class Forecast:
    """`intervals` are 95%, for whichever of size, data and loss were not given."""

    size: float
    data: float
    loss: float
    intervals: dict[str, Interval]


@dataclass(frozen=True)
class ScalingLaw:
    E: float
    A: float
    B: float
    alpha: float
    beta: float
    objective: float
    intervals: dict[str, Interval]  # 95%, by coefficient
    columns: dict[str, str]
    runs: int
    mean_error: float  # absolute and relative, over the fitted runs
    held_out: list[Prediction]
    held_out_by: HeldOutBy | None  # predicted by this law, or by one fitted without them
    warnings: list[str]
    _runs: np.ndarray = field(repr=False, compare=False)
    _laws: np.ndarray = field(repr=False, compare=False)  # this one, then those of the resamples

    def predict(self, size: Any, data: Any) -> Any:
        """The loss, for numbers or arrays."""
        return predict(self._laws[0], size, data)

    def forecast(self, size: float, data: float | None = None) -> Forecast:
        """The loss of a model of this size. Without `data`, on the amount for which that size is the best."""
        check_positive(size=size)
        if data is not None:
            check_positive(data=data)
            return self._forecast(size, data)
        _, a, b, alpha, beta = self._laws.T
        with np.errstate(all="ignore"):
            best_data = np.exp((np.log(beta / alpha) + b - a + alpha * math.log(size)) / beta)
        return self._forecast(size, best_data)

    def best_split(self, budget: float, cost: float = 6) -> Forecast:
        """The size and data with the lowest loss, where `cost` * size * data = `budget`."""
        check_positive(budget=budget, cost=cost)
        _, a, b, alpha, beta = self._laws.T
        with np.errstate(all="ignore"):
            size = np.exp((np.log(alpha / beta) + a - b + beta * math.log(budget / cost)) / (alpha + beta))
            return self._forecast(size, budget / cost / size)

    def _forecast(self, size: Any, data: Any) -> Forecast:
        with np.errstate(all="ignore"):
            found = {"size": size, "data": data, "loss": predict(self._laws, size, data)}
        intervals = {name: _interval(values[1:]) for name, values in found.items() if np.ndim(values)}
        return Forecast(**{name: float(np.ravel(values)[0]) for name, values in found.items()}, intervals=intervals)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the runs, the law and its errors in a .png, .svg or .pdf file."""
        from latebloom.scaling.plot import draw

        title = f"L = {self.E:.3g} + {self.A:.3g} / N^{self.alpha:.3f} + {self.B:.3g} / D^{self.beta:.3f}"
        held_out = np.array([[run.size, run.data, run.loss, run.error] for run in self.held_out]).reshape(-1, 4)
        draw(path, title, self.columns, self.predict, self._runs, held_out)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if not name.startswith("_")}


def fit_runs(read: Runs) -> ScalingLaw:
    runs = read.kept
    columns = read.columns
    if problem := design_problem(runs, columns):
        raise InputError(" ".join([problem, *(f"Note: {note}" for note in read.notes)]))
    law = best_law(runs)
    _refuse_flat(law, runs, columns)
    laws = np.vstack([law, resampled_laws(runs, law, RESAMPLES)])
    values = dict(zip(COEFFICIENTS, np.hstack([np.exp(laws[:, :3]), laws[:, 3:]]).T, strict=True))
    intervals = {name: _interval(found[1:]) for name, found in values.items()}
    mean_error = float(np.mean([abs(run.error) for run in _predictions(law, runs)]))
    warnings = [*read.notes, *_fit_warnings(law, runs, intervals, mean_error)]
    held_out_by: HeldOutBy | None
    if held_out := _predictions(law, read.larger):
        held_out_by = "target" if read.has_target else "where"
    elif held_out := _hold_out_largest(runs, columns):
        held_out_by = "refit"
    else:
        held_out_by = None
        warnings.append("no runs could be held out, so nothing tests the law beyond them. Add a larger size.")
    return ScalingLaw(
        **{name: float(found[0]) for name, found in values.items()},
        objective=objective(law, runs),
        intervals=intervals,
        columns=dict(zip(("size", "data", "loss"), columns, strict=True)),
        runs=len(runs),
        mean_error=mean_error,
        held_out=held_out,
        held_out_by=held_out_by,
        warnings=warnings,
        _runs=runs,
        _laws=laws,
    )


def check_positive(**given: float) -> None:
    for name, value in given.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be a finite number above 0, got {value:g}.")


def _interval(values: np.ndarray) -> Interval:
    low, high = np.nanquantile(values, [0.025, 0.975], method="nearest")
    return float(low), float(high)


def design_problem(runs: np.ndarray, columns: Sequence[str]) -> str | None:
    if (points := len(np.unique(runs[:, :2], axis=0))) < _MIN_POINTS:
        return (
            f"the law has five coefficients, so it needs at least {_MIN_POINTS} runs that differ in {columns[0]} or "
            f"{columns[1]}, and there are {points}. Train a grid, such as four sizes on four amounts of data."
        )
    for name, values in zip(columns[:2], runs.T, strict=False):
        if (count := levels(values).max() + 1) < 3:
            noun = "values" if count > 1 else "value"
            return (
                f"{name} takes only {count} {noun}, and an exponent needs at least 3 that are "
                f"more than {MIN_LOG_GAP:.0%} apart. Add runs with other values of it."
            )
    logs = np.log(runs[:, :2])
    across = np.linalg.svd(logs - logs.mean(axis=0), compute_uv=False)[-1] / math.sqrt(len(runs))
    if across < MIN_LOG_GAP / 2:
        return (
            f"{columns[1]} follows from {columns[0]} in these runs, so their effects cannot be told apart. "
            "Train some sizes on several amounts of data."
        )
    return None


def _refuse_flat(law: np.ndarray, runs: np.ndarray, columns: Sequence[str]) -> None:
    for axis in (0, 1):
        term = np.exp(law[1 + axis] - law[3 + axis] * np.log(runs[:, axis]))
        if np.ptp(term) < DELTA * runs[:, 2].min():
            raise InputError(
                f"{columns[2]} does not fall as {columns[axis]} grows, so there is no law to fit. Check the columns, "
                "and that lower is better; or widen the range, and tune each size's learning rate."
            )


def _predictions(law: np.ndarray, runs: np.ndarray) -> list[Prediction]:
    predicted = predict(law, runs[:, 0], runs[:, 1])
    return [Prediction(*row) for row in np.column_stack([runs, predicted, predicted / runs[:, 2] - 1]).tolist()]


def _hold_out_largest(runs: np.ndarray, columns: Sequence[str]) -> list[Prediction]:
    """Whole sizes go, from the top, until there are enough runs to show a bias or too few would remain."""
    ranks = levels(runs[:, 0])
    held = np.zeros(len(runs), bool)
    for level in range(ranks.max(), 0, -1):
        if held.sum() >= _MIN_HELD_OUT or design_problem(runs[ranks < level], columns):
            break
        held = ranks >= level
    return _predictions(best_law(runs[~held]), runs[held]) if held.any() else []


def _fit_warnings(law: np.ndarray, runs: np.ndarray, intervals: dict[str, Interval], mean_error: float) -> list[str]:
    warnings = []
    points, firsts = np.unique(runs[:, :2], axis=0, return_index=True)
    if len(points) < _FEW_POINTS:
        warnings.append(f"with only {len(points)} different runs, the intervals are too narrow. Aim for 20 or more.")
    spread = (np.maximum.reduceat(runs[:, 2], firsts) / np.minimum.reduceat(runs[:, 2], firsts)).max() - 1
    if spread > _POOR_ERROR:
        warnings.append(
            f"runs of the same size and data differ by up to {spread:.0%} in loss. "
            "If they mix data sets or settings, choose one with --where."
        )
    if mean_error > _POOR_ERROR:
        warnings.append(f"the law misses its own runs by {mean_error:.1%} on average, so it describes them poorly.")
    misses = np.abs(np.log(predict(law, runs[:, 0], runs[:, 1]) / runs[:, 2]))
    if misses.max() > math.log(_OUTLIER_RATIO):
        size, data, loss = runs[misses.argmax()]
        warnings.append(f"the loss {loss:g}, at size {size:g} and data {data:g}, is far from the law. Check that run.")
    for name in ("alpha", "beta"):
        low, high = intervals[name]
        if high > 4 * low or high >= MAX_EXPONENT:
            warnings.append(f"these runs hardly determine {name}. Widen their range before you extrapolate.")
    if math.exp(law[0]) < DELTA * runs[:, 2].min():
        warnings.append("E is about 0: these runs show no floor yet, so far forecasts are likely too low.")
    return warnings
