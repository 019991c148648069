"""A sampler's order of trials: those that meet the constraints first, and among them by their objectives."""

import math
from collections.abc import Sequence

import numpy as np

from latebloom.samplers.base import TrialHistory

_SORTED_BY_FRONT = 64  # Fronts are peeled off until they hold so many trials. The order of the rest matters little.


def has_result(trial: TrialHistory) -> bool:
    return trial.failed or len(trial.values) > 0 or trial.violation != 0


def ranks(trials: Sequence[TrialHistory]) -> np.ndarray:
    """For each trial, the fraction that is better, with half of those that tie. It is 1 for a failure.

    A trial counts with its best value so far. That favours those that trained longer, which the scheduler chose on
    evidence.
    """
    values = np.array([math.inf if trial.failed else trial.best.value for trial in trials])
    violations = np.array([math.inf if trial.failed else trial.violation for trial in trials], dtype=float)
    is_feasible = (violations == 0) & np.isfinite(values)
    is_infeasible = (violations > 0) & np.isfinite(violations)
    values = values[is_feasible]
    if count := len(max([trial.others for trial in trials], key=len, default=())):
        others = np.array([trial.others or (math.inf,) * count for trial in trials])[is_feasible]
        values = _places_by_front(np.column_stack([values, np.where(np.isfinite(others), others, math.inf)]))
    places = np.full(len(trials), float(len(trials)))
    places[is_feasible] = _places(values)
    places[is_infeasible] = len(values) + _places(violations[is_infeasible])
    return places / max(len(trials), 1)


def leads(best_first: Sequence[TrialHistory]) -> np.ndarray | None:
    """How far each trial but the last is ahead of the last. None if no one number says so, or none is ahead.

    Where most configurations learn nothing, ranks would make as much of their tiny differences as of one that learns.
    """
    if any(trial.failed or trial.others or trial.violation for trial in best_first):
        return None
    gains = [best_first[-1].best.value - trial.best.value for trial in best_first[:-1]]
    return np.array(gains) if 0 < sum(gains) < math.inf else None


def _places(values: np.ndarray) -> np.ndarray:
    """From 0. Equal values share the middle of their places."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts + 1) / 2)[kinds]


def _places_by_front(objectives: np.ndarray) -> np.ndarray:
    """`objectives` is (trials, objectives). Front after front, and within one the loneliest first."""
    totals = np.sum([_places(column) for column in objectives.T], axis=0)
    left = np.argsort(totals, kind="stable")  # so that none is dominated by a later one
    order: list[int] = []
    while len(left) and len(order) < _SORTED_BY_FRONT:
        front = _first_front(objectives, left)
        order += front[np.argsort(-_crowding_distances(objectives[front]), kind="stable")].tolist()
        left = left[~np.isin(left, front)]
    return np.argsort([*order, *left])


def _first_front(objectives: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Of trials with equal objectives it has one, since the others add nothing to it."""
    front = []
    while len(candidates):
        front.append(candidates[0])
        candidates = candidates[(objectives[candidates] < objectives[candidates[0]]).any(axis=1)]
    return np.array(front)


def _crowding_distances(front: np.ndarray) -> np.ndarray:
    """The gap between each trial's neighbours, summed over the objectives, as in NSGA-II. The ends have no limit."""
    distances = np.zeros(len(front))
    for column in front.T:
        order = np.argsort(column, kind="stable")
        order = order[np.isfinite(column[order])]
        values = column[order]
        if len(order) and values[-1] > values[0]:
            distances[order[1:-1]] += (values[2:] - values[:-2]) / (values[-1] - values[0])
            distances[order[[0, -1]]] = math.inf
    return distances
