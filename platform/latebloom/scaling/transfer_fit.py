"""The optima and trends of a set of cells, and the rules for what they cannot carry."""

import math

import numpy as np

from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer_cells import Axis, Cell, nearest_cell
from latebloom.scaling.transfer_optima import locate_optima
from latebloom.scaling.transfer_results import CellOptimum, Estimate, Interval, Optimum, ParameterLaw, Prediction
from latebloom.scaling.transfer_trend import Trend

WIDEST = 30  # the ratio of the ends of an interval that is still of use
STILL = 0.1  # Cells that span less than this in a direction, on a log scale, did not vary in it.
_FURTHEST_ASIDE = math.log(2) + 0.01  # how far a target may lie in such a direction
_REACH_OF_TWO = 4.5  # how far two cells predict, in their own distances apart
_VAGUE = 0.3  # the standard error of a cell's optimum
_FAR = 100  # A target this many times past the cells gets a warning.


class Fit:
    def __init__(self, runs: SearchedRuns, axes: list[Axis], cells: list[Cell], withholds_wide: bool = True) -> None:
        self.runs = runs
        self.withholds_wide = withholds_wide
        self.axes = axes
        self.cells = cells
        self.places = np.log([[cell.size, cell.data] for cell in cells])
        self.optima = locate_optima(cells)
        self.withheld = [self._why_no_law(index) for index in range(len(axes))]
        self.trends = [None if why else Trend(self.places, self.optima, i) for i, why in enumerate(self.withheld)]

    def predict(self, size: float, data: float) -> Prediction:
        params = {axis.name: self._estimate(index, size, data) for index, axis in enumerate(self.axes)}
        warnings = []
        if any(estimate.value is not None for estimate in params.values()):
            for name, target, tried in zip(self.runs.columns, (size, data), np.exp(self.places).T, strict=False):
                factor = max(target / tried.max(), tried.min() / target)
                if factor > _FAR:
                    warnings.append(
                        f"{name}={target:.4g} is {factor:,.0f} times past the runs. The intervals assume that the law "
                        "holds that far, which the runs cannot show."
                    )
        for axis in self.axes:
            value, tried = params[axis.name].value, self.runs.params[axis.name]
            if axis.is_linear and value is not None and not tried.min() <= value <= tried.max():
                warnings.append(
                    f"The predicted {axis.name} of {value:.3g} is outside the {tried.min():.3g} to {tried.max():.3g} "
                    "that was tried. Check that it is a value that can be used."
                )
        return Prediction(size=size, data=data, params=params, warnings=warnings)

    def cell_optimum(self, row: int) -> CellOptimum:
        cell = self.cells[row]
        best_loss = float(cell.loss[cell.best])
        return CellOptimum(
            size=cell.size,
            data=cell.data,
            runs=cell.runs,
            failed=int((~cell.is_finished).sum()),
            best_loss=-best_loss if self.runs.is_maximised else best_loss,
            params={axis.name: self._optimum(row, index) for index, axis in enumerate(self.axes)},
        )

    def law(self, index: int) -> ParameterLaw:
        axis, trend = self.axes[index], self.trends[index]
        if trend is None:
            return ParameterLaw(is_linear=axis.is_linear, withheld=self.withheld[index])
        places = self._places_searched(index)
        line = line_of(places)
        if line is None:
            directions = {0: np.array([1.0, 0.0]), 1: np.array([0.0, 1.0])}
        elif np.ptp(places[:, 0]) < STILL:
            directions = {1: line / line[1]}
        else:
            directions = {0: line / line[0]}
        slopes = {k: trend.combine(np.array([0.0, *along])) * axis.unit for k, along in directions.items()}
        to_one = -np.sum([trend.origin[k] * along for k, along in directions.items()], axis=0)
        coefficient = axis.values(trend.combine(np.array([1.0, *to_one])))
        formula = f"{axis.name} = {coefficient[0]:.4g}"
        for k, (slope, _, _) in slopes.items():
            if axis.is_linear:
                formula += f" {'-' if slope < 0 else '+'} {abs(slope):.4g} * ln({self.runs.columns[k]})"
            else:
                formula += f" * {self.runs.columns[k]}^{slope:.4f}"
        return ParameterLaw(
            is_linear=axis.is_linear,
            coefficient=_interval(coefficient),
            size_exponent=_interval(slopes[0]) if 0 in slopes else None,
            data_exponent=_interval(slopes[1]) if 1 in slopes else None,
            formula=formula,
        )

    def _optimum(self, row: int, index: int) -> Optimum:
        cell, axis = self.cells[row], self.axes[index]
        best_run = float(cell.values[cell.best, index])
        if not (cell.varies[index] and self.optima.has_effect[index]):
            return Optimum(value=best_run, low=None, high=None, best_run=best_run, edge=None)
        low, _, middle, _, high = axis.values(self.optima.quantiles[row, index]).tolist()
        edge = {-1: "low", 0: None, 1: "high"}[int(self.optima.edge[row, index])]
        is_bound = self.optima.is_bound[row, index]
        tried = cell.values[:, index]
        # A bowl that is vague, and yet misses the best run, fits too badly to improve on it.
        is_astray = self.optima.spread[row, index] > _VAGUE and not low <= best_run <= high
        is_smoothed = cell.is_finished.sum() > cell.varies.sum() + 1 and not is_astray
        value = float(np.clip(middle, tried.min(), tried.max())) if is_smoothed else best_run
        return Optimum(
            value=value,
            low=None if is_bound and edge == "low" else min(low, value),
            high=None if is_bound and edge == "high" else max(high, value),
            best_run=best_run,
            edge=edge,
        )

    def _estimate(self, index: int, size: float, data: float) -> Estimate:
        axis, trend = self.axes[index], self.trends[index]
        row = nearest_cell(self.cells, size, data)
        worked = self.cells[row].values[self.cells[row].is_finished, index]
        nearest = float(np.clip(self._optimum(row, index).value, worked.min(), worked.max()))
        place = np.log([size, data])
        why = self.withheld[index] or self._why_not_there(index, place)
        if trend is not None and not why:
            positions = trend.at(place)
            value, low, high = axis.values(positions).tolist()
            if positions[2] - positions[1] <= math.log(WIDEST) or not self.withholds_wide:
                return Estimate(value=value, low=low, high=high, nearest=nearest)
            why = (
                f"the best {axis.name} could be anywhere from {low:.2g} to {high:.2g}, which is too wide to use. "
                "Search a size nearer to the target, or add runs near each size's best."
            )
        return Estimate(value=None, low=None, high=None, nearest=nearest, withheld=why)

    def _places_searched(self, index: int) -> np.ndarray:
        return self.places[self.optima.is_measured[:, index]]

    def _why_no_law(self, index: int) -> str | None:
        name = self.axes[index].name
        size, data, loss = self.runs.columns
        searched = sum(bool(cell.varies[index]) for cell in self.cells)
        bounds = int(self.optima.is_bound[:, index].sum())
        if not searched:
            return f"{name} never varies among runs of one {size} and {data}. Try three or more values of it at each."
        if searched == 1:
            return f"{name} was searched at only one size and amount of data, which shows no trend. Add two sizes."
        if max(len(np.unique(cell.positions[:, index])) for cell in self.cells) == 2:
            return f"{name} has two values a cell, so the best is always at an edge. Try three or more values of it."
        if twin := self._twin(index):
            return f"{name} moves in step with {twin}, so their effects cannot be told apart. Name only one of them."
        if not self.optima.has_effect[index]:
            return (
                f"{name} has no effect on {loss} that these runs can tell from noise. Keep any value that was tried, "
                "or try more runs over a wider range."
            )
        if bounds > searched / 2 or searched - bounds < 2:
            return (
                f"the best {name} lies at the edge of what was tried in {bounds} of {searched} cells. "
                "Widen its range and search again."
            )
        if np.ptp(self._places_searched(index), axis=0).max() < STILL:
            return f"{size} and {data} hardly vary, which shows no trend. Search at twice or half the size."
        return None

    def _twin(self, index: int) -> str | None:
        centred = np.vstack([cell.positions - cell.positions.mean(axis=0) for cell in self.cells])
        lengths = np.maximum(np.linalg.norm(centred, axis=0), 1e-9)
        correlations = np.abs(centred[:, index] @ centred) / (lengths[index] * lengths)
        correlations[index] = 0
        return self.axes[int(correlations.argmax())].name if correlations.max() > 0.999 else None

    def _why_not_there(self, index: int, place: np.ndarray) -> str | None:
        places = self._places_searched(index)
        line = line_of(places)
        distance = np.linalg.norm(places - place, axis=1).min()
        if len(places) == 2 and distance > _REACH_OF_TWO * np.linalg.norm(places[0] - places[1]):
            return (
                f"the best {self.axes[index].name} was found in only two cells, which lie too near each other for so "
                "far a target. Search a third size, nearer to it."
            )
        if line is None or abs((place - places.mean(axis=0)) @ [-line[1], line[0]]) <= _FURTHEST_ASIDE:
            return None
        size, data, _ = self.runs.columns
        where = f"wherever the best {self.axes[index].name} was found"
        for name, column in zip((size, data), places.T, strict=True):
            if np.ptp(column) < STILL:
                return (
                    f"{name} was about {np.exp(column.mean()):.3g} {where}, so its effect is unknown. "
                    f"Search at another value of {name} too."
                )
        return (
            f"{size} and {data} moved together {where}, and the target is off their line. "
            f"Search one size with two values of {data}, or choose a target on the line."
        )


def line_of(places: np.ndarray) -> np.ndarray | None:
    """The direction of the line on which these places lie, if they do."""
    across, along = np.linalg.eigh(np.cov(places.T, bias=True))[1].T
    return along if np.ptp(places @ across) < STILL else None


def _interval(numbers: np.ndarray) -> Interval:
    return Interval(value=float(numbers[0]), low=float(numbers.min()), high=float(numbers.max()))
