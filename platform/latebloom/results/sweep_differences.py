"""What differs between two sweeps: their code, spaces, settings and libraries."""

from dataclasses import dataclass
from typing import Any, Literal

from latebloom.config.differences import flattened
from latebloom.config.overrides import as_notation
from latebloom.config.space_changes import is_under, space_of, value_at
from latebloom.config.sweep import Resources, Search
from latebloom.config.values import likeness
from latebloom.storage.state import SweepState
from latebloom.worker.sources import fingerprint

_WITHOUT_EFFECT = ("name", "keep", "tracking")


@dataclass(frozen=True)
class Difference:
    kind: Literal["code", "space", "setting", "version"]
    key: str
    a: Any  # None where it is not set; for a file, a short hash
    b: Any


def sweep_differences(a: SweepState, b: SweepState) -> list[Difference]:
    found = [Difference("code", name or "the task's class", *pair) for name, pair in _unlike(_code(a), _code(b))]
    for key, pair in _unlike(_settings(a), _settings(b)):
        found.append(Difference("space" if key.startswith("params.") else "setting", key, *pair))
    versions = _unlike(a.environment.versions, b.environment.versions)
    return found + [Difference("version", name, *pair) for name, pair in versions]


def _unlike(a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, tuple[Any, Any]]]:
    return [(key, (a.get(key), b.get(key))) for key in a | b if likeness(a.get(key)) != likeness(b.get(key))]


def _code(state: SweepState) -> dict[str, str]:
    return {name: fingerprint(text)[:8] for name, text in (state.found_sources | state.task.sources).items()}


def _settings(state: SweepState) -> dict[str, Any]:
    keys = {key: value for key, value in state.sweep.items() if key not in _WITHOUT_EFFECT}
    # An older record lacks the keys that came later.
    keys["search"] = Search().model_dump() | keys["search"]
    keys["resources"] = Resources().model_dump() | keys["resources"]
    if keys.pop("command", None) is None:  # `task` has it as text.
        keys["task"] = keys["task"].rpartition("/")[2]  # The same file may be named from another folder.
    searched = {dimension.key: value_at(keys, dimension.key) for dimension in space_of(keys).dimensions}
    fixed = {key: value for key, value in flattened(keys).items() if not is_under(key, searched)}
    return {key: value for key, value in fixed.items() if value not in ({}, [])} | {
        key: as_notation(notation) for key, notation in searched.items()
    }
