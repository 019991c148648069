"""A running search on standard error: a live table in a terminal, and plain lines in a log."""

import time
from typing import Any, Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from latebloom.logs import is_verbose
from latebloom.results.commands import repeat_command
from latebloom.results.failures import signature
from latebloom.results.formatting import count_trials, format_duration, format_value, make_console, make_table
from latebloom.results.progress import time_left
from latebloom.results.ranking import ranked
from latebloom.storage.progress import Progress
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

_LIVE_SECONDS = 0.5
_LOG_SECONDS = 10.0
_ROWS = 8


def _introduced(trial: TrialState) -> str:
    return f"{trial.name}, a rerun of {trial.rerun_of} on a fresh seed," if trial.rerun_of else trial.name


class Display:
    def __init__(self, state: SweepState, quiet: bool = False, ladder_notes: set[str] | None = None) -> None:
        self.progress: Progress | None = None
        self._state = state
        self._quiet = quiet
        self._in_ladder = ladder_notes is not None
        self._noted = set() if ladder_notes is None else ladder_notes
        self._console = make_console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._use_live = self._console.is_terminal and not quiet and not is_verbose()  # It would erase log lines.
        self._begun = time.monotonic()
        self._next_refresh = self._begun if self._use_live else self._begun + _LOG_SECONDS
        self._first_to_fail: dict[tuple[str, ...], str] = {}
        self._warned_of: set[str] = set()

    def __enter__(self) -> Self:
        if self._use_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def say(self, text: str) -> None:
        """Shown even when quiet."""
        self._console.print(text)

    def note(self, text: str) -> None:
        if not self._quiet:
            self.say(text)

    def note_once(self, text: str) -> None:
        """In a run, or in all the steps of a ladder."""
        if text not in self._noted:
            self._noted.add(text)
            self.note(text)

    def warn(self, topic: str, text: str) -> None:
        """Once a topic in each run."""
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self.say(f"Warning: {text}")

    def trial_ended(self, trial: TrialState) -> None:
        if trial.status is TrialStatus.ERROR:
            self._trial_failed(trial)
            return
        if trial.status is TrialStatus.RULED_OUT:
            self.note(f"{trial.name} is {trial.reason}: {trial.detail}")
            return
        best = f"best {self._state.metric} {format_value(trial.best_value)}" if trial.best else "no result"
        why = "." if trial.status is TrialStatus.COMPLETED else f" ({trial.reason}): {trial.detail}"
        self.note(f"{_introduced(trial)} ended at epoch {trial.epochs} with {best}{why}")

    def _trial_failed(self, trial: TrialState) -> None:
        first = self._first_to_fail.setdefault(signature(trial.detail, trial.traceback), trial.name)
        if first == trial.name:
            when = f"after epoch {trial.epochs}" if trial.epochs else "before its first result"
            self.say(f"{trial.name} failed {when}:\n{(trial.traceback or trial.detail).rstrip()}")
            if command := repeat_command(self._state, trial.name):
                self.say(f"To train it alone: {command}")
        else:
            self.note(f"{trial.name} failed like {first}.")

    def refresh(self, ready_workers: int) -> None:
        now = time.monotonic()
        if self._quiet or now < self._next_refresh:
            return
        elapsed = now - self._begun
        running = self._state.training
        summary = self._summary(elapsed, ready_workers)
        if self._live.is_started:
            self._live.update(self._live_view(running, summary), refresh=True)
            self._next_refresh = now + _LIVE_SECONDS
        else:
            epochs = [f"{trial.name} has done {self._epochs_done(trial)} epochs." for trial in running[:3]]
            self.say(" ".join(filter(None, [*summary, *epochs])))
            self._next_refresh = now + max(_LOG_SECONDS, elapsed / 50)

    def _summary(self, elapsed: float, ready_workers: int) -> list[str]:
        """Two lines, as a terminal cuts off a long one."""
        facts = []
        if left := time_left(self.progress):
            facts.append(f"{left[:-1]} in this step of the ladder." if self._in_ladder else left)
        if leader := next((trial for trial in ranked(self._state) if trial.usable), None):
            facts.append(f"Best {self._state.metric} {format_value(leader.best_value)} ({leader.name}).")
        if not ready_workers:
            facts.append("Waiting for a worker.")
        return [f"[{format_duration(elapsed)}] {count_trials(self._state)}.", " ".join(facts)]

    def _live_view(self, running: list[TrialState], summary: list[str]) -> RenderableType:
        lines = [Text(line, style="bold") for line in summary if line]
        if not running:
            return Group(*lines)
        headings = ["training", "epochs", self._state.metric, "train/loss"]
        return Group(make_table(headings, [self._row(trial) for trial in running[:_ROWS]]), *lines)

    def _row(self, trial: TrialState) -> list[Any]:
        latest = trial.evaluations[-1].metrics if trial.evaluations else {}
        return [trial.name, self._epochs_done(trial), latest.get(self._state.metric), latest.get("train/loss")]

    def _epochs_done(self, trial: TrialState) -> str:
        return f"{trial.epochs} of {self._state.sweep['loop']['epochs']}"
