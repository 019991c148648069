"""Which version of a task's code trained a checkpoint, in a sweep that was edited on the way. Imports no torch."""

from collections.abc import Mapping

from latebloom.storage.checkpoints import read_manifest
from latebloom.storage.events import CheckpointSaved, RecordedTask, SourcesFound, SweepOpened
from latebloom.storage.record_files import RecordReader
from latebloom.storage.store import Store
from latebloom.worker.sources import edited, is_file_name, version_of

VERSION = "code"  # the key in a checkpoint's manifest


class CodeHistory:
    """Reads the record only for a checkpoint that does not name the `present` sources, and then once."""

    def __init__(self, sweep_folder: Store, present: Mapping[str, str]) -> None:
        self._folder = sweep_folder
        self._present = present
        self._present_version = version_of(present)
        self._by_version: dict[str, RecordedTask] = {}
        self._by_checkpoint: dict[tuple[str, str], RecordedTask] = {}  # for manifests from before they named a version

    def earlier_code(self, trial: str, checkpoint: Store) -> RecordedTask | None:
        """The task that trained the checkpoint, or None if that is as good as the present one."""
        version = read_manifest(checkpoint).get(VERSION)
        if version == self._present_version:
            return None
        if not self._by_version:
            self._read_record()
        if version is None:
            task = self._by_checkpoint.get((trial, str(checkpoint).rpartition("/")[2]))
        else:
            task = self._by_version.get(version)
        return task if task and edited(task.sources, self._present) else None

    def _read_record(self) -> None:
        task = RecordedTask()
        for event in RecordReader(self._folder).read():
            if isinstance(event, SweepOpened):
                task = event.task
                self._by_version[version_of(task.sources)] = task
            elif isinstance(event, CheckpointSaved):
                self._by_checkpoint[event.trial, event.name] = task


def found_sources_of(sweep_folder: Store, trial: str, checkpoint: str) -> dict[str, str]:
    """The modules that were imported by a computed name, as they were when that checkpoint was saved."""
    latest: dict[str, str] = {}
    when_saved: dict[str, str] = {}
    for event in RecordReader(sweep_folder).read():
        if isinstance(event, SourcesFound):
            latest = latest | event.sources
            when_saved = event.sources | when_saved
        elif isinstance(event, CheckpointSaved) and (event.trial, event.name) == (trial, checkpoint):
            when_saved = latest
    return when_saved


def has_no_file(task: RecordedTask) -> bool:
    """Whether its class was defined in a script, a notebook or a function, so that the record cannot rebuild it."""
    return task.module == "__main__" or not all(map(is_file_name, task.sources))
