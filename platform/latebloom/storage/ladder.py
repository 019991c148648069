"""What a ladder keeps beside its sweeps' records: which sweeps are its own, and what it predicted for each."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from latebloom.errors import InputError
from latebloom.storage.store import Store

FILE = "ladder.json"
FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A searched key's value for a larger model, from the smaller steps."""

    value: Any
    low: float | None = None  # of its 95% interval
    high: float | None = None
    reused: str | None = None  # why it is the nearest step's best, if it is no prediction


@dataclass(frozen=True, kw_only=True)
class MetricForecast:
    value: float
    low: float
    high: float


@dataclass(kw_only=True)
class Stage:
    """A step or the target. Each is an ordinary sweep in the same results folder."""

    sweep: str  # its name
    values: dict[str, Any]  # what it changes, by dotted key: `{"params.width": 32, "loop.steps_per_epoch": 100}`
    size: float | None = None
    data: float | None = None
    settings: dict[str, Setting] = field(default_factory=dict)  # by dotted key; none before it is its turn
    forecast: MetricForecast | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class LadderRecord:
    name: str
    size_unit: str  # "parameters" or, where those cannot be counted, the keys whose product stands in
    data_unit: str  # likewise "samples"
    steps: list[Stage]  # from the smallest up
    target: Stage | None
    warnings: list[str] = field(default_factory=list)  # those about the whole ladder
    former: list[Stage] = field(default_factory=list)  # those that the sweep file no longer lists

    @property
    def stages(self) -> list[Stage]:
        return [*self.steps, self.target] if self.target else list(self.steps)


def is_ladder(folder: Store) -> bool:
    return FILE in folder.names()


def ladder_names(root: Store) -> list[str]:
    names = []
    for name in root.names():
        with suppress(OSError):  # such as lost+found
            if is_ladder(root / name):
                names.append(name)
    return names


def refuse_ladder(folder: Store) -> None:
    """For what needs one sweep."""
    if record := read_ladder(folder):
        sweeps = ", ".join(stage.sweep for stage in record.stages)
        raise InputError(f"{record.name} is a ladder. Name one of its sweeps: {sweeps}.")


def read_ladder(folder: Store) -> LadderRecord | None:
    if not is_ladder(folder):
        return None
    try:
        stored = json.loads(folder.read(FILE))
        if stored["format"] <= FORMAT:
            return TypeAdapter(LadderRecord).validate_python(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder}/{FILE} is damaged: {error!r:.200}. Remove that file and run the ladder again; "
            "its steps keep their results."
        ) from None
    raise InputError(f"{folder}/{FILE} is from a later version of latebloom. Upgrade to open it.")


def write_ladder(folder: Store, record: LadderRecord) -> None:
    folder.write(FILE, json.dumps({"format": FORMAT, **asdict(record)}, indent=1).encode(), durable=True)
