"""Brings events that no record holds into MLflow, from a thread of the process that makes them."""

import logging
import threading
import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from latebloom.storage.events import Event
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker
from latebloom.tracking.sync_watch import SyncWatch

if TYPE_CHECKING:
    from latebloom.tracking.mlflow_sync import MlflowSync

logger = logging.getLogger(__name__)

_PACE_SECONDS = 2.0
_SILENT_SECONDS = 120.0


class SyncThread:
    def __init__(self, tracker: Tracker, folder: Store) -> None:
        self._tracker = tracker
        self._state = SweepState(folder)
        self._events: deque[Event] = deque()
        self._finishing = threading.Event()
        self._sync: MlflowSync | None = None
        self._watch = SyncWatch(tracker, warn=logger.warning, note=logger.info)
        self._last_heard = 0.0
        self._thread = threading.Thread(target=self._keep_syncing, daemon=True, name="mlflow")
        self._thread.start()

    def add(self, event: Event) -> None:
        self._events.append(replace(event, time=time.time()))
        self._watch.check(self._is_uploading)

    def finish(self) -> None:
        """Waits for as long as the last pass makes progress."""
        self._finishing.set()
        self._progress()
        while self._thread.is_alive():
            if self._is_uploading:
                self._progress()
            if time.monotonic() - self._last_heard > _SILENT_SECONDS:
                logger.warning("MLflow at %s is not up to date: it did not answer.", self._tracker.shown)
                return
            self._thread.join(1)

    @property
    def _is_uploading(self) -> bool:
        return self._sync is not None and self._sync.is_uploading

    def _progress(self) -> None:
        self._last_heard = time.monotonic()
        self._watch.heard()

    def _keep_syncing(self) -> None:
        from latebloom.tracking.mlflow_sync import MlflowSync  # Loading MLflow takes seconds.

        sync = self._sync = MlflowSync(self._tracker, complete=False, progress=self._progress)
        is_last = False
        while not is_last:
            is_last = self._finishing.wait(_PACE_SECONDS)
            while self._events:
                self._state.apply(self._events.popleft())
            problem = None
            self._watch.begin()
            try:
                sync.update(self._state, live=not is_last)
            except Exception as error:
                problem = self._tracker.explain(error)
            self._watch.end(problem, sync.uploads.problem, report=not is_last)
        if problem:
            logger.warning("MLflow at %s is not up to date: %s.", self._tracker.shown, problem)
        for warning in sync.warnings:
            logger.warning(warning)
