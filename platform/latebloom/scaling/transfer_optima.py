"""Where each cell's optimum lies and how surely, from the lowest points of many bowls that fit its runs."""

from dataclasses import dataclass, replace

import numpy as np

from latebloom.scaling.transfer_bowls import Bowls, Points, bends, split_terms, terms
from latebloom.scaling.transfer_cells import Cell

_ROUNDS = 3
_DRAWS = 400
_GRID = 41
_RUNS_PER_PARAMETER = 40  # The worse runs of a large cell say little about its optimum.
_UNLIKELY = 0.03  # the weight of a bowl that bends down, or whose lowest point is where a run failed
_LEVELS = (0.025, 0.16, 0.5, 0.84, 0.975)


@dataclass(frozen=True, kw_only=True)
class Optima:
    """Positions on the axes. The arrays begin with (cells, parameters)."""

    quantiles: np.ndarray  # at _LEVELS
    spread: np.ndarray  # the standard error; infinite where the cell says nothing
    edge: np.ndarray  # -1 or 1 where the best lies at the lowest or the highest value tried, else 0
    is_bound: np.ndarray  # The optimum may well lie past that edge.
    has_effect: np.ndarray  # (parameters,)
    common_share: np.ndarray  # (parameters,): how much of the error's variance all cells have in common

    @property
    def middle(self) -> np.ndarray:
        return self.quantiles[:, :, 2]


def locate_optima(cells: list[Cell]) -> Optima:
    count = cells[0].positions.shape[1]
    varies = np.array([cell.varies for cell in cells])
    centres = np.array([cell.positions[cell.best] for cell in cells])
    excess = np.concatenate([cell.excess[cell.is_finished] for cell in cells])
    scale = float(np.median(excess[excess > 0])) if (excess > 0).any() else 1.0
    kept = [_kept_runs(cell) for cell in cells]
    points = [_points(cell, rows, scale) for cell, rows in zip(cells, kept, strict=True)]
    reach = np.concatenate([cell.offsets**2 for cell in points])
    guess = 1 / (np.maximum(reach.mean(axis=0), 0.1) * max(1, varies.any(axis=0).sum()))
    curvature = guess
    for remaining in reversed(range(_ROUNDS)):
        bowls = Bowls(points, guess, curvature)
        drawn = bowls.draw(_DRAWS // 4 if remaining else _DRAWS)
        found = [_lowest_points(*each) for each in zip(cells, centres, drawn, strict=True)]
        quantiles = np.array([_quantiles(lowest, weights) for lowest, weights in found])
        if not remaining:
            break
        curvatures = split_terms(drawn.mean(axis=0), count)[1][:, :, 0]
        curvature = np.maximum(np.sqrt((curvatures**2).mean(axis=0)), 0.1 * guess)
        for index, (cell, rows) in enumerate(zip(cells, kept, strict=True)):
            old, tried = points[index], cell.positions[rows]
            surprise = (old.excess - terms(old.offsets) @ drawn[index].mean(axis=0)) ** 2 / bowls.variances(old)
            centres[index] = np.clip(quantiles[index, :, 2], tried.min(axis=0), tried.max(axis=0))
            points[index] = replace(old, offsets=tried - centres[index], doubt=np.maximum(1, surprise / 4))

    edges = [_edges(cell, *each) for cell, each in zip(cells, found, strict=True)]
    has_failures = any(not cell.is_finished.all() for cell in cells)
    # A handful of finished runs cannot show an effect, but the failure of the others does.
    is_told_by_failures = has_failures and np.median([len(rows) for rows in kept]) <= count + 2
    has_effect = [bool(is_told_by_failures or bowls.evidence_of_effect(index) > 0) for index in range(count)]
    return Optima(
        quantiles=quantiles,
        spread=np.where(varies, _spread(quantiles), np.inf),
        edge=np.array([edge for edge, _ in edges]),
        is_bound=np.array([is_bound for _, is_bound in edges]),
        has_effect=np.array(has_effect) & varies.any(axis=0),
        common_share=_common_share(np.array([lowest for lowest, _ in found])),
    )


def _kept_runs(cell: Cell) -> np.ndarray:
    count = min(int(cell.is_finished.sum()), _RUNS_PER_PARAMETER * cell.positions.shape[1])
    return np.argsort(cell.loss, kind="stable")[:count]


def _points(cell: Cell, rows: np.ndarray, scale: float) -> Points:
    return Points(
        offsets=cell.positions[rows] - cell.positions[cell.best],
        excess=cell.excess[rows] / scale,
        repeats=cell.repeats[rows],
        scatter=cell.scatter[rows] / scale**2,
        doubt=np.ones(len(rows)),
        span=np.ptp(cell.positions, axis=0),
    )


def _limits(cell: Cell, index: int) -> list[float]:
    """How far the optimum is looked for: a little past what was tried, but not past where all runs failed."""
    others = np.delete(cell.positions - cell.positions[cell.best], index, axis=1)
    is_in_line = ~others.any(axis=1)
    limits = []
    for side in (-1, 1):
        tried = side * cell.positions[:, index]
        is_beyond = tried > tried[cell.is_finished].max()
        by_chance = (((~cell.is_finished & ~is_beyond).sum() + 1) / ((~is_beyond).sum() + 2)) ** is_beyond.sum()
        if (is_beyond & is_in_line).any() or by_chance < 0.05:
            limits.append(side * float(tried[is_beyond].min()))
        else:
            limits.append(side * float(tried.max() + 0.3 * np.ptp(tried)))
    return limits


def _lowest_points(cell: Cell, centre: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest point of each bowl, found by coordinate descent, and a weight for each."""
    slopes, shape, pairs = split_terms(drawn, len(centre))
    varied = np.flatnonzero(cell.varies)
    grids = {index: np.linspace(*_limits(cell, index), _GRID) - centre[index] for index in varied}
    curves = {index: shape[:, index] @ bends(grid).T for index, grid in grids.items()}
    lowest = np.zeros_like(slopes)
    for _ in range(6 if len(varied) > 1 else 1):
        for index, grid in grids.items():
            slope = slopes[:, index] + (pairs[:, index] * lowest).sum(axis=1)
            lowest[:, index] = _argmin(grid, curves[index] + np.outer(slope, grid))

    is_convex = shape[:, varied, 0] > np.abs(shape[:, varied, 1])
    log_weights = np.log(_UNLIKELY) * (~is_convex).sum(axis=1)
    # A failed run was worse than the best one, so it should be further from the optimum.
    steepness = np.sqrt(np.abs(shape[:, :, 0]).mean(axis=0))
    steepness /= steepness.max()
    failed = cell.positions[~cell.is_finished] - centre
    failed = failed[np.argsort(np.linalg.norm(failed * steepness, axis=1), kind="stable")[:20]]
    to_failed = np.linalg.norm((lowest[:, None] - failed) * steepness, axis=2)
    to_best = np.linalg.norm((lowest + centre - cell.positions[cell.best]) * steepness, axis=1, keepdims=True)
    is_further = 0.5 + 0.5 * np.tanh(3 * (to_failed - to_best) / (to_failed + to_best + 1e-9) + 1)
    log_weights = log_weights + np.log(_UNLIKELY + is_further).sum(axis=1)
    weights = np.exp(log_weights - log_weights.max())
    while weights.sum() ** 2 < 0.05 * len(weights) * (weights**2).sum():  # A few draws must not speak for all.
        weights = (weights + 1e-12) ** 0.7
    return lowest + centre, weights / weights.sum()


def _argmin(grid: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Between the points of the grid, by a parabola through the lowest three."""
    lowest = curves.argmin(axis=1)
    inner = np.clip(lowest, 1, len(grid) - 2)
    left, middle, right = (curves[np.arange(len(curves)), inner + step] for step in (-1, 0, 1))
    shift = np.clip((left - right) / np.maximum(2 * (left - 2 * middle + right), 1e-12), -1, 1)
    return grid[lowest] + np.where(lowest == inner, shift, 0) * (grid[1] - grid[0])


def _quantiles(lowest: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.quantile(lowest, _LEVELS, axis=0, weights=weights, method="inverted_cdf").T


def _spread(quantiles: np.ndarray) -> np.ndarray:
    inner = (quantiles[..., 3] - quantiles[..., 1]) / 2
    outer = (quantiles[..., 4] - quantiles[..., 0]) / 3.92
    return np.maximum(np.maximum(inner, outer), 0.01)


def _edges(cell: Cell, lowest: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    edge = np.zeros(lowest.shape[1], dtype=int)
    is_bound = np.zeros(len(edge), dtype=bool)
    is_best = cell.loss == cell.loss[cell.best]
    for side in (-1, 1):
        end = (side * cell.positions).max(axis=0)
        beyond = weights @ (side * lowest > end)
        is_at_end = (side * cell.positions[is_best] == end).all(axis=0)
        here = cell.varies & (is_at_end | (beyond > 0.7))
        edge[here] = side
        is_bound[here] = beyond[here] > 0.1
    return edge, is_bound


def _common_share(lowest: np.ndarray) -> np.ndarray:
    """The mean correlation of two cells' draws, which are (cells, draws, parameters)."""
    centred = lowest - lowest.mean(axis=1, keepdims=True)
    standard = centred / np.maximum(centred.std(axis=1, keepdims=True), 1e-9)
    pairs = (standard.sum(axis=0) ** 2 - (standard**2).sum(axis=0)).mean(axis=0)
    return np.clip(pairs / max(1, len(lowest) * (len(lowest) - 1)), 0, 0.8)
