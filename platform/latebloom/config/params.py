"""The `hp` that a task receives: typed where the task declares `Params`, and plain otherwise."""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from latebloom.config.param_reads import ReadWatcher, unwatched
from latebloom.config.validation import Checked, Count, Number, check
from latebloom.errors import InputError, nearest


class Params(Checked):
    """Subclass this as `Params` inside a task to give parameters types and defaults, and to refuse other names."""

    model_config = ConfigDict(protected_namespaces=())

    lr: Annotated[Number, Field(ge=0)] = 1e-3
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    batch_size: Count = 32


class MissingParameter(InputError, AttributeError):
    """Also an AttributeError, so that `getattr(hp, name, default)` works."""


class Plain(dict[str, Any]):
    """A mapping whose keys are attributes too, even those named like a mapping's methods."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({key: Plain(value) if isinstance(value, Mapping) else value for key, value in values.items()})
        self.__dict__ = self

    def __getattr__(self, name: str) -> Any:
        raise MissingParameter(f"the task reads hp.{name}, which params does not set. {nearest(name, dict.keys(self))}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Plain, (dict(dict.items(self)),)


@unwatched()
def parameters(declared: type[Params] | None, values: Mapping[str, Any]) -> Any:
    """A copy, so that a task that changes a list in it changes nothing else."""
    values = copy.deepcopy(dict(values))
    if declared is not None:
        if not (isinstance(declared, type) and issubclass(declared, Params)):
            raise InputError("a task's Params must be a subclass of lb.Params. Write `class Params(lb.Params):`.")
        return check(declared, values, "params")
    own = check(Params, {key: values[key] for key in Params.model_fields if key in values}, "params")
    return Plain({**values, **own.model_dump()})


@unwatched()
def describe(hp: Any) -> dict[str, Any]:
    """The values as JSON holds them, with the task's defaults."""
    values = dict.copy(hp) if isinstance(hp, dict) else hp.model_dump(mode="json")
    return json.loads(json.dumps(values, default=str))


def watch_reads(declared: type[Params] | None, keys: Iterable[str]) -> ReadWatcher:
    """Which of the dotted `keys` a task with these `Params` reads from now on."""
    return ReadWatcher(declared or Plain, keys)
