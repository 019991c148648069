"""How long a running search still takes: the epochs that remain, at the pace of the later half of its run."""

import statistics
import time
from bisect import bisect_right
from collections import deque
from itertools import accumulate

from latebloom.config.sweep import Sweep
from latebloom.search.budget import fraction_spent
from latebloom.search.planner import Planner
from latebloom.storage.progress import Progress
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus

_MOST_SLOWING = 1.5  # of the later half of the run, against all of it


class TimeLeft:
    def __init__(self, sweep: Sweep, state: SweepState, planner: Planner) -> None:
        self._sweep = sweep
        self._state = state
        self._planner = planner
        self._runs_each = max(len(sweep.members), 1)
        self._counts: deque[tuple[float, int]] = deque()  # the clock when the epochs trained changed, and to what
        self._first: tuple[float, int] | None = None
        self._clock = 0.0  # It runs only while a trial does, as starting Ray or a worker is no part of the pace.
        self._last_look: float | None = None  # when a trial was last seen running

    def progress(self, workers: int, stack: int) -> Progress:
        """Call it every few seconds. `stack` is how many trials each of the workers trains at once."""
        now = time.time()
        search = self._sweep.search
        has_budget = search.budget.time or search.budget.worker_hours
        started = sum(not trial.is_skipped for trial in self._state.searched_trials)
        trials = None if has_budget and not search.trials else started + self._planner.trials_left
        return Progress(now, self._seconds(now, workers, stack), trials, self._planner.is_searching)

    def _seconds(self, now: float, workers: int, stack: int) -> float | None:
        pace = self._pace(now, workers)
        spent = fraction_spent(self._sweep.search.budget, self._state)
        by_budget = self._state.seconds_searched(now) * max(1 - spent, 0) / spent if spent else None
        if pace is None:
            return by_budget
        searching = 0.0
        if self._planner.is_searching:
            searching = self._duration(self._search_epochs(workers, stack), pace, self._longest_job())
            searching = searching if by_budget is None else min(searching, by_budget)
        reruns = self._rerun_epochs()
        return searching + self._duration(sum(reruns), pace, max(reruns, default=0))

    def _duration(self, epochs: float, pace: float, longest: float) -> float:
        """However many workers there are, one run's epochs come one after another."""
        return max(epochs * pace, longest * self._epoch_seconds())

    def _epoch_seconds(self) -> float:
        return self._state.worker_seconds / self._sweep.resources.workers / max(self._state.epochs_trained, 1)

    def _pace(self, now: float, workers: int) -> float | None:
        """Seconds of wall time for each epoch, with whatever starting and pausing trials takes."""
        runs = self._state.trials.values()
        count = self._state.epochs_trained + sum(run.epochs for run in runs if run.rerun_of)
        self._clock += 0 if self._last_look is None else now - self._last_look
        self._last_look = now if any(run.status is TrialStatus.RUNNING for run in runs) else None
        counts = self._counts
        if not counts or counts[-1][1] != count:
            counts.append((self._clock, count))
        self._first = self._first or counts[0]
        while len(counts) > 2 and counts[1][0] < counts[-1][0] / 2:
            counts.popleft()
        if len(counts) < 2:
            return None
        latest = max(counts[-1][0], self._clock - self._epoch_seconds())  # An epoch that is overdue slows the pace.
        lately, overall = ((latest - then) / (count - before) for then, before in (counts[0], self._first))
        # A passing stall would look like a lasting one, and epochs that end together like a burst of speed.
        return max(min(lately, _MOST_SLOWING * overall), self._epoch_seconds() / workers)

    def _search_epochs(self, workers: int, stack: int) -> float:
        epochs = self._planner.epochs_to_finish(workers, stack)
        return self._epochs_like_those_so_far() if epochs is None else epochs * self._runs_each

    def _epochs_like_those_so_far(self) -> float:
        """A trial is taken to last as long as those that have ended after coming at least as far."""
        trials = [run for run in self._state.trials.values() if not run.rerun_of]
        lengths = sorted(trial.epochs for trial in trials if trial.status.is_finished)
        sums = [0, *accumulate(lengths)]

        def expected_length(epochs: int) -> float:
            shorter = bisect_right(lengths, epochs)
            if shorter == len(lengths):
                return max(self._sweep.epochs, epochs)
            return (sums[-1] - sums[shorter]) / (len(lengths) - shorter)

        reached = [trial.epochs for trial in trials if not trial.status.is_finished]
        expected = list(map(expected_length, reached))
        of_new_trial = statistics.fmean([*lengths, *expected] or [self._sweep.epochs])
        return sum(expected) - sum(reached) + self._planner.trials_left * self._runs_each * of_new_trial

    def _longest_job(self) -> int:
        running = (run for run in self._state.trials.values() if run.status is TrialStatus.RUNNING)
        return max((run.until - run.epochs for run in running), default=0)

    def _rerun_epochs(self) -> list[float]:
        """For each run that confirmation will take. A stopping rule ends those as it ends the search's."""
        confirm = self._sweep.search.confirm
        if confirm is None:
            return []
        runs = self._state.trials.values()
        whole = [run.epochs for run in runs if run.status in (TrialStatus.COMPLETED, TrialStatus.STOPPED)]
        length = statistics.fmean(whole) if whole else self._sweep.epochs
        if self._planner.is_searching:
            finalists = min(confirm.top, len(self._state.searched_trials) + self._planner.trials_left)
            return [length] * (finalists * confirm.seeds * self._runs_each)
        unfinished = [run for run in runs if run.rerun_of and run.needs_training(self._sweep.epochs)]
        return [(length if length > run.epochs else self._sweep.epochs) - run.epochs for run in unfinished]
