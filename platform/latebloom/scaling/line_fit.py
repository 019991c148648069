"""The law of one line of scale as a `ScalingLaw`, for runs that cannot give size and data a term each."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.line_law import MIN_POINTS, LineLaw, fit_line_law
from latebloom.scaling.runs import Runs
from latebloom.scaling.two_term_law import Forecast, HeldOutBy, Prediction, ScalingLaw


@dataclass(frozen=True)
class LineFit(ScalingLaw):
    """L = E + A / (size * data)^gamma. `B`, `alpha`, `beta` and `objective` are NaN."""

    gamma: float
    _line: LineLaw = field(repr=False, compare=False)

    def predict(self, size: Any, data: Any) -> Any:
        return self._line.predict(size, data)

    def forecast(self, size: float, data: float | None = None) -> Forecast:
        """Without `data`, on the amount that the line has for that size. The interval is that of one run's loss."""
        data = self._line.data_for(size) if data is None else data
        value, low, high, _ = self._line.forecast(size, data)
        return Forecast(size, data, value, {"loss": (low, high)})

    def forecast_warnings(self, forecast: Forecast) -> list[str]:
        return self._line.forecast(forecast.size, forecast.data).warnings

    def best_split(self, budget: float, cost: float = 6) -> Forecast:
        size, data, _ = self.columns.values()
        raise InputError(
            f"--budget needs the effects of {size} and {data} apart, and these runs give only a law along their line. "
            "Train at least three sizes on three amounts of data each."
        )

    @property
    def formula(self) -> str:
        size, data, loss = self.columns.values()
        sign = "-" if self.A < 0 else "+"
        return f"{loss} = {self.E:.4g} {sign} {abs(self.A):.4g} / ({size} x {data})^{self.gamma:.4f}"

    def plot(self, path: str | os.PathLike[str]) -> None:
        from latebloom.scaling.plot import draw_line

        held_out = np.array([[run.size, run.data, run.loss] for run in self.held_out]).reshape(-1, 3)
        draw_line(path, self.formula, self.columns, self._line.forecast, self._runs, held_out)


def fit_line(read: Runs, problem: str) -> LineFit:
    """`problem` is a sentence on why size and data have no term each."""
    runs = read.kept
    try:
        line = _fit(runs, read)
    except InputError as error:
        raise InputError(" ".join([str(error), *(f"Note: {note}" for note in read.notes)])) from None
    size, data, _ = read.columns
    warnings = [
        *read.notes,
        f"this law holds only along the line on which {size} and {data} grow in these runs. {problem}",
        *line.warnings,
    ]
    held_out_by: HeldOutBy | None
    if held_out := _predictions(line, read.larger):
        held_out_by = "target" if read.has_target else "where"
        warnings += dict.fromkeys(text for run in held_out[-3:] for text in line.forecast(run.size, run.data).warnings)
    elif held_out := _hold_out_largest(read):
        held_out_by = "refit"
    else:
        held_out_by = None
        warnings.append("no runs could be held out, so nothing tests the law beyond them. Add a larger size.")
    return LineFit(
        E=line.E,
        A=line.A,
        B=math.nan,
        alpha=math.nan,
        beta=math.nan,
        gamma=line.gamma,
        objective=math.nan,
        intervals=line.intervals,
        columns=dict(zip(("size", "data", "loss"), read.columns, strict=True)),
        runs=len(runs),
        mean_error=float(np.mean([abs(run.error) for run in _predictions(line, runs)])),
        held_out=held_out,
        held_out_by=held_out_by,
        warnings=warnings,
        _runs=runs,
        _laws=np.empty((0, 5)),
        _line=line,
    )


def _fit(runs: np.ndarray, read: Runs) -> LineLaw:
    size, data, values = runs.T.tolist()
    return fit_line_law(size, data, values, read.is_maximised)


def _hold_out_largest(read: Runs) -> list[Prediction]:
    runs = read.kept[np.argsort(read.kept[:, 0] * read.kept[:, 1])]
    if len(runs) <= MIN_POINTS:
        return []
    try:
        return _predictions(_fit(runs[:-1], read), runs[-1:])
    except InputError:
        return []  # The smaller runs alone determine no law.


def _predictions(line: LineLaw, runs: np.ndarray) -> list[Prediction]:
    predicted = line.predict(runs[:, 0], runs[:, 1])
    values = runs[:, 2]
    errors = (predicted - values) / np.where(values == 0, np.ptp(line.points[:, 2]), np.abs(values))
    return [Prediction(*row) for row in np.column_stack([runs, predicted, errors]).tolist()]
