"""The `ladder:` of a sweep file: what each step and the target change of the sweep."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import field_validator

from latebloom.config.space_notation import kinds_in
from latebloom.config.validation import Checked
from latebloom.config.values import key_text
from latebloom.errors import SettingError

MAX_STEPS = 50
MAX_NAME_BYTES = 180  # Its sweeps' names are longer.
TRAINING_SECTIONS = ("params", "loop", "task_args")  # These say what is trained,
RUNNING_SECTIONS = ("search", "resources", "keep", "tracking")  # and these how.
_SHARED_KEYS = ("name", "task", "command", "flags", "metrics", "metric", "mode", "objectives", "constraints", "ladder")
_WHOLE_VALUES = ("search.average_over", "search.confirm", "loop.mup")


class Change(NamedTuple):
    key: str  # dotted, with its section: params.width
    value: Any
    written_at: str  # ladder.steps.0.width


class Entry(NamedTuple):
    """A step or the target, as it is written."""

    written_at: str
    changes: list[Change]

    @property
    def values(self) -> dict[str, Any]:
        return {change.key: change.value for change in self.changes}


class Ladder(Checked):
    steps: list[dict[Any, Any]]
    target: dict[Any, Any] | None = None

    @field_validator("steps")
    @classmethod
    def _check_count(cls, steps: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        if not steps:
            raise ValueError("is empty. List the sizes to search, as in [{width: 32}, {width: 64}, {width: 128}].")
        if len(steps) > MAX_STEPS:
            raise ValueError(f"has {len(steps):,} steps, and the limit is {MAX_STEPS}. Three to five are usual.")
        return steps

    @cached_property
    def step_entries(self) -> list[Entry]:
        return [_entry(f"ladder.steps.{index}", step) for index, step in enumerate(self.steps)]

    @cached_property
    def target_entry(self) -> Entry | None:
        return None if self.target is None else _entry("ladder.target", self.target)

    @property
    def entries(self) -> list[Entry]:
        return [*self.step_entries, self.target_entry] if self.target_entry else self.step_entries

    def set_everywhere(self) -> dict[str, Any]:
        """The first step's values of the keys that every step and the target set."""
        first, *others = (entry.values for entry in self.entries)
        return {key: value for key, value in first.items() if all(key in values for values in others)}


def section_of(key: str) -> str:
    return key.partition(".")[0]


def _entry(written_at: str, written: Mapping[Any, Any]) -> Entry:
    changes: dict[str, Change] = {}
    for name, value in written.items():
        key = key_text(name)
        where = f"{written_at}.{key}"
        if key in _SHARED_KEYS:
            raise SettingError(
                where, f"is the same for the whole ladder. For a parameter so named, write params.{key}."
            )
        if section_of(key) not in (*TRAINING_SECTIONS, *RUNNING_SECTIONS):
            key = f"params.{key}"
        for change in _leaves(Change(key, value, where)):
            if "." not in change.key:
                raise SettingError(where, f"needs keys under it. For a parameter so named, write params.{key}.")
            if change.key in changes:
                raise SettingError(change.written_at, f"sets {change.key} a second time. Keep one of the two.")
            changes[change.key] = change
    return Entry(written_at, list(changes.values()))


def _leaves(change: Change) -> Iterator[Change]:
    """A group's keys one by one, so that a step changes only those that it names."""
    key, value, written_at = change
    is_group = isinstance(value, Mapping) and value and key not in _WHOLE_VALUES
    is_distribution = is_group and section_of(key) in ("params", "loop") and "." in key and kinds_in(value)
    if not is_group or is_distribution or not all(isinstance(name, str) for name in value):
        yield change
        return
    for name, inner in value.items():
        yield from _leaves(Change(f"{key}.{name}", inner, f"{written_at}.{name}"))


def without_key(ladder: Any, key: str) -> Any:
    """`ladder` as written, with that key and those under it taken out of its steps and its target."""

    def pruned(written: Any, under: str) -> Any:
        if not isinstance(written, Mapping):
            return written
        kept = {}
        for name, value in written.items():
            path = under + key_text(name)
            if path == key or path.startswith(f"{key}."):
                continue
            if key.startswith(f"{path}."):
                value = pruned(value, f"{path}.")
                if value == {}:
                    continue
            kept[name] = value
        return kept

    if not isinstance(ladder, Mapping) or not isinstance(ladder.get("steps"), list):
        return ladder
    return {
        **ladder,
        "steps": [pruned(step, "") for step in ladder["steps"]],
        "target": pruned(ladder.get("target"), ""),
    }
