"""The self-check: predict cells that the fit has not seen, beside reusing the nearest cell's best run."""

import math

import numpy as np

from latebloom.scaling.transfer_cells import Axis, Cell, nearest_cell
from latebloom.scaling.transfer_fit import STILL, Fit
from latebloom.scaling.transfer_results import HeldOut, HeldOutCell


def hold_out_largest(fit: Fit) -> HeldOut | None:
    """Hold out the largest size, or the largest fifth of many. Where size is constant, data takes its place."""
    order = fit.places[:, 0 if np.ptp(fit.places[:, 0]) >= STILL else 1]
    levels = np.unique(order)
    is_held = order >= levels[-max(1, len(levels) // 5)]
    rest = [cell for cell, held in zip(fit.cells, is_held, strict=True) if not held]
    if len(rest) < 2 or all(fit.withheld):
        return None
    largest = [cell for cell, held in zip(fit.cells, is_held, strict=True) if held]
    return score(Fit(fit.runs, fit.axes, rest), largest, is_given=False)


def score(fit: Fit, cells: list[Cell], *, is_given: bool) -> HeldOut | None:
    """None if no cell has both a prediction and runs to choose from."""
    names = [axis.name for axis in fit.axes]
    scored = []
    for cell in cells:
        params = fit.predict(cell.size, cell.data).params
        if len(cell.loss) < 2 or all(estimate.value is None for estimate in params.values()):
            continue
        nearest = fit.cells[nearest_cell(fit.cells, cell.size, cell.data)]
        baseline = nearest.values[nearest.best].tolist()
        predicted = [each.nearest if each.value is None else each.value for each in params.values()]
        scored.append(
            HeldOutCell(
                size=cell.size,
                data=cell.data,
                params=params,
                best=dict(zip(names, cell.values[cell.best].tolist(), strict=True)),
                baseline=dict(zip(names, baseline, strict=True)),
                gap=_gap(cell, fit.axes, predicted),
                baseline_gap=_gap(cell, fit.axes, baseline),
            )
        )
    if not scored:
        return None
    gaps, baseline_gaps = [cell.gap for cell in scored], [cell.baseline_gap for cell in scored]
    return HeldOut(
        is_given=is_given,
        cells=scored,
        gap=_mean(gaps),
        baseline_gap=_mean(baseline_gaps),
        baseline_wins=_rank(baseline_gaps) < _rank(gaps),
    )


def describe_defeat(held_out: HeldOut) -> str:
    law, baseline = (
        "picks a run that diverged or was stopped" if gap is None else f"is {100 * gap:.3g}% off the best"
        for gap in (held_out.gap, held_out.baseline_gap)
    )
    return (
        f"On the held-out runs, the baseline of reusing the nearest size's best beats the law: it {baseline}, and the "
        f"law {law}. For a target near the sizes that were searched, the nearest size's best may serve as well."
    )


def _gap(cell: Cell, axes: list[Axis], setting: list[float]) -> float | None:
    offsets = cell.positions - [axis.position(value) for axis, value in zip(axes, setting, strict=True)]
    distances = np.linalg.norm(offsets * [1 if axis.is_linear else axis.unit for axis in axes], axis=1)
    gap = float(cell.excess[np.argmin(distances)] / (abs(cell.loss[cell.best]) or 1))
    return gap if math.isfinite(gap) else None


def _mean(gaps: list[float | None]) -> float | None:
    failures, total = _rank(gaps)
    return None if failures else total / len(gaps)


def _rank(gaps: list[float | None]) -> tuple[int, float]:
    return gaps.count(None), sum(gap for gap in gaps if gap is not None)
