"""Tells the user of trouble with MLflow as it is noticed, once for each spell of it. Imports no MLflow."""

import time
from collections.abc import Callable

from latebloom.tracking.location import Tracker

_SILENT_SECONDS = 30.0
_UPLOAD_SECONDS = 15.0


class SyncWatch:
    def __init__(self, tracker: Tracker, warn: Callable[[str], None], note: Callable[[str], None]) -> None:
        self._tracker = tracker
        self._warn = warn
        self._note = note
        self._last_heard: float | None = None  # None between passes
        self._uploading_since: float | None = None
        self._said: set[str] = set()

    def begin(self) -> None:
        self._last_heard = time.monotonic()

    def heard(self) -> None:
        if self._last_heard is not None:
            self._last_heard = time.monotonic()

    def check(self, is_uploading: bool) -> None:
        """Call it now and then from another thread, as a call that hangs tells nobody."""
        now = time.monotonic()
        last_heard = self._last_heard
        if is_uploading:
            self.heard()
            self._uploading_since = self._uploading_since or now
            if now - self._uploading_since > _UPLOAD_SECONDS and self._is_news("uploading"):
                self._note("MLflow has the metrics, and files are being uploaded. Ctrl-C leaves the rest for later.")
        elif last_heard is not None and now - last_heard > _SILENT_SECONDS and not self._tracker.database:
            self._report(f"it has not answered for {_SILENT_SECONDS:g} s")

    def end(self, problem: str | None, upload_problem: str | None, report: bool) -> None:
        self._last_heard = None
        self._uploading_since = None
        if problem is None and "down" in self._said:
            self._said.remove("down")
            self._note(f"MLflow at {self._tracker.shown} has caught up.")
        if report and problem:
            self._report(problem)
        if report and upload_problem and self._is_news("uploads"):
            self._warn(upload_problem)

    def _report(self, problem: str) -> None:
        if self._is_news("down"):
            self._warn(f"MLflow at {self._tracker.shown} is not being updated: {problem}. Nothing is lost meanwhile.")

    def _is_news(self, topic: str) -> bool:
        is_news = topic not in self._said
        self._said.add(topic)
        return is_news
