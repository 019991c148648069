"""A worker's task as the search recorded it and, for trials from before an accepted edit, as it was then."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from latebloom.storage.checkpoints import DamagedCheckpoint
from latebloom.storage.events import RecordedTask
from latebloom.storage.store import Store
from latebloom.worker.code_history import CodeHistory
from latebloom.worker.sources import version_of
from latebloom.worker.task_loading import TaskRef


@dataclass(frozen=True)
class TaskVersion:
    task: Any
    name: str | None  # for checkpoints; None outside a search
    code: AbstractContextManager[Any]  # Use the task inside this, so that what it imports later is of its version.


class EarlierVersions:
    def __init__(self, reference: TaskRef) -> None:
        self._reference = reference
        self._history: CodeHistory | None = None
        self._built: TaskVersion | None = None  # only the last one, as each holds its data

    def find(self, trial: str, checkpoints: list[Store]) -> RecordedTask | None:
        """What trained the first sound one of a trial's checkpoints, if that has been edited since."""
        if self._reference.sources is None:
            return None
        for checkpoint in checkpoints:
            sweep_folder = Store(str(checkpoint).rsplit("/", 3)[0])  # SWEEP/trials/TRIAL/CHECKPOINT
            self._history = self._history or CodeHistory(sweep_folder, self._reference.sources)
            try:
                return self._history.earlier_code(trial, checkpoint)
            except DamagedCheckpoint:
                continue
        return None

    def build(self, recorded: RecordedTask) -> TaskVersion:
        name = version_of(recorded.sources)
        if self._built is None or self._built.name != name:
            self._built = None
            reference = replace(self._reference, sources=recorded.sources)
            code = reference.recorded_code()
            with code:
                self._built = TaskVersion(reference.build(), name, code)
        return self._built
