"""Where each cell's optimum lies and how surely, from the lowest points of many bowls that fit its runs."""

from dataclasses import dataclass, replace

import numpy as np

from latebloom.scaling.transfer_bowls import Bowls, Points, split_terms, terms
from latebloom.scaling.transfer_cells import Cell
from latebloom.scaling.transfer_minima import find_cliff, lowest_points

_ROUNDS = 3
_DRAWS = 400
_RUNS_PER_PARAMETER = 40  # The worse runs of a large cell say little about its optimum.
_NO_EFFECT = -1.0  # the log odds below which a parameter is taken not to matter
_LEVELS = (0.025, 0.16, 0.5, 0.84, 0.975)


@dataclass(frozen=True, kw_only=True)
class Optima:
    """Positions on the axes. The arrays begin with (cells, parameters)."""

    quantiles: np.ndarray  # at _LEVELS, on the last axis
    spread: np.ndarray  # the standard error; infinite where the cell says nothing
    edge: np.ndarray  # -1 or 1 where the best lies at the lowest or the highest value tried, else 0
    is_bound: np.ndarray  # The optimum may well lie past that edge.
    has_effect: np.ndarray  # (parameters,)
    common_share: np.ndarray  # (parameters,): how much of the error's variance all cells have in common

    @property
    def is_measured(self) -> np.ndarray:
        return np.isfinite(self.spread) & ~self.is_bound


def locate_optima(cells: list[Cell]) -> Optima:
    count = cells[0].positions.shape[1]
    varies = np.array([cell.varies for cell in cells])
    centres = np.array([cell.positions[cell.best] for cell in cells])
    kept = [_kept_runs(cell) for cell in cells]
    points = [_points(*each) for each in zip(cells, kept, _scales(cells, kept), strict=True)]
    reach = np.concatenate([cell.offsets[1:] ** 2 for cell in points])
    guess = 1 / (np.maximum(reach.sum(axis=0) / max(1, len(reach)), 0.1) * max(1, varies.any(axis=0).sum()))
    curvature = guess
    for remaining in reversed(range(_ROUNDS)):
        bowls = Bowls(points, guess, curvature)
        drawn = bowls.draw(_DRAWS // 4 if remaining else _DRAWS)
        found = [lowest_points(*each) for each in zip(cells, centres, drawn, strict=True)]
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
    has_effect = [
        _decides_failure(cells, index) or bowls.evidence_of_effect(index) > _NO_EFFECT for index in range(count)
    ]
    return Optima(
        quantiles=quantiles,
        spread=np.where(varies, _spread(quantiles), np.inf),
        edge=np.array([edge for edge, _ in edges]),
        is_bound=np.array([is_bound for _, is_bound in edges]),
        has_effect=np.array(has_effect) & varies.any(axis=0),
        common_share=_common_share(np.array([lowest for lowest, _ in found])),
    )


def _decides_failure(cells: list[Cell], index: int) -> bool:
    """Whether the failed runs show that the parameter matters, which a handful of finished ones cannot."""
    cliffs = [any(find_cliff(cell, index, side) is not None for side in (-1, 1)) for cell in cells]
    few = [not cell.is_finished.all() and cell.is_finished.sum() <= cell.varies.sum() + 2 for cell in cells]
    return max(sum(cliffs), sum(few)) >= len(cells) / 2


def _kept_runs(cell: Cell) -> np.ndarray:
    count = min(int(cell.is_finished.sum()), _RUNS_PER_PARAMETER * cell.positions.shape[1])
    return np.argsort(cell.loss, kind="stable")[:count]


def _scales(cells: list[Cell], kept: list[np.ndarray]) -> np.ndarray:
    """The unit of each cell's losses: the usual excess of all cells, unless its own is of another order."""
    logs = np.full((len(cells), 2), np.nan)
    for index, (cell, rows) in enumerate(zip(cells, kept, strict=True)):
        behind = rows[cell.excess[rows] > 0]
        if len(behind):
            squares = ((cell.positions[behind] - cell.positions[cell.best]) ** 2).sum(axis=1)
            logs[index] = np.median(np.log([cell.excess[behind], cell.excess[behind] / squares]), axis=1)
    if np.isnan(logs).all():
        return np.ones(len(cells))
    usual = np.nanmedian(logs, axis=0)
    apart = np.nan_to_num(logs - usual)
    # A narrower search also has a smaller excess, so the steepness must differ too.
    agreed = np.clip(0, apart.min(axis=1), apart.max(axis=1))
    return np.exp(usual[0] + agreed - np.clip(agreed, -1, 1))


def _heights(offsets: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """A run's excess, or more if a parabola through a run on the way to it rises higher.

    Far from the optimum the loss levels off, as when nothing is learnt, and such runs must not flatten the bowl.
    """
    distances = np.maximum(np.linalg.norm(offsets, axis=1), 1e-9)
    directions = offsets / distances[:, None]
    ratios = distances[:, None] / distances
    is_on_the_way = (directions @ directions.T > 0.95) & (ratios > 1) & (ratios < 4.5)
    return np.maximum(excess, (is_on_the_way * excess * ratios**2).max(axis=1))


def _points(cell: Cell, rows: np.ndarray, scale: float) -> Points:
    offsets, excess = cell.positions[rows] - cell.positions[cell.best], cell.excess[rows] / scale
    return Points(
        offsets=offsets,
        excess=excess,
        height=_heights(offsets, excess),
        repeats=cell.repeats[rows],
        scatter=cell.scatter[rows] / scale**2,
        doubt=np.ones(len(rows)),
        span=np.ptp(cell.positions, axis=0),
    )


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
