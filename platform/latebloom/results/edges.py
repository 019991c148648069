"""Whether good values lie at the edge of a range, so that better ones may lie beyond it."""

import statistics
from collections.abc import Collection
from typing import Any, Literal

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number, space_of
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

Edge = Literal["lower", "upper"]

_AT_EDGE = 0.05  # of a range, on its own scale
_NEAR_EDGE = 0.15  # Where the metric improves all the way to an edge, the best quarter has its median at 0.125.


def winners_edges(state: SweepState, winner: TrialState, but: Collection[str]) -> list[tuple[Dimension, Edge]]:
    if len(state.averaged or state.trials) == 1:
        return []
    edges = []
    for dimension in space_of(state.sweep).dimensions:
        if dimension.key not in winner.point or dimension.key in but:
            continue
        edge = _edge(dimension, winner.point[dimension.key], _AT_EDGE)
        if edge and not _was_passed(state, dimension, edge):
            edges.append((dimension, edge))
    return edges


def crowded_edge(state: SweepState, dimension: Dimension, best_values: list[Any]) -> Edge | None:
    """The one that most of the best trials lie near."""
    numbers = list(filter(is_number, best_values))
    if len(numbers) < 3:
        return None
    edge = _edge(dimension, statistics.median_low(numbers), _NEAR_EDGE)
    is_most = edge == _edge(dimension, statistics.median_high(numbers), _NEAR_EDGE)
    return edge if edge and is_most and not _was_passed(state, dimension, edge) else None


def _was_passed(state: SweepState, dimension: Dimension, edge: Edge) -> bool:
    """Whether a trial has tried what lies beyond, before the range was narrowed."""
    distribution = dimension.distribution
    ends = distribution.values if isinstance(distribution, Choice) else (distribution.low, distribution.high)
    lowest, highest = min(ends), max(ends)
    tried = filter(is_number, (trial.sampled_point.get(dimension.key) for trial in state.searched_trials))
    return any(value > highest if edge == "upper" else value < lowest for value in tried)


def _edge(dimension: Dimension, value: Any, margin: float) -> Edge | None:
    distribution = dimension.distribution
    if not distribution.holds(value):
        return None
    if isinstance(distribution, Choice):
        ordered = distribution.count > 2 and all(type(each) in (int, float) for each in distribution.values)
        if not ordered or dimension.key.endswith("seed"):
            return None
        lowest = min(distribution.values)
        at_bottom = value == lowest
        at_top = value == max(distribution.values)
    elif distribution.low == distribution.high:  # Rounding has left one value.
        return None
    else:
        lowest = distribution.low
        at_bottom = distribution.unit(value) <= margin or value == lowest
        at_top = distribution.unit(value) >= 1 - margin or value == distribution.at(1)
    if at_top:
        return "upper"
    if at_bottom and lowest != 0:  # Nothing lies below a dropout or a decay of 0.
        return "lower"
    return None
