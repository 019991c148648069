"""Brings events that no record holds into MLflow, from a thread of the process that makes them."""

import logging
import threading
import time
from collections import deque
from dataclasses import replace

from latebloom.storage.events import Event
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker

logger = logging.getLogger(__name__)

_PACE_SECONDS = 2.0
_FINISH_SECONDS = 120.0


class SyncThread:
    def __init__(self, tracker: Tracker, folder: Store) -> None:
        self._tracker = tracker
        self._state = SweepState(folder)
        self._events: deque[Event] = deque()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._keep_syncing, daemon=True, name="mlflow")
        self._thread.start()

    def add(self, event: Event) -> None:
        self._events.append(replace(event, time=time.time()))

    def finish(self) -> None:
        self._finishing.set()
        self._thread.join(_FINISH_SECONDS)
        if self._thread.is_alive():
            logger.warning("MLflow at %s did not catch up within %g s.", self._tracker.shown, _FINISH_SECONDS)

    def _keep_syncing(self) -> None:
        from latebloom.tracking.mlflow_sync import MlflowSync  # Loading MLflow takes seconds.

        sync = MlflowSync(self._tracker, complete=False)
        is_last = False
        while not is_last:
            is_last = self._finishing.wait(_PACE_SECONDS)
            while self._events:
                self._state.apply(self._events.popleft())
            try:
                sync.update(self._state, live=not is_last)
            except Exception as error:
                level = logging.WARNING if is_last else logging.INFO
                logger.log(level, "MLflow at %s is not up to date: %s", self._tracker.shown, error)
