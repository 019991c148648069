"""The one writer of a sweep's record. Events count at once in memory, and reach storage from a thread."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from latebloom.storage.events import (
    CheckpointsRemoved,
    Event,
    SweepClosed,
    SweepOpened,
    TrialEnded,
    TrialEvent,
    TrialPaused,
    WinnerTested,
)
from latebloom.storage.outages import patiently
from latebloom.storage.record_files import RecordReader, record_file_content, stored_record_file, write_record_file
from latebloom.storage.state import fold
from latebloom.storage.status import check_change, status_after
from latebloom.storage.store import Store
from latebloom.storage.weight_norms import NormPacking

logger = logging.getLogger(__name__)

AnyEvent = TypeVar("AnyEvent", bound=Event)

_URGENT = (SweepOpened, TrialEnded, TrialPaused, WinnerTested, SweepClosed)
_SPACING_SECONDS = 0.1  # between files, so that a burst of short trials shares one


@dataclass
class _Batch:
    """What goes into one record file."""

    lines: list[str] = field(default_factory=list)
    removals: list[CheckpointsRemoved] = field(default_factory=list)
    relied_on: dict[str, set[str]] = field(default_factory=dict)  # by trial: the checkpoints that replace the removed


class Journal:
    """Hold the folder's lease while this lives."""

    def __init__(self, folder: Store) -> None:
        reader = RecordReader(folder)
        self.state = fold(reader)
        self.was_torn = reader.repair()
        self.failure: str | None = None  # once set, nothing more is stored
        self.overtaken = False
        self._folder = folder
        self._files_written = reader.files_read
        self._packing = NormPacking()
        self._pending = _Batch()
        self._pending_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._urgent = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._flush_periodically, daemon=True, name="record").start()

    def append(self, event: AnyEvent) -> AnyEvent:
        """Returns the event with its time. One that cannot be stored raises here, and changes nothing."""
        event = replace(event, time=time.time())
        encoded = self._packing.encode(event)
        if isinstance(event, TrialEvent) and (status := status_after(event)):
            check_change(event.trial, self.state.trials[event.trial].status, status)
        self.state.apply(event)
        with self._pending_lock:
            self._pending.lines.append(encoded)
            if isinstance(event, CheckpointsRemoved):
                self._pending.removals.append(event)
                self._pending.relied_on[event.trial] = self._needed_checkpoints(event.trial)
        if isinstance(event, _URGENT):
            self._urgent.set()
        return event

    def remove_checkpoints(self, trial: str, names: Sequence[str]) -> None:
        """The files go only after their successors, and then the record that no longer counts on them, are on disk."""
        if names:
            self.append(CheckpointsRemoved(trial=trial, names=list(names)))

    def flush(self) -> None:
        """Waits out an outage. If the events cannot be stored, `failure` says why."""
        with self._flush_lock:
            with self._pending_lock:
                batch, self._pending = self._pending, _Batch()
            if not batch.lines or self.failure:
                return
            try:
                patiently(partial(self._store, batch), self._folder.location)
            except (OSError, ValueError) as error:
                logger.info("Writing the record in %s failed.", self._folder, exc_info=True)
                problem = getattr(error, "strerror", None) or error
                self.failure = f"cannot write the record in {self._folder}: {problem}"
            if not self.failure:
                with suppress(OSError):  # The next run removes what is left.
                    patiently(partial(self._delete_checkpoints, batch.removals), self._folder.location)

    def give_way(self) -> None:
        """Another process has taken the lease while this one was stalled, and the record is now that one's."""
        self.overtaken = True
        self.failure = f"another run has taken over {self._folder}"

    def close(self) -> None:
        self._closed.set()
        self._urgent.set()
        self.flush()

    def _flush_periodically(self) -> None:
        begun = time.monotonic()
        while not self._closed.wait(_SPACING_SECONDS):
            # A search of days should not leave a file for every second.
            interval = (time.monotonic() - begun) / 200
            self._urgent.wait(min(max(0.9, interval), 30))
            self._urgent.clear()
            self.flush()

    def _needed_checkpoints(self, name: str) -> set[str]:
        trial = self.state.trials[name]
        needed = {*trial.resumable_from()[:1], trial.last_checkpoint, trial.best_checkpoint}
        return {checkpoint for checkpoint in needed if checkpoint}

    def _store(self, batch: _Batch) -> None:
        """Each attempt looks first, as another run may have taken over during an outage."""
        if self.failure:
            return
        for trial, names in batch.relied_on.items():
            for name in names:
                (self.state.trial_folder(trial) / name).make_durable()
        number = self._files_written + 1
        stored = stored_record_file(self._folder, number)
        if stored is None:
            write_record_file(self._folder, number, batch.lines)
        elif stored != record_file_content(batch.lines):  # A write that seemed to fail may have landed.
            self.give_way()
            return
        self._files_written = number

    def _delete_checkpoints(self, removals: list[CheckpointsRemoved]) -> None:
        for removed in removals:
            trial = self.state.trials.get(removed.trial)
            for name in removed.names:
                if trial and name not in trial.checkpoints:  # A retry may have written it again since.
                    self.state.trial_folder(trial.name).remove(name)
