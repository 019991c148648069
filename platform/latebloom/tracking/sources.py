"""Which folder a parent run was made from, and how far its record had come. A copy has its original's sweep id."""

import dataclasses
import json
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from latebloom.storage.events import TrialStarted
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store, is_uri
from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.location import ARTIFACTS, Tracker
from latebloom.tracking.names import SOURCE, SWEEP
from latebloom.tracking.runs import digest

_ANY_HOST = ""
_UNKNOWN_HOST = "?"


@dataclass(frozen=True)
class Source:
    sweep_id: str
    folder: str  # only its name if it lies beside the database, so that the two can move together
    host: str  # on which that path means this folder
    updated: float
    starts: int | None  # how many jobs the record held
    history: str  # a digest of their times

    @classmethod
    def of(cls, state: SweepState, tracker: Tracker) -> Self:
        times = _start_times(state)
        return cls(state.id, *_address(state.folder, tracker), state.updated, len(times), digest(times))

    @classmethod
    def read(cls, parent: Any, root: Store, tracker: Tracker) -> Self | None:
        """None for the run of a user's own Tuner, which has no record."""
        if text := parent.data.tags.get(SOURCE):
            return cls(*json.loads(text))
        if "task" not in parent.data.params:
            return None
        # A run from before this tag tells its folder by its name and by where its artifacts are.
        artifacts = local_folder(parent.info.artifact_uri)
        if artifacts and len(artifacts.parents) > 3 and artifacts.parents[2].name == ARTIFACTS:
            root = Store(artifacts.parents[3])
        folder, host = _address(root / parent.info.run_name, tracker)
        ended = (parent.info.end_time or 0) / 1000
        return cls(parent.data.tags[SWEEP], folder, _UNKNOWN_HOST if host else _ANY_HOST, ended, None, "")

    @property
    def text(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @property
    def is_on_this_host(self) -> bool:
        return self.host in (_ANY_HOST, socket.gethostname())

    def location(self, root: Store, tracker: Tracker) -> Store:
        if is_uri(self.folder) or Path(self.folder).is_absolute():
            return Store(self.folder)
        return (Store(tracker.database.parent) if tracker.database else root) / self.folder

    def is_newer_than(self, state: SweepState) -> bool:
        """The count allows for a sweep that went on under a slower clock."""
        return state.updated < self.updated and (self.starts is None or len(_start_times(state)) <= self.starts)

    def leads_to(self, state: SweepState) -> bool:
        """Whether the state's record holds all that this one did."""
        if self.is_newer_than(state):
            return False
        return self.starts is None or digest(_start_times(state)[: self.starts]) == self.history


def _start_times(state: SweepState) -> list[float]:
    trials = state.trials.values()
    return sorted(event.time for trial in trials for event in trial.log if isinstance(event, TrialStarted))


def _address(folder: Store, tracker: Tracker) -> tuple[str, str]:
    if folder.path is None:
        return str(folder), _ANY_HOST
    above = folder.path.parent.resolve()
    if tracker.database and above == tracker.database.parent.resolve():
        return folder.path.name, _ANY_HOST
    return str(above / folder.path.name), socket.gethostname()


def root_of(folder: Store) -> Store:
    return Store(folder.path.parent if folder.path else folder.location.rpartition("/")[0])


def is_same(one: Store, other: Store) -> bool:
    if one.path and other.path:
        return one.path.resolve() == other.path.resolve()
    return one.location == other.location


def present_name(state: SweepState) -> str:
    """The name that the commands take: the folder's, if that has been renamed."""
    return state.name if is_same(root_of(state.folder) / state.name, state.folder) else state.folder.name


def record_files(folder: Store) -> list[str]:
    return [f"{FOLDER}/{name}" for name in folder.names(FOLDER) if name.endswith(".jsonl")]


def holds(folder: Store, sweep_id: str, within_files: int | None = None) -> bool:
    """Whether that sweep's record is there. A folder that cannot be looked into may hold it."""
    try:
        if folder.path and folder.path.is_symlink() and not folder.path.exists():
            return True
        return any(f'"{sweep_id}"'.encode() in folder.read(name) for name in record_files(folder)[:within_files])
    except OSError:
        return True


def is_copy(folder: Store, original: Store) -> bool:
    """Whether its record has nothing that the original's lacks."""
    try:
        return all(folder.read(name) == original.read(name) for name in record_files(folder)[-1:])
    except OSError:
        return False
