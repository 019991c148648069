"""The one writer of a sweep's record. Events count at once in memory, and reach storage from a thread."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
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
    encode_event,
)
from latebloom.storage.record_files import RecordReader, is_written, write_record_file
from latebloom.storage.state import fold
from latebloom.storage.status import check_change, status_after
from latebloom.storage.store import Store

logger = logging.getLogger(__name__)

AnyEvent = TypeVar("AnyEvent", bound=Event)

_URGENT = (SweepOpened, TrialEnded, TrialPaused, WinnerTested, SweepClosed)
_SPACING_SECONDS = 0.1  # between files, so that a burst of short trials shares one
_WAITS_BEFORE_ATTEMPTS = (0, 0.1, 0.3, 0.9)  # seconds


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
        self._pending: list[tuple[Event, str]] = []  # each event with its JSON
        self._pending_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._urgent = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._flush_periodically, daemon=True, name="record").start()

    def append(self, event: AnyEvent) -> AnyEvent:
        """Returns the event with its time. One that cannot be stored raises here, and changes nothing."""
        event = replace(event, time=time.time())
        encoded = encode_event(event)
        if isinstance(event, TrialEvent) and (status := status_after(event)):
            check_change(event.trial, self.state.trials[event.trial].status, status)
        self.state.apply(event)
        with self._pending_lock:
            self._pending.append((event, encoded))
        if isinstance(event, _URGENT):
            self._urgent.set()
        return event

    def remove_checkpoints(self, trial: str, names: Sequence[str]) -> None:
        """The files go only after the record that no longer counts on them is stored."""
        if names:
            self.append(CheckpointsRemoved(trial=trial, names=list(names)))

    def flush(self) -> None:
        with self._flush_lock:
            with self._pending_lock:
                pending, self._pending = self._pending, []
            if not pending or self.failure:
                return
            if not self._write_next_file([encoded for _, encoded in pending]):
                return
            for event, _ in pending:
                if isinstance(event, CheckpointsRemoved):
                    self._delete_checkpoints(event)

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

    def _write_next_file(self, encoded_events: list[str]) -> bool:
        """Returns whether it is stored. If not, `failure` says why."""
        number = self._files_written + 1
        attempted = False  # A write that seemed to fail may have landed, and is then no other run's.
        for seconds in _WAITS_BEFORE_ATTEMPTS:
            time.sleep(seconds)
            try:
                if not attempted and is_written(self._folder, number):
                    self.give_way()
                    return False
                attempted = True
                write_record_file(self._folder, number, encoded_events)
            except OSError as error:
                problem = error.strerror or error
                logger.info("Writing record file %d in %s failed: %s", number, self._folder, problem)
            else:
                self._files_written = number
                return True
        self.failure = f"cannot write the record in {self._folder}: {problem}"
        return False

    def _delete_checkpoints(self, removed: CheckpointsRemoved) -> None:
        trial = self.state.trials.get(removed.trial)
        if trial is None:
            return
        for name in removed.names:
            if name not in trial.checkpoints:  # A retry may have written it again since.
                with suppress(OSError):
                    self.state.trial_folder(trial.name).remove(name)
