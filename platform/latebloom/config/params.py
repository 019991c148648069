"""The `hp` that a task receives: typed where the task declares `Params`, and plain otherwise."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from latebloom.config.param_reads import ReadWatcher, unwatched
from latebloom.config.validation import Checked, Count, Number, check
from latebloom.config.values import copied, identity, key_text
from latebloom.errors import InputError, SettingError, nearest

_SCALARS = (str, int, float, bool, type(None))


class Params(Checked):
    """Subclass this as `Params` inside a task to give parameters types and defaults, and to refuse other names."""

    model_config = ConfigDict(protected_namespaces=())

    lr: Annotated[Number, Field(ge=0)] = 1e-3
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    batch_size: Count = 32


class MissingParameter(InputError, AttributeError):
    """Also an AttributeError, so that `getattr(hp, name, default)` works."""


class Plain(dict[Any, Any]):
    """A mapping whose keys are attributes too, even those named like a mapping's methods."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        super().__init__(
            {key: Plain(value) if isinstance(value, Mapping) else copied(value) for key, value in _items(values)}
        )
        self.__dict__ = self

    def __getattr__(self, name: str) -> Any:
        hint = nearest(name, map(str, dict.keys(self)))
        raise MissingParameter(f"the task reads hp.{name}, which params does not set. {hint}")

    def __missing__(self, key: Any) -> Any:
        """A task for the first release, in which every key was text, finds the key 0 as "0" too."""
        for known, value in dict.items(self):
            if key_text(known) == key:
                return value
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __reduce__(self) -> tuple[Any, ...]:
        return Plain, (dict(dict.items(self)),)


def _items(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    return dict.items(mapping) if isinstance(mapping, Plain) else mapping.items()


@unwatched()
def parameters(declared: type[Params] | None, values: Mapping[str, Any]) -> Any:
    """A copy, so that a task that changes a list in it changes nothing else."""
    values = dict(_items(values))
    if declared is not None:
        if not (isinstance(declared, type) and issubclass(declared, Params)):
            raise InputError("a task's Params must be a subclass of lb.Params. Write `class Params(lb.Params):`.")
        return _typed(declared, values)
    own = check(Params, {key: values[key] for key in Params.model_fields if key in values}, "params")
    return Plain({**values, **own.model_dump()})


def _typed(declared: type[Params], values: Mapping[str, Any]) -> Params:
    """A field that is declared with text keys, as `dict[str, float]` is, gets the key 0 as "0"."""
    try:
        return check(declared, copied(values), "params")
    except SettingError as error:
        name = error.key.removeprefix("params.").partition(".")[0]
        if name not in values or identity(as_text := _with_text_keys(values[name])) == identity(values[name]):
            raise
        return _typed(declared, {**values, name: as_text})


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key_text(key): _with_text_keys(inner) for key, inner in _items(value)}
    return [_with_text_keys(item) for item in value] if isinstance(value, list) else value


@unwatched()
def describe(hp: Any) -> dict[Any, Any]:
    """The values as the record holds them, with the task's defaults. `parameters` makes the same `hp` of them."""
    if isinstance(hp, dict):
        return _recordable(hp)
    values = hp.model_dump()
    # Only the others go through pydantic's JSON, which makes text of every key and null of NaN.
    if others := {name for name, value in values.items() if not _is_plain(value)}:
        values |= hp.model_dump(mode="json", include=others, fallback=str)
    return _recordable(values)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(type(key) in _SCALARS and _is_plain(inner) for key, inner in _items(value))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS


def _recordable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_scalar(key): _recordable(inner) for key, inner in _items(value)}
    if isinstance(value, list | tuple):
        return [_recordable(item) for item in value]
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, _SCALARS):  # a NumPy float, say, or an enum's member
        return json.loads(json.dumps(value))
    return str(value)


def watch_reads(declared: type[Params] | None, keys: Iterable[str]) -> ReadWatcher:
    """Which of the dotted `keys` a task with these `Params` reads from now on."""
    return ReadWatcher(declared or Plain, keys)
