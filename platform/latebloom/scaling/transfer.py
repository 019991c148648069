"""How the best value of each parameter moves with model size and data."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from latebloom.errors import InputError
from latebloom.scaling import transfer_check, transfer_plot
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer_cells import check_runs, choose_axes, describe_cell, split_cells
from latebloom.scaling.transfer_fit import Fit, line_of
from latebloom.scaling.transfer_results import CellOptimum, Estimate, HeldOut, ParameterLaw, Prediction

__all__ = ["Estimate", "Prediction", "TransferLaw", "fit_transfer"]

_CELLS_NAMED = 4


class TransferLaw:
    """The best value of each parameter as a function of size and data."""

    def __init__(self, fit: Fit, held_out: HeldOut | None, warnings: list[str]) -> None:
        self._fit = fit
        self.runs: SearchedRuns = fit.runs
        self.laws: dict[str, ParameterLaw] = {axis.name: fit.law(index) for index, axis in enumerate(fit.axes)}
        self.cells: list[CellOptimum] = [fit.cell_optimum(row) for row in range(len(fit.cells))]
        self.held_out = held_out  # None where too little is left to predict from
        self.warnings = warnings

    def predict(self, size: float, data: float) -> Prediction:
        for name, value in zip(self.runs.columns, (size, data), strict=False):
            if not 0 < value < math.inf:
                raise InputError(f"the target's {name} must be a finite number above 0, got {value}.")
        return self._fit.predict(float(size), float(data))

    def as_dict(self) -> dict[str, Any]:
        return {
            "columns": dict(zip(("size", "data", "loss"), self.runs.columns, strict=True)),
            "laws": {name: asdict(law) for name, law in self.laws.items()},
            "cells": [asdict(cell) for cell in self.cells],
            "held_out": asdict(self.held_out) if self.held_out else None,
            "warnings": list(self.warnings),
        }

    def figure(self, predictions: Sequence[Prediction] = ()) -> Figure:
        return transfer_plot.draw(self._fit, predictions)

    def plot(self, path: str | os.PathLike[str], predictions: Sequence[Prediction] = ()) -> None:
        transfer_plot.save(path, self._fit, predictions)


def fit_transfer(runs: SearchedRuns, held_out: SearchedRuns | None = None, is_for_ladder: bool = False) -> TransferLaw:
    """`held_out` are larger runs to check the law on. Without them, it is checked on the largest of `runs`.

    A ladder shows no exponents. It must train with something, so no prediction is withheld for its interval's width.
    """
    check_runs(runs)
    if not (np.abs(runs.loss) < 1e100).any():
        raise InputError(f"no run has a finite {runs.columns[2]}, so none is best. Search values that do not diverge.")
    axes = choose_axes(runs)
    cells, warnings = split_cells(runs, axes)
    fit = Fit(runs, axes, cells, withholds_wide=not is_for_ladder)
    check = None
    if held_out is not None and len(held_out.loss):
        check_runs(held_out)
        check = transfer_check.score(fit, split_cells(held_out, axes)[0], is_given=True)
    check = check or transfer_check.hold_out_largest(fit)

    warnings = [*runs.notes, *warnings, *_edge_warnings(fit, is_for_ladder)]
    if not is_for_ladder:
        warnings += _line_warnings(fit)
    if check is None and not all(fit.withheld):
        warnings.append("The law is unchecked: without the largest runs, too little is left to predict them from.")
    if check is not None and check.baseline_wins:
        warnings.append(transfer_check.describe_defeat(check))
    return TransferLaw(fit, check, warnings)


def _edge_warnings(fit: Fit, is_for_ladder: bool) -> list[str]:
    how = ": raise search.trials, or widen the range, and run the ladder again" if is_for_ladder else ""
    warnings = []
    for index, axis in enumerate(fit.axes):
        for side, end, further in ((-1, "lowest", "lower"), (1, "highest", "higher")):
            rows = np.flatnonzero(fit.optima.edge[:, index] == side)[::-1]
            if not len(rows) or not fit.optima.has_effect[index]:
                continue
            cells = [fit.cells[row] for row in rows[:_CELLS_NAMED]]
            ends = [side * (side * cell.values[:, index]).max() for cell in cells]
            named = [f"{at:.3g} at {describe_cell(cell, fit.runs)}" for at, cell in zip(ends, cells, strict=True)]
            if len(rows) > _CELLS_NAMED:
                named.append(f"and in {len(rows) - _CELLS_NAMED} more cells")
            warnings.append(
                f"The best {axis.name} lies at the edge of what was tried, its {end} value: {'; '.join(named)}. "
                f"Try {further} values there{how}."
            )
    return warnings


def _line_warnings(fit: Fit) -> list[str]:
    line = None if all(fit.withheld) else line_of(fit.places)
    if line is None or np.abs(line).min() < 0.05:
        return []
    size, data, _ = fit.runs.columns
    return [
        f"{data} follows {size}^{line[1] / line[0]:.2f} in these runs, so the exponent of {size} is that of the two "
        "together, and holds only along that line."
    ]
