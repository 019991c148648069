"""What a running search does from time to time: retention, findings, warnings, the time left and the tables."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from latebloom.config.sweep import Keep
from latebloom.results.warnings import standing_warnings
from latebloom.search.display import Display
from latebloom.search.planner import Planner
from latebloom.search.retention import surplus
from latebloom.storage.events import FindingsUpdated
from latebloom.storage.journal import Journal
from latebloom.storage.outages import without_waiting
from latebloom.storage.progress import Progress, write_progress
from latebloom.storage.tables import write_tables

RETENTION_SECONDS = 1.0
_PROGRESS_SECONDS = 1.0
_FINDINGS_SECONDS = 5.0
_TABLE_SECONDS = 60.0


@dataclass
class _Periodic:
    """Runs every `seconds`, or less often if it would take over `most_load` of the driver's time."""

    action: Callable[[], None]
    seconds: float
    most_load: float
    due: float = 0.0

    def run_if_due(self) -> None:
        now = time.monotonic()
        if now >= self.due:
            self.action()
            self.due = now + max(self.seconds, (time.monotonic() - now) / self.most_load)


class Maintenance:
    def __init__(
        self, journal: Journal, planner: Planner, keep: Keep, display: Display, progress: Callable[[], Progress]
    ) -> None:
        self._journal = journal
        self._planner = planner
        self._keep = keep
        self._display = display
        self._progress = progress
        self._periodic = [
            _Periodic(self.apply_retention, RETENTION_SECONDS, most_load=0.01),
            _Periodic(self._record_findings, _FINDINGS_SECONDS, most_load=0.005),
            _Periodic(self._show_warnings, _FINDINGS_SECONDS, most_load=0.005),
            _Periodic(self._tell_progress, _PROGRESS_SECONDS, most_load=0.005),
            _Periodic(self._write_tables, _TABLE_SECONDS, most_load=0.005, due=time.monotonic() + _TABLE_SECONDS),
        ]

    def run_what_is_due(self) -> None:
        for periodic in self._periodic:
            periodic.run_if_due()

    def apply_retention(self) -> None:
        for trial, names in surplus(self._journal.state, self._keep).items():
            if not self._planner.is_assigned(trial):
                self._journal.remove_checkpoints(trial, names)

    def _record_findings(self) -> None:
        findings = self._planner.findings()
        if findings != self._journal.state.findings:
            self._journal.append(FindingsUpdated(findings=findings))

    def _show_warnings(self) -> None:
        for topic, text in standing_warnings(self._journal.state).items():
            self._display.warn(topic, text)

    def _tell_progress(self) -> None:
        self._display.progress = self._progress()
        if not self._journal.failure:
            write_progress(self._journal.state, self._display.progress)

    def _write_tables(self) -> None:
        with suppress(OSError), without_waiting():  # If storage is failing, the journal says so.
            write_tables(self._journal.state)
