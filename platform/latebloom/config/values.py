"""Comparing and copying the values of a sweep. Python takes 1, 1.0 and True for one value, and NaN for none."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any


def key_text(key: Any) -> str:
    """A mapping's key as a part of a dotted key."""
    return json.dumps(key) if key is None or isinstance(key, bool) else str(key)


def identity(value: Any) -> str:
    """Equal for values that are the same in type too, in whatever order their keys stand."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{key!r}:{identity(value[key])}" for key in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(identity, value)) + "]"
    return repr(value)


def likeness(value: Any) -> str:
    """As `identity`, but 1 is like 1.0, and a key is like its text, which is all that record format 1 kept of it."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{key_text(key)!r}:{likeness(value[key])}" for key in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(likeness, value)) + "]"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return repr(value)


def copied(value: Any) -> Any:
    """With lists and dicts of its own. Any other object, such as a data set given to `fit`, is shared."""
    if type(value) is dict:
        return {key: copied(inner) for key, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value


class Values(tuple[Any, ...]):
    """Values that differ if their types do. `index` makes do with an equal one where none is the same."""

    @cached_property
    def _by_identity(self) -> dict[str, int]:
        return {identity(self[place]): place for place in reversed(range(len(self)))}

    @cached_property
    def _by_likeness(self) -> dict[str, int]:
        return {likeness(self[place]): place for place in reversed(range(len(self)))}

    def __contains__(self, value: object) -> bool:
        return identity(value) in self._by_identity

    def index(self, value: Any, *bounds: Any) -> int:
        place = self._by_identity.get(identity(value))
        if place is None:
            place = self._by_likeness.get(likeness(value))
        return super().index(value, *bounds) if place is None else place
