"""What an earlier trial is in a space that has changed since it was sampled."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol, Self, TypeGuard

from latebloom.config.differences import flattened
from latebloom.config.loop_settings import CHANGEABLE, LoopSettings
from latebloom.config.space import Choice, Distribution, Point, Space
from latebloom.config.space_notation import read_space
from latebloom.config.values import copied, key_text, likeness

UNKNOWN: Any = object()


class RecordedTrial(Protocol):
    name: str
    point: Point  # a value for each key in which the sweep's trials differ
    sampled_point: Point  # only for those that were searched when it was sampled
    given_params: dict[str, Any]
    params: dict[str, Any]  # with the task's defaults, once its model was built
    loop: dict[str, Any]
    rerun_of: str | None


def space_of(sweep: Mapping[str, Any]) -> Space:
    """`sweep` is as recorded, here and below."""
    return read_space({"params": sweep["params"], "loop": sweep["loop"]})


def is_under(key: str, others: Iterable[str]) -> bool:
    return any(key == other or key.startswith(f"{other}.") for other in others)


def value_at(node: Any, key: str) -> Any:
    """What a dotted key names among nested mappings and lists, or UNKNOWN."""
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return UNKNOWN
    for name, inner in node.items():
        text = key_text(name)
        if key == text:
            return inner
        if key.startswith(f"{text}.") and (value := value_at(inner, key[len(text) + 1 :])) is not UNKNOWN:
            return value
    return UNKNOWN


def given_value(trial: RecordedTrial, key: str) -> Any:
    return value_at({"params": trial.given_params, "loop": trial.loop}, key)


def used_value(trial: RecordedTrial, key: str) -> Any:
    """What it was given or else the default that the record shows, or UNKNOWN."""
    if (value := given_value(trial, key)) is not UNKNOWN:
        return value
    if key.startswith("loop."):
        return _loop_default(trial.loop, key)
    return value_at({"params": trial.params}, key)


def _loop_default(loop: Mapping[str, Any], key: str) -> Any:
    with suppress(ValueError):  # Settings that are invalid only together end their trial, and stay in the record.
        return value_at({"loop": LoopSettings.model_validate({"epochs": 1, **loop}).model_dump()}, key)
    return UNKNOWN


def as_drawn(distribution: Distribution, value: Any) -> Any:
    """The value as a sampler would draw it, such as 0.0 for 0, or UNKNOWN if none would."""
    if isinstance(distribution, Choice):
        position = distribution.position(value)
        return UNKNOWN if position is None else distribution.nth(position)
    if not is_number(value) or not distribution.low <= value <= distribution.high:
        return UNKNOWN
    if distribution.count is None:
        return value if distribution.integer else float(value)
    index = min(round((value - distribution.low) / (distribution.step or 1)), distribution.count - 1)
    nearest = distribution.nth(index)
    is_on_a_step = nearest == value or (not distribution.integer and math.isclose(nearest, value, rel_tol=1e-11))
    return nearest if is_on_a_step else UNKNOWN


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


class Placement:
    """Places the trials of a record in one space."""

    def __init__(self, space: Space, trials: Iterable[RecordedTrial], seed: int) -> None:
        """`seed` is `search.seed`, the default of `loop.seed`."""
        self.space = space
        self._trials = [trial for trial in trials if not trial.rerun_of]
        self._searched = {dimension.key for dimension in space.dimensions}
        sampled = dict.fromkeys(key for trial in self._trials for key in trial.sampled_point)
        self.once_searched = [key for key in sampled if key not in self._searched]
        self._defaults: dict[str, Any] = {"loop.seed": seed}

    @classmethod
    def in_recorded(cls, sweep: Mapping[str, Any], trials: Iterable[RecordedTrial]) -> Self:
        return cls(space_of(sweep), trials, sweep["search"].get("seed", 0))

    def whole_point(self, trial: RecordedTrial) -> Point:
        """Its sampled point, and the values that it had of keys that were searched only later, or only earlier."""
        point = dict(trial.sampled_point)
        for dimension in self.space.dimensions:
            if dimension.key in point:
                continue
            is_active = dimension.active(self.space.as_listed(point))
            value = self._value(trial, dimension.key) if is_active else given_value(trial, dimension.key)
            if value is not UNKNOWN:
                point[dimension.key] = value
        for key in self.once_searched:
            value = used_value(trial, key)
            # A default that the task derives from other values would look like a value that the sweep had fixed.
            is_set = given_value(trial, key) is not UNKNOWN or likeness(value) == likeness(self.default(key))
            if key not in point and value is not UNKNOWN and is_set:
                point[key] = value
        return point

    def searched_values(self, point: Point) -> Point:
        """What a sampler is shown of a whole point. A value may lie outside its range."""
        values: Point = {}
        for dimension in self.space.dimensions:
            if dimension.key in point and dimension.active(values):
                drawn = as_drawn(dimension.distribution, point[dimension.key])
                values[dimension.key] = point[dimension.key] if drawn is UNKNOWN else drawn
        return values

    def unknown_keys(self, point: Point) -> list[str]:
        values = self.searched_values(point)
        return [each.key for each in self.space.dimensions if each.active(values) and each.key not in values]

    def other_fixed_keys(self, point: Point) -> list[str]:
        """Those that are now fixed at another value than this whole point has."""
        unsearched = [key for key in point if key not in self._searched]
        if not unsearched:
            return []
        now = self.space.configuration(self.searched_values(point))
        keys = []
        for key in unsearched:
            value = value_at(now, key)
            if likeness(self.default(key) if value is UNKNOWN else value) != likeness(point[key]):
                keys.append(key)
        return keys

    def outside_keys(self, point: Point) -> list[str]:
        """Those whose value the space no longer offers. One between two steps of a range still counts as offered."""
        values = self.searched_values(point)
        beyond = [
            dimension.key
            for dimension in self.space.dimensions
            if dimension.key in values and not dimension.distribution.holds(values[dimension.key])
        ]
        return beyond + self.other_fixed_keys(point)

    def default(self, key: str) -> Any:
        """The one value that all trials had which were given none, or UNKNOWN."""
        if key not in self._defaults:
            used = (used_value(trial, key) for trial in self._trials if given_value(trial, key) is UNKNOWN)
            found = {likeness(value): value for value in used if value is not UNKNOWN}
            if len(found) == 1:
                self._defaults[key] = found.popitem()[1]
            else:
                self._defaults[key] = _loop_default({}, key)
        return self._defaults[key]

    def _value(self, trial: RecordedTrial, key: str) -> Any:
        value = used_value(trial, key)
        return self.default(key) if value is UNKNOWN else value


def own_configuration(trial: RecordedTrial, now: Mapping[str, Any]) -> dict[str, Any]:
    """The `params` and `loop` that the trial was sampled with. `now` is what today's sweep makes of its point.

    That gives the settings that may change on a resume, such as the horizon.
    """
    searched = {key.split(".")[1] for key in trial.point if key.startswith("loop.")}
    follows = {key.removeprefix("loop.") for key in CHANGEABLE} - searched
    loop = {key: value for key, value in trial.loop.items() if key not in follows}
    loop |= {key: value for key, value in now["loop"].items() if key in follows}
    # Record format 1 kept only the text of a mapping's keys.
    is_same = likeness(now["params"]) == likeness(trial.given_params)
    return copied({"params": now["params"] if is_same else trial.given_params, "loop": loop})


def fixed_values(configuration: Mapping[str, Any], varied: Collection[str]) -> dict[str, Any]:
    """By dotted key, all but those at or under a varied key."""
    values: dict[str, Any] = {}
    for key, value in flattened(configuration).items():
        if isinstance(value, list) and any(other.startswith(f"{key}.") for other in varied):
            values |= fixed_values({key: dict(enumerate(value))}, varied)
        elif not is_under(key, varied):
            values[key] = value
    return values
