"""From the key=value words of `latebloom add` to a whole point of a space."""

from collections.abc import Sequence
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.document import Document
from latebloom.config.overrides import as_yaml
from latebloom.config.space import Choice, Dimension, Point, Space
from latebloom.config.space_notation import full_key
from latebloom.config.values import likeness
from latebloom.errors import InputError, nearest

_WIDEN = "To try it, stop the sweep and run it again with that key widened."


def read_values(space: Space, words: Sequence[str]) -> Point:
    """The searched values among them. Raises InputError for any that the space does not hold."""
    dimensions = {dimension.key: dimension for dimension in space.dimensions}
    given: Point = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.strip()
        if not (name and equals):
            raise InputError(f'"{word:.80}" sets no value. Write key=value, such as lr=0.01.')
        key = full_key(name)
        if key in given:
            raise InputError(f"{name} is given twice. Add one trial at a time.")
        document = Document("", {name: None})
        document.override(word)
        if key in dimensions:
            given[key] = _held(dimensions[key], document.values[name], text)
        else:
            _check_fixed(space, key, document.values[name])
    return given


def completed(space: Space, given: Point, leader: Point) -> Point:
    """A key that is left out has the `leader`'s value if the space holds that, and else the middle of its range."""
    fallback = {
        dimension.key: leader[dimension.key]
        for dimension in space.dimensions
        if dimension.key in leader and dimension.distribution.holds(leader[dimension.key])
    }
    needed = set(given)
    for dimension in reversed(space.dimensions):  # A given key switches on what it depends on.
        for key, allowed in dimension.when.items() if dimension.key in needed else ():
            needed.add(key)
            if allowed and (key not in fallback or fallback[key] not in allowed):
                fallback[key] = allowed[0]
    point = space.as_listed(space.middle(fallback | given))
    for dimension in space.dimensions:
        if dimension.key in given and dimension.key not in point:
            conditions = [f"{short(key)} is one of {as_yaml(allowed)}" for key, allowed in dimension.when.items()]
            raise InputError(f"{short(dimension.key)} exists only where {' and '.join(conditions)}. Leave it out.")
    return point


def as_words(point: Point) -> list[str]:
    """What `read_values` reads as this point."""
    return [f"{key}={as_yaml(value)}" for key, value in point.items()]


def short(key: str) -> str:
    return key.removeprefix("params.")


def _held(dimension: Dimension, value: Any, text: str) -> Any:
    distribution = dimension.distribution
    name = short(dimension.key)
    if isinstance(distribution, Choice):
        for reading in (value, text):  # The shell has taken the quotes off a choice such as "1".
            if (position := distribution.position(reading)) is not None:
                return distribution.nth(position)
        raise InputError(f"{name}={text:.80} is not among {as_yaml(distribution.values):.300}. {_WIDEN}")
    if distribution.integer and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in ((int,) if distribution.integer else (int, float)):
        kind = "a whole number" if distribution.integer else "a number"
        raise InputError(f'{name} needs {kind}, got "{text:.80}".')
    if not distribution.holds(value):
        raise InputError(
            f"{name}={text:.80} is outside its range, {distribution.low:g} to {distribution.high:g}. {_WIDEN}"
        )
    return value if distribution.integer else float(value)


def _check_fixed(space: Space, key: str, value: Any) -> None:
    fixed = flattened(space.template)
    if key not in fixed or key not in space.fixed_keys:
        searched = [short(dimension.key) for dimension in space.dimensions]
        raise InputError(f"{short(key)} is not searched. {nearest(short(key), searched)}")
    if likeness(fixed[key]) != likeness(value):
        raise InputError(
            f"{short(key)} is {fixed[key]!r:.80} in every trial of this sweep. To try another value, stop the sweep "
            "and run it again with that key searched."
        )
