"""Lets the one member whose code a stack runs see every member's values of `hp`, and of its dropout rates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from latebloom.training.stack.member import Member

Path = tuple[Any, ...]
"""The way to a value from `hp`: names of attributes, and `Item`s."""

DROPOUT_RATES: Path = ()


class Item(tuple[Any, ...]):
    """A key and, for `get`, its default."""


class Differs(BaseException):
    """The code has read a value in which the members differ, and which no tensor can stand for."""

    def __init__(self, path: Path) -> None:
        self.path = path


def value_at(member: Member, path: Path) -> Any:
    if path == DROPOUT_RATES:
        return member.fingerprint.dropouts if member.fingerprint else None
    value = member.learner.hp
    for step in path:
        value = _one_step(value, step)
    return value


def describe_path(path: Path) -> str:
    steps = (str(step[0] if isinstance(step, Item) else step) for step in path)
    return f"hp.{'.'.join(steps)}" if path else "a dropout rate"


def _one_step(value: Any, step: Any) -> Any:
    if not isinstance(step, Item):
        return getattr(value, step)
    return value[step[0]] if len(step) == 1 else value.get(*step)


class Varying:
    """A number that differs between the members becomes a tensor, from which `vmap` gives each its own."""

    def __init__(self, template: Member, members: Sequence[Member]) -> None:
        assert template.fingerprint is not None
        self.used: set[Path] = set()  # what a tensor has stood for
        self.index: Tensor | None = None  # inside `vmap`, each member's place
        self._template = template
        self._members = members
        self._holders = template.fingerprint.holders
        self._dtype = template.trained[0][0].dtype
        self._found: dict[Path, tuple[Any, Tensor | None]] = {}
        self._dropouts = []
        for name, rate in template.fingerprint.dropouts.items():
            rates = [value_at(member, DROPOUT_RATES)[name] for member in members]
            if set(rates) != {rate}:
                self._dropouts.append((template.model.get_submodule(name), rate, self._table(rates)))

    def _table(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=self._dtype, device=self._template.learner.context.device)

    def read(self, path: Path) -> Any:
        if path not in self._found:
            self._found[path] = self._look_up(path)
        value, table = self._found[path]
        if table is None:
            return value
        if self.index is None:
            raise Differs(path)
        self.used.add(path)
        return _own(table, self.index)

    def _look_up(self, path: Path) -> tuple[Any, Tensor | None]:
        first, *others = values = [value_at(member, path) for member in [self._template, *self._members]]
        if all(type(value) is type(first) and (value is first or value == first) for value in others):
            return first, None
        if all(isinstance(value, Mapping | BaseModel) for value in values):
            return _Params(self.read, path), None
        if all(type(value) is float for value in values):
            return None, self._table(others)
        raise Differs(path)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the template's task and model hold a stand-in for `hp`."""
        self._template.enter()
        self._hold(_Params(self.read, ()))
        try:
            yield
        finally:
            self._hold(self._template.learner.hp)

    def _hold(self, hp: Any) -> None:
        self._template.learner.task.hp = hp
        for holder in self._holders:
            if isinstance(holder, CellType):
                holder.cell_contents = hp
            else:
                holder[0][holder[1]] = hp

    @contextmanager
    def of_member(self, index: Tensor) -> Iterator[None]:
        """Inside `vmap`."""
        self.index = index
        for module, _, rates in self._dropouts:
            self.used.add(DROPOUT_RATES)
            vars(module).update(p=_own(rates, index), forward=partial(_dropout, module))
        try:
            yield
        finally:
            self.index = None
            for module, rate, _ in self._dropouts:
                vars(module)["p"] = rate
                del vars(module)["forward"]


def _own(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(0, index[None])[0]


def _dropout(module: nn.Module, values: Tensor) -> Tensor:
    """torch's own takes no tensor for its rate."""
    if not module.training:
        return values
    keep: Any = 1 - module.p  # type: ignore[operator]
    is_kept = torch.rand(values.shape, device=values.device) < keep
    return values * (is_kept / keep.clamp(min=1e-12)).to(values.dtype)


class _Params:
    """Stands in for `hp`, or for a group of values inside it."""

    def __init__(self, read: Callable[[Path], Any], path: Path) -> None:
        object.__setattr__(self, "_place", (read, path))

    def __getattribute__(self, name: str) -> Any:
        read, path = object.__getattribute__(self, "_place")
        if name == "get":
            return lambda key, default=None: read((*path, Item((key, default))))
        return read((*path, name))

    def __getitem__(self, key: Any) -> Any:
        read, path = object.__getattribute__(self, "_place")
        return read((*path, Item((key,))))

    def __setattr__(self, name: str, value: Any) -> None:
        raise TypeError(f"it sets hp.{name} while it trains")

    def __iter__(self) -> Any:
        raise TypeError("it reads all of hp at once")
