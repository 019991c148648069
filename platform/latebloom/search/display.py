"""A running search on standard error: a live table in a terminal, and plain lines in a log."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from latebloom.results.leaderboard import shown, table_of, tally, terminal
from latebloom.results.ranking import ranked
from latebloom.search.failures import signature
from latebloom.storage.state import SweepState, TrialState

_LOG_SECONDS = 10.0
_ROWS = 8


class Display:
    def __init__(self, state: SweepState, quiet: bool = False) -> None:
        self._state, self._quiet, self._console = state, quiet, terminal(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._begun = time.monotonic()
        self._next = self._begun + (0 if self._console.is_terminal else _LOG_SECONDS)
        self._first_to_fail: dict[tuple[str, ...], str] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._quiet:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def note(self, text: str) -> None:
        if not self._quiet:
            self.say(text)

    def ended(self, trial: TrialState) -> None:
        if trial.reason != "error":
            best = f"best {self._state.metric} {shown(trial.best_value)}" if trial.best else "no result"
            why = "" if trial.reason == "max_epochs" else f": {trial.detail}"
            self.note(f"{trial.name} ended at epoch {trial.epochs} with {best} ({trial.reason}){why}")
        elif (first := self._first_to_fail.setdefault(signature(trial), trial.name)) != trial.name:
            self.note(f"{trial.name} failed like {first}.")
        else:
            self.say(f"{trial.name} failed after epoch {trial.epochs}:\n{(trial.traceback or trial.detail).rstrip()}")

    def refresh(self, workers: int) -> None:
        now, state = time.monotonic(), self._state
        if self._quiet or now < self._next:
            return
        running = [trial for trial in state.trials.values() if trial.state == "running" and trial.log]
        leader = next((trial for trial in ranked(state) if trial.usable), None)
        line = f"[{now - self._begun:.0f} s] {tally(state)}."
        line += f" Best {state.metric} {shown(leader.best_value)} ({leader.name})." if leader else ""
        line += "" if workers else " Waiting for a worker."
        if self._live.is_started:
            rows = [[t.name, f"{t.epochs}/{state.sweep['loop']['epochs']}", *self._latest(t)] for t in running[:_ROWS]]
            table = table_of(["training", "epoch", state.metric, "train/loss"], rows)
            self._live.update(Group(*([table] if rows else []), Text(line, style="bold")), refresh=True)
        else:
            self.say(line + "".join(f" {trial.name} at epoch {trial.epochs}." for trial in running[:3]))
        self._next = now + (0.5 if self._live.is_started else max(_LOG_SECONDS, (now - self._begun) / 50))

    def _latest(self, trial: TrialState) -> list[float | None]:
        metrics = trial.evaluations[-1]["metrics"] if trial.evaluations else {}
        return [metrics.get(self._state.metric), metrics.get("train/loss")]
