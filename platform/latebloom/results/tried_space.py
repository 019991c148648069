"""The dimensions that hold every trial of a sweep whose space may have changed, and what has changed in it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from latebloom.config.overrides import as_notation
from latebloom.config.space import Choice, Dimension, Distribution, Range, Space
from latebloom.config.space_changes import UNKNOWN, as_drawn, is_number, space_of, value_at
from latebloom.config.values import likeness
from latebloom.storage.trial_state import TrialState

_MOST_CHOICES = 6  # More numbers than these are shown as a range.
_LOG_RATIO = 30


def tried_dimensions(space: Space, trials: Sequence[TrialState]) -> tuple[Dimension, ...]:
    tried: dict[str, dict[str, Any]] = {}
    for trial in trials:
        for key, value in trial.point.items():
            tried.setdefault(key, {}).setdefault(likeness(value), value)
    dimensions = [
        replace(each, distribution=_holding(each.distribution, list(tried.pop(each.key, {}).values())))
        for each in space.dimensions
    ]
    dimensions += [Dimension(key, _spanning(list(values.values()))) for key, values in tried.items() if len(values) > 1]
    return tuple(dimensions)


def changed_ranges(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each key that one of two recorded sweeps searches, and the other does not search alike."""
    keys = dict.fromkeys(each.key for sweep in (old, new) for each in space_of(sweep).dimensions)
    notations = {key: (value_at(old, key), value_at(new, key)) for key in keys}
    return [
        f"{key} was {_shown(before)} and is now {_shown(after)}"
        for key, (before, after) in notations.items()
        if likeness(before) != likeness(after)
    ]


def _shown(notation: Any) -> str:
    return "unset" if notation is UNKNOWN else f"{as_notation(notation):.200}"


def _holding(distribution: Distribution, values: list[Any]) -> Distribution:
    outside = [value for value in values if as_drawn(distribution, value) is UNKNOWN]
    if isinstance(distribution, Choice):
        return _spanning([*distribution.values, *outside]) if outside else distribution
    numbers = [value for value in outside if is_number(value) and not distribution.holds(value)]
    if not numbers:
        return distribution
    low, high = min(distribution.low, *numbers), max(distribution.high, *numbers)
    return Range(low, high, log=distribution.log and low > 0)


def _spanning(values: list[Any]) -> Distribution:
    if not all(map(is_number, values)):
        return Choice(tuple(values))
    if len(values) <= _MOST_CHOICES:
        return Choice(tuple(sorted(values)))
    low, high = min(values), max(values)
    return Range(low, high, log=low > 0 and high >= _LOG_RATIO * low)
