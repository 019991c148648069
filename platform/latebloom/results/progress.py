"""How far a search has come, in words: what it has spent of its limits, and the time left."""

import time
from dataclasses import dataclass

from latebloom.results.formatting import format_duration
from latebloom.storage.progress import Progress
from latebloom.storage.state import SweepState


@dataclass(frozen=True)
class Spending:
    what: str
    text: str  # such as "12 of 24"
    fraction: float | None  # None without a limit


def time_left(progress: Progress | None) -> str | None:
    """A sentence, or None where there is nothing to go by yet."""
    if progress is None or progress.seconds_left is None:
        return None
    seconds = progress.seconds_left - max(time.time() - progress.time, 0)
    return "A few seconds left." if seconds < 5 else f"About {format_duration(seconds)} left."


def spending(state: SweepState, progress: Progress | None) -> list[Spending]:
    """The budget covers the search, and not the finalists' reruns."""
    budget = state.sweep["search"].get("budget") or {}
    started = sum(not trial.is_skipped for trial in state.searched_trials)
    is_searching = progress is not None and progress.is_searching
    seconds = state.seconds_searched(time.time()) if is_searching else state.search_seconds
    rows = [Spending("Trials started", f"{started:,}", None)]
    if progress and progress.trials:
        rows = [Spending("Trials started", f"{started:,} of {progress.trials:,}", started / progress.trials)]
    rows.append(_time("Time searched", seconds, budget.get("time")))
    rows.append(_time("Training time, all workers", state.worker_seconds, 3600 * (budget.get("worker_hours") or 0)))
    if progress and not progress.is_searching and (reruns := state.reruns):
        ended = sum(rerun.status.is_finished for rerun in reruns)
        rows.append(Spending("Finalists' reruns done", f"{ended:,} of {len(reruns):,}", ended / len(reruns)))
    return rows


def _time(what: str, seconds: float, limit: float | None) -> Spending:
    if not limit:
        return Spending(what, format_duration(seconds), None)
    return Spending(what, f"{format_duration(seconds)} of a budget of {format_duration(limit)}", seconds / limit)
