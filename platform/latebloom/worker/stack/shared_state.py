"""Keeps apart what open trials set on the task, on the objects that it holds, and in the user's modules.

One after another, trials can keep a value there, such as `self.alpha = hp.alpha`. Side by side, each would see the
last one's. So whatever a trial is seen to overwrite is put back as it was for each trial, whenever that one goes on.
"""

import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from latebloom.worker.recorded_code import users_modules

_DEPTH = 3
_MOST_OWNERS = 300
_MOST_KEYS = 1000  # A larger dict is data.

Slot = tuple[int, Any]  # an owner's number, and a key in it


@dataclass
class _Owner:
    name: str
    values: Any  # its `__dict__`, or the dict itself
    seen: dict[Any, Any]
    kind: type | None = None  # A class's attributes are set through the class.


@dataclass
class TrialValues:
    """One trial's values of the slots."""

    values: dict[Slot, Any] = field(default_factory=dict)


class SharedState:
    def __init__(self, task: Any) -> None:
        self._owners = [
            _Owner(name, values, dict(values), kind)
            for name, values, kind in _owners(task)
            if len(values) <= _MOST_KEYS
        ]
        self._task_values = vars(task)
        self._earlier: dict[Slot, Any] = {}  # what each slot held before a trial first overwrote it
        self._current: TrialValues | None = None

    def new_trial(self) -> TrialValues:
        """It finds everything as the last trial left it, as it would without a stack."""
        self.note_changes()
        self._current = TrialValues({slot: self._owners[slot[0]].seen.get(slot[1]) for slot in self._earlier})
        return self._current

    def switch_to(self, trial: TrialValues) -> None:
        if trial is self._current:
            return
        self.note_changes()
        self._current = trial
        for slot, earlier in self._earlier.items():
            owner = self._owners[slot[0]]
            value = owner.seen[slot[1]] = trial.values.get(slot, earlier)
            if owner.kind:
                setattr(owner.kind, slot[1], value)
            else:
                owner.values[slot[1]] = value

    def note_changes(self) -> None:
        """They are the current trial's. A key that is only added, as to a cache, stays for all."""
        for number, owner in enumerate(self._owners):
            seen = owner.seen
            if len(seen) == len(owner.values) and all(map(operator.is_, seen.values(), owner.values.values())):
                continue
            if len(owner.values) > _MOST_KEYS:
                continue
            for key, value in list(owner.values.items()):
                is_hp = key == "hp" and owner.values is self._task_values  # which a member sets for itself
                if key in seen and seen[key] is not value and not is_hp and self._current:
                    self._earlier.setdefault((number, key), seen[key])
                    self._current.values[number, key] = value
            owner.seen = dict(owner.values)

    def of_trial(self, trial: TrialValues) -> dict[str, tuple[dict[Any, Any], Any, Any]]:
        """By name: each slot's owner and key, and the trial's value."""
        if trial is self._current:
            self.note_changes()
        found = {}
        for (number, key), earlier in self._earlier.items():
            owner = self._owners[number]
            holder = {} if owner.kind else owner.values
            found[f"{owner.name}.{key}"] = holder, key, trial.values.get((number, key), earlier)
        return found


def _owners(task: Any) -> Iterator[tuple[str, Any, type | None]]:
    """The nearest to the task first."""
    users = users_modules(sys.modules).keys()
    modules = [
        sys.modules[name] for name in dict.fromkeys(base.__module__ for base in type(task).__mro__) if name in users
    ]
    level: list[tuple[str, Any]] = [("task", task), *((module.__name__, module) for module in modules)]
    visited: set[int] = set()
    for _ in range(_DEPTH):
        following = []
        for name, value in level:
            if id(value) in visited or len(visited) >= _MOST_OWNERS or not _may_hold_state(value, users):
                continue
            visited.add(id(value))
            values = value if isinstance(value, dict) else vars(value)
            yield name, values, value if isinstance(value, type) else None
            if len(values) <= _MOST_KEYS:
                following += [(f"{name}.{key}", each) for key, each in values.items() if not str(key).startswith("__")]
        level = following


def _may_hold_state(value: Any, users: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in users
    if isinstance(value, type):
        return value.__module__ in users
    if isinstance(value, Tensor | FunctionType) or type(value).__module__ in ("logging", "typing"):
        return False
    return type(value) is dict or type(getattr(value, "__dict__", None)) is dict
