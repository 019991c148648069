"""The lowest point of each drawn bowl of a cell, in the light of the runs that failed."""

import numpy as np

from latebloom.scaling.transfer_bowls import bends, split_terms
from latebloom.scaling.transfer_cells import Cell

_GRID = 61
_SWEEPS = 6
_SLACK = 1.5  # One side of a bowl may be straight, or bend down a little.
_UNLIKELY = 0.03  # the weight of a bowl that bends down, or whose lowest point is where a run failed
_FAILURES_WEIGHED = 20


def lowest_points(cell: Cell, centre: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions (draws, parameters), found by coordinate descent from the centre, and a weight for each."""
    slopes, shape, pairs = split_terms(drawn, len(centre))
    varied = np.flatnonzero(cell.varies).tolist()
    cliffs = {index: {side: find_cliff(cell, index, side) for side in (-1, 1)} for index in varied}
    grids = {index: _grid(cell.positions[:, index], cliffs[index]) - centre[index] for index in varied}
    curves = {index: shape[:, index] @ bends(grid).T for index, grid in grids.items()}
    lowest = np.zeros_like(slopes)
    for _ in range(_SWEEPS if len(varied) > 1 else 1):
        for index, grid in grids.items():
            slope = slopes[:, index] + (pairs[:, index] * lowest).sum(axis=1)
            lowest[:, index] = _descend(grid, curves[index] + np.outer(slope, grid), lowest[:, index])
    lowest += centre

    # A bowl that falls all the way to a cliff has its best before it, and the last value that worked is the safer end.
    shares = np.random.default_rng(0).permutation(0.9 * np.linspace(0, 1, len(lowest)) ** 2)
    for index in varied:
        for side, cliff in cliffs[index].items():
            if cliff is not None:
                last = side * (side * cell.positions[cell.is_finished, index]).max()
                is_over = np.isclose(lowest[:, index], cliff, rtol=0, atol=1e-6)
                lowest[is_over, index] = last + shares[is_over] * (cliff - last)
    return lowest, _weights(cell, lowest, shape)


def find_cliff(cell: Cell, index: int, side: int) -> float | None:
    """The first position past the finished runs, if it is this parameter that fails the runs from there on."""
    tried = side * cell.positions[:, index]
    is_beyond = tried > tried[cell.is_finished].max()
    is_in_line_with_best = ~np.delete(cell.positions - cell.positions[cell.best], index, axis=1).any(axis=1)
    failure_rate = ((~cell.is_finished & ~is_beyond).sum() + 1) / ((~is_beyond).sum() + 2)
    if (is_beyond & is_in_line_with_best).any() or failure_rate ** is_beyond.sum() < 0.05:
        return side * float(tried[is_beyond].min())
    return None


def _grid(tried: np.ndarray, cliffs: dict[int, float | None]) -> np.ndarray:
    margin = 0.3 * np.ptp(tried)
    low = tried.min() - margin if cliffs[-1] is None else cliffs[-1]
    high = tried.max() + margin if cliffs[1] is None else cliffs[1]
    return np.linspace(low, high, _GRID)


def _descend(grid: np.ndarray, curves: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Walk down each curve to its nearest minimum, and refine that by a parabola through three points."""
    rows, steps = np.arange(len(curves)), np.arange(len(grid) - 1)
    here = np.clip(np.searchsorted(grid, start) - 1, 0, len(grid) - 2)
    is_rising = np.diff(curves, axis=1) > 0
    to_right = np.where(is_rising & (steps >= here[:, None]), steps, len(grid) - 1).min(axis=1)
    to_left = np.where(~is_rising & (steps < here[:, None]), steps + 1, 0).max(axis=1)
    lowest = np.where(is_rising[rows, here], to_left, to_right)
    inner = np.clip(lowest, 1, len(grid) - 2)
    left, middle, right = (curves[rows, inner + step] for step in (-1, 0, 1))
    shift = np.clip((left - right) / np.maximum(2 * (left - 2 * middle + right), 1e-12), -1, 1)
    return grid[lowest] + np.where(lowest == inner, shift, 0) * (grid[1] - grid[0])


def _weights(cell: Cell, lowest: np.ndarray, shape: np.ndarray) -> np.ndarray:
    is_convex = _SLACK * shape[:, cell.varies, 0] > np.abs(shape[:, cell.varies, 1])
    log_weights = np.log(_UNLIKELY) * (~is_convex).sum(axis=1)

    # A failed run was worse than the best one, so it should be further from the optimum.
    steepness = np.sqrt(np.abs(shape[:, :, 0]).mean(axis=0))
    steepness /= steepness.max()
    best, failed = cell.positions[cell.best], cell.positions[~cell.is_finished]
    failed = failed[np.argsort(np.linalg.norm((failed - best) * steepness, axis=1))[:_FAILURES_WEIGHED]]
    to_failed = np.linalg.norm((lowest[:, None] - failed) * steepness, axis=2)
    to_best = np.linalg.norm((lowest - best) * steepness, axis=1, keepdims=True)
    is_further = 0.5 + 0.5 * np.tanh(3 * (to_failed - to_best) / (to_failed + to_best + 1e-9) + 1)
    log_weights = log_weights + np.log(_UNLIKELY + is_further).sum(axis=1)

    weights = np.exp(log_weights - log_weights.max())
    while weights.sum() ** 2 < 0.05 * len(weights) * (weights**2).sum():  # A few draws must not speak for all.
        weights = (weights + 1e-12) ** 0.7
    return weights / weights.sum()
