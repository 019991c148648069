"""Whether good values lie at the edge of a range, so that better ones may lie beyond it."""

from collections import Counter
from collections.abc import Collection
from typing import Any, Literal

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number, space_of
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

Edge = Literal["lower", "upper"]

_AT_EDGE = 0.05  # of a range, on its own scale
_NEAR_EDGE = 0.15  # for the value at which the trend is best, as the last trials of a small search stop short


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


def promising_edge(state: SweepState, dimension: Dimension, best_value: Any) -> Edge | None:
    """Where results still improve at the last value tried. `best_value` is where a parameter's trend is best."""
    edge = _edge(dimension, best_value, _NEAR_EDGE)
    if edge is None or _was_passed(state, dimension, edge):
        return None
    if _edge(dimension, best_value, _AT_EDGE):  # A sampler crowds trials there, and the very last is as good as any.
        return edge
    tried = [trial.point.get(dimension.key) for trial in state.searched_trials if trial.usable]
    numbers = [best_value, *filter(is_number, tried)]
    return edge if best_value == (max(numbers) if edge == "upper" else min(numbers)) else None


def favoured_edge(state: SweepState, dimension: Dimension, best_values: list[float]) -> Edge | None:
    """The one whose quarter of the range holds most of the best trials."""
    edges = Counter(_edge(dimension, value, 0.25) for value in best_values)
    edge = next((edge for edge, count in edges.items() if 2 * count > len(best_values)), None)
    return edge if edge and not _was_passed(state, dimension, edge) else None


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
        ordered = distribution.count > 2 and all(map(is_number, distribution.values))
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
