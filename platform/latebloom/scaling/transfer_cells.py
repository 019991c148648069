"""Runs sorted into cells of one size and one amount of data, with roundings, repeats and diverged runs settled."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.searched_runs import SearchedRuns

_MAX_RUNS = 20_000
_MAX_PARAMS = 8
_MAX_CELLS = 200  # with up to two parameters, and fewer in proportion with more
_ROUNDING = 0.02  # Numbers this near on a log scale are one number.


@dataclass(frozen=True, kw_only=True)
class Axis:
    """The scale on which a parameter is fitted. A step of 1 on it is a factor of e for most parameters."""

    name: str
    is_linear: bool
    unit: float

    def position(self, value: np.ndarray | float) -> np.ndarray:
        return np.asarray(value if self.is_linear else np.log(value)) / self.unit

    def values(self, position: np.ndarray | float) -> np.ndarray:
        scaled = np.asarray(position) * self.unit
        return scaled if self.is_linear else np.exp(np.clip(scaled, -700, 700))

    def value(self, position: np.ndarray | float) -> float:
        return float(self.values(position))


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The arrays have an entry for each setting that was tried. Repeats of a setting are averaged."""

    size: float
    data: float
    runs: int
    values: np.ndarray  # (settings, parameters), as given
    positions: np.ndarray  # the same, on the axes
    loss: np.ndarray  # less is better; NaN where no repeat finished
    repeats: np.ndarray  # how many finished
    scatter: np.ndarray  # their sum of squares round the mean
    is_finished: np.ndarray  # False also for a loss so large that the run must have diverged

    @cached_property
    def best(self) -> int:
        """Of settings that tie, the one in their midst."""
        tied = np.flatnonzero(self.loss == np.nanmin(self.loss))
        return int(tied[np.argmin(np.linalg.norm(self.positions[tied] - self.positions[tied].mean(axis=0), axis=1))])

    @property
    def excess(self) -> np.ndarray:
        return self.loss - self.loss[self.best]

    @property
    def varies(self) -> np.ndarray:
        return np.ptp(self.positions, axis=0) > 0


def check_runs(runs: SearchedRuns) -> None:
    if len(runs.loss) > _MAX_RUNS:
        raise InputError(f"there are {len(runs.loss):,} runs, and a transfer law takes {_MAX_RUNS:,}. Select fewer.")
    if not 1 <= len(runs.params) <= _MAX_PARAMS:
        raise InputError(f"a transfer law takes 1 to {_MAX_PARAMS} parameters, got {len(runs.params)}. Name that many.")
    for name, column in [(runs.columns[0], runs.size), (runs.columns[1], runs.data), *runs.params.items()]:
        if not np.isfinite(column).all():
            raise InputError(f"{name} is not a finite number in every run. Leave out the runs that lack it.")
        if name not in runs.linear and (column <= 0).any():
            raise InputError(f"{name} is on a log scale, so it must be above 0, got {column.min():g}.")


def choose_axes(runs: SearchedRuns) -> list[Axis]:
    axes = []
    for name, values in runs.params.items():
        if name in runs.linear:
            unit = float(np.ptp(values)) / 4 or 1.0
        else:
            span = float(np.ptp(np.log(values)))
            unit = min(1.0, span / 2) if span > 0.003 else 1.0
        axes.append(Axis(name=name, is_linear=name in runs.linear, unit=unit))
    return axes


def _merge_roundings(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Replace each group of values whose positions differ by a rounding with its median."""
    order = np.argsort(positions)
    ranked = positions[order]
    merged = np.empty(len(values))
    start = 0
    while start < len(order):
        end = int(np.searchsorted(ranked, ranked[start] + _ROUNDING, side="right"))
        merged[order[start:end]] = values[order[(start + end - 1) // 2]]
        start = end
    return merged


def split_cells(runs: SearchedRuns, axes: list[Axis]) -> tuple[list[Cell], list[str]]:
    """The cells in which a run finished, by size and then data, and warnings about the others."""
    given = np.column_stack([runs.size, runs.data]).astype(float)
    places = np.column_stack([_merge_roundings(column, np.log(column)) for column in given.T])
    values = np.column_stack([_grid_values(runs.params[axis.name], axis) for axis in axes])
    loss = np.where(np.abs(runs.loss) < 1e100, -runs.loss if runs.is_maximised else runs.loss, np.nan)
    distinct, cell_of_run = np.unique(places, axis=0, return_inverse=True)
    size_name, data_name, _ = runs.columns
    max_cells = _MAX_CELLS * 2 // max(2, len(axes))
    if len(distinct) > max_cells:
        raise InputError(
            f"the runs have {len(distinct):,} pairs of {size_name} and {data_name}, and a transfer law takes "
            f"{max_cells}. Runs compete only within a pair, so select fewer or round these columns."
        )
    warnings = []
    for name, moved in zip((size_name, data_name), np.abs(np.log(places / given)).max(axis=0), strict=True):
        if moved > 0.005:
            warnings.append(f"Values of {name} that differ by up to {moved:.1%} were taken as one.")
    cells = [
        _average_repeats(size, data, values[cell_of_run == index], loss[cell_of_run == index], axes)
        for index, (size, data) in enumerate(distinct)
    ]
    cells = _mark_diverged(cells)
    for cell in cells:
        if not cell.is_finished.any():
            warnings.append(f"No run finished at {describe_cell(cell, runs)}, so that cell is left out.")
    return [cell for cell in cells if cell.is_finished.any()], warnings


def describe_cell(cell: Cell, runs: SearchedRuns) -> str:
    return f"{runs.columns[0]}={cell.size:.4g}, {runs.columns[1]}={cell.data:.4g}"


def nearest_cell(cells: list[Cell], size: float, data: float) -> int:
    """Of cells that are equally near, the largest."""
    distances = np.round([np.hypot(np.log(cell.size / size), np.log(cell.data / data)) for cell in cells], 9)
    return int(np.flatnonzero(distances == distances.min())[-1])


def _grid_values(values: np.ndarray, axis: Axis) -> np.ndarray:
    """Merge the roundings of a grid's values. Values drawn at random come near each other by chance, and are kept."""
    merged = _merge_roundings(values, axis.position(values))
    return merged if (np.diff(axis.position(np.unique(merged))) > 4 * _ROUNDING).all() else values


def _average_repeats(size: float, data: float, values: np.ndarray, loss: np.ndarray, axes: list[Axis]) -> Cell:
    order = np.argsort(loss)  # Sums then come out the same for any order of rows.
    loss = loss[order]
    settings, setting = np.unique(values[order], axis=0, return_inverse=True)
    is_finite = np.isfinite(loss)
    setting, loss = setting[is_finite], loss[is_finite]
    repeats = np.bincount(setting, minlength=len(settings))
    mean = np.where(repeats > 0, np.bincount(setting, loss, len(settings)) / np.maximum(repeats, 1), np.nan)
    return Cell(
        size=float(size),
        data=float(data),
        runs=len(values),
        values=settings,
        positions=np.column_stack([axis.position(column) for axis, column in zip(axes, settings.T, strict=True)]),
        loss=mean,
        repeats=repeats,
        scatter=np.bincount(setting, (loss - mean[setting]) ** 2, len(settings)),
        is_finished=repeats > 0,
    )


def _mark_diverged(cells: list[Cell]) -> list[Cell]:
    """A run diverged if it is behind by far more than is usual, or its loss is of another order than theirs."""
    ranked = [np.sort(cell.loss[cell.is_finished]) for cell in cells]
    ceilings = [_ceiling(losses) for losses in ranked]
    sane = [losses[losses <= ceiling] for losses, ceiling in zip(ranked, ceilings, strict=True)]
    behind = [_usual_excess(losses) for losses in sane]
    known = [excess for excess in behind if excess > 0]
    usual = float(np.quantile(known, 0.5, method="lower")) if known else np.inf
    bests = [abs(losses[0]) for losses in sane if len(losses)]
    absurd = 1000 * (float(np.quantile(bests, 0.5, method="lower")) + usual) if bests else np.inf
    marked = []
    for cell, losses, ceiling, own in zip(cells, sane, ceilings, behind, strict=True):
        if len(losses):
            ceiling = min(ceiling, absurd, losses[0] + 40 * max(usual, own))
            if _learnt_nothing(cell, cells, usual):
                ceiling = -np.inf
        marked.append(replace(cell, is_finished=cell.loss <= ceiling))
    return marked


def _learnt_nothing(cell: Cell, cells: list[Cell], usual: float) -> bool:
    """Whether all its runs end alike, and far behind what a smaller model reached on no more data."""
    if np.isfinite(cell.loss).sum() < 2 or np.nanmax(cell.excess) > usual:
        return False
    smaller = [each for each in cells if each.size <= cell.size and each.data <= cell.data and each.is_finished.any()]
    return bool(cell.loss[cell.best] > min(each.loss[each.best] for each in smaller) + 10 * usual)


def _ceiling(ranked: np.ndarray) -> float:
    """The loss before the first leap, which is either vast, or large and past most of the runs."""
    for index in range(2, len(ranked)):
        excess, below = ranked[index] - ranked[0], ranked[index - 1] - ranked[0]
        is_vast = excess > 100 * (abs(ranked[0]) + below) > 0
        if is_vast or (index >= max(4, len(ranked) / 2) and excess > 5 * below > 0):
            return float(ranked[index - 1])
    return np.inf


def _usual_excess(ranked: np.ndarray) -> float:
    """How far behind the best a good run is, or 0 if there are too few to tell."""
    behind = ranked[ranked > ranked[0]] - ranked[0] if len(ranked) else ranked
    return float(behind[max(1, len(behind) // 3)]) if len(behind) > 1 else 0.0
