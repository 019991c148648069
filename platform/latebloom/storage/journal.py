"""The one writer of a sweep's record. Events count at once in memory, and reach storage from a thread."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from latebloom.storage.record_files import Event, Reader, is_written, write_segment
from latebloom.storage.state import fold
from latebloom.storage.store import Store

_URGENT = ("opened", "ended", "paused", "tested", "closed")
_SPACING_SECONDS = 0.1  # between segments, so that a burst of short trials shares one
_ATTEMPTS = 4


class Journal:
    """Hold the folder's lease while this lives."""

    def __init__(self, folder: Store) -> None:
        reader = Reader(folder)
        self.state = fold(reader)
        self.was_torn = reader.mend()
        self.failure: str | None = None  # once set, nothing more is stored
        self.overtaken = False
        self._folder, self._count = folder, reader.count
        self._pending: list[Event] = []
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._urgent, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_storing, daemon=True, name="record").start()

    def add(self, kind: str, **facts: Any) -> Event:
        event = {"kind": kind, "time": time.time(), **facts}
        self.state.apply(event)
        with self._lock:
            self._pending.append(event)
        if kind in _URGENT:
            self._urgent.set()
        return event

    def remove_checkpoints(self, trial: str, names: Sequence[str]) -> None:
        """The files go only after the record that no longer counts on them is stored."""
        if names:
            self.add("removed", trial=trial, names=list(names))

    def _keep_storing(self) -> None:
        begun = time.monotonic()
        while not self._closed.wait(_SPACING_SECONDS):
            # A search of days should not leave a file for every second.
            self._urgent.wait(min(max(0.9, (time.monotonic() - begun) / 200), 30))
            self._urgent.clear()
            self.flush()

    def flush(self) -> None:
        with self._storing:
            with self._lock:
                events, self._pending = self._pending, []
            if not events or self.failure:
                return
            tried = False  # A write that seemed to fail may have landed.
            for attempt in range(_ATTEMPTS):
                try:
                    if not tried and is_written(self._folder, self._count + 1):
                        return self.give_way()
                    tried = True
                    write_segment(self._folder, self._count + 1, events)
                    break
                except OSError as error:
                    problem = error.strerror or error
                    time.sleep(0.1 * 3**attempt * (attempt < _ATTEMPTS - 1))
            else:
                self.failure = f"cannot write the record in {self._folder}: {problem}"
                return
            self._count += 1
            self._delete(events)

    def give_way(self) -> None:
        """Another process has taken the lease while this one was stalled, and the record is now that one's."""
        self.overtaken, self.failure = True, f"another run has taken over {self._folder}"

    def _delete(self, events: Sequence[Event]) -> None:
        for event in events:
            trial = self.state.trials.get(event["trial"]) if event["kind"] == "removed" else None
            for name in event["names"] if trial else ():
                if trial and name not in trial.checkpoints:  # A retry may have written it again since.
                    with suppress(OSError):
                        self.state.trial_folder(trial.name).remove(name)

    def close(self) -> None:
        self._closed.set()
        self._urgent.set()
        self.flush()
