"""The next piece of work: the search under its budget, then the finalists' reruns, then the winner's test."""

import hashlib
import time
from collections import deque
from dataclasses import dataclass, replace

from latebloom.config.space import Point
from latebloom.config.sweep import DEFAULT_TRIALS, MAX_TRIALS, Sweep
from latebloom.results.ranking import finalists, rerun_name
from latebloom.results.selection import select_winner
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.grid import grid_cells
from latebloom.samplers.registry import make_sampler
from latebloom.schedulers.base import Job, Prune, RemainingBudget
from latebloom.schedulers.registry import make_scheduler
from latebloom.storage.journal import Journal
from latebloom.storage.record_files import Event
from latebloom.storage.state import FAILURES, TrialState
from latebloom.training.events import Ending

_OVERRUN = 1.1  # pieces under way may finish until this share of the budget is spent


@dataclass(frozen=True)
class Work:
    """Train a trial up to an epoch or, with None, score its best checkpoint on the test split."""

    trial: str
    until: int | None


def _untried_cells(sweep: Sweep) -> list[Point]:
    """The grid, less the cells that `search.first` covers."""
    return [cell for cell in grid_cells(sweep.enumerated) if cell not in sweep.first_points]


def trial_limit(sweep: Sweep) -> int:
    search = sweep.search
    whole_grid = len(_untried_cells(sweep)) + len(search.first)
    if len(sweep.enumerated) == len(sweep.space.dimensions):  # Nothing is sampled: more trials would be repeats.
        return min(search.trials or whole_grid, whole_grid)
    if search.trials or search.budget.time or search.budget.worker_hours:
        return search.trials or MAX_TRIALS
    return whole_grid if sweep.enumerated else DEFAULT_TRIALS


class Planner:
    """Everything it knows comes from the record, so a resumed search plans as the first would have."""

    def __init__(self, sweep: Sweep, journal: Journal, retry_errors: bool = False) -> None:
        search = sweep.search
        self._sweep, self._journal, self._state = sweep, journal, journal.state
        self._scheduler = make_scheduler(search.scheduler, sweep.epochs, search.grace, search.factor)
        self._sampler = make_sampler(search.sampler, sweep.space, search.seed)
        self._cells = _untried_cells(sweep) or [{}]
        self._queue: deque[Work] = deque()
        self._out: dict[str, Work] = {}
        self._stage = "search"
        self._tried: dict[str, TrialHistory] = {}
        self._drawn = 0
        self._first = list(sweep.first_points)
        self.limit = trial_limit(sweep)
        self.workers = 1
        self._recall(retry_errors)

    def _recall(self, retry_errors: bool) -> None:
        trials = [trial for trial in self._state.trials.values() if not trial.confirms]
        for trial in trials:
            self._enrol(trial)
        unfinished = {trial.name for trial in trials if self._unfinished(trial, retry_errors)}
        over = [trial.log[-1] for trial in trials if trial.name not in unfinished]
        for event in sorted([*(e for trial in trials for e in trial.evaluations), *over], key=lambda e: e["time"]):
            if event["kind"] == "evaluated":
                self.observe(event)
            else:
                self.end(event["trial"])
        for trial in trials:
            if trial.name not in unfinished:
                continue
            if trial.reason == "max_epochs":
                self._journal.add("paused", trial=trial.name, detail=f"the horizon rose past epoch {trial.epochs}.")
            if trial.state == "paused" and 0 < trial.epochs < self._sweep.epochs:
                self._reconsider(trial)
            else:
                self._queue.append(Work(trial.name, max(trial.until, trial.epochs, 1)))

    def _unfinished(self, trial: TrialState, retry_errors: bool = False) -> bool:
        outgrown = trial.reason == "max_epochs" and trial.epochs < self._sweep.epochs
        return trial.state != "ended" or outgrown or trial.reason in ("interrupted", *["error"] * retry_errors)

    def _reconsider(self, trial: TrialState) -> None:
        verdict = self.review(trial.name, trial.epochs)
        if isinstance(verdict, Work):
            self.put_back(verdict)
        elif verdict is not None:
            self._journal.add("ended", trial=trial.name, reason=verdict.reason, detail=verdict.detail)

    def _enrol(self, trial: TrialState) -> None:
        self._tried[trial.name] = TrialHistory(trial.point, [], [])
        self._drawn += trial.origin == "sampler"
        if trial.origin == "first":
            done = [given for given in self._first if all(trial.point.get(k, v) == v for k, v in given.items())]
            if done:
                self._first.remove(done[0])

    def observe(self, evaluated: Event) -> None:
        metrics, metric, sign = evaluated["metrics"], self._sweep.metric, self._state.sign
        tried = self._tried.get(evaluated["trial"])
        if tried is None or metric not in metrics:
            return
        phase, _, name = metric.partition("/")
        twin = metrics.get(f"full_train/{name}", metrics.get(f"train/{name}")) if phase == "val" else None
        tried.epochs.append(evaluated["epoch"])
        tried.values.append(sign * metrics[metric])
        self._scheduler.observe(evaluated["trial"], evaluated["epoch"], tried.values[-1], twin and sign * twin)

    def end(self, trial: str) -> None:
        """It will train no more, or its test is done."""
        work = self._out.pop(trial, None)
        if trial in self._tried and not (work and work.until is None):
            self._scheduler.end(trial)
            self._tried[trial] = replace(self._tried[trial], failed=self._state.trials[trial].reason in FAILURES)

    def review(self, trial: str, epoch: int) -> Work | Ending | None:
        """It has done its piece: go on, end it, or (None) pause it."""
        self._out.pop(trial, None)
        verdict = self._scheduler.review(trial, epoch)
        if isinstance(verdict, Prune):
            self._scheduler.end(trial)
            return Ending("pruned", verdict.why)
        return self._hand_out(Work(trial, verdict.until)) if verdict else None

    def put_back(self, work: Work) -> None:
        self._out.pop(work.trial, None)
        self._queue.appendleft(work)

    def set_aside(self, trial: str) -> None:
        """Its piece was cut short, and it stays paused for this run."""
        self._out.pop(trial, None)

    def why_paused(self, trial: str) -> str:
        spent = "the budget is spent; " * (self._spent() >= 1)
        return spent + self._scheduler.why_paused(trial)

    def findings(self) -> str | None:
        return self._scheduler.findings()

    def _hand_out(self, work: Work) -> Work:
        self._out[work.trial] = work
        return work

    def has_work(self) -> bool:
        work = self.next(settled=True)
        if work:
            self.put_back(work)
        return work is not None

    def unfinished_count(self) -> int:
        """At most how many workers could be of use."""
        searching = self.limit - len(self._tried) + sum(t.state != "ended" for t in self._state.trials.values())
        return max(len(self._queue) + len(self._out), searching if self._stage == "search" else 0, 1)

    def next(self, settled: bool) -> Work | None:
        """`settled` says that no worker is busy, so that a stage with nothing more to give is over."""
        if self._stage == "search":
            work = None if self._spent() >= 1 else self._queue.popleft() if self._queue else self._choose()
            if work or not settled or self._out:
                return work and self._hand_out(work)
            for unserved in self._queue:
                self._journal.add("paused", trial=unserved.trial, detail="the budget is spent.")
            self._stage, self._queue = "confirm", deque(self._reruns())
        if self._stage == "confirm" and not self._queue and settled and not self._out:
            self._stage, winner = "test", select_winner(self._state).winner
            if winner and winner.best_checkpoint:
                tested = (winner.test or {}).get("checkpoint") == winner.best_checkpoint
                if not tested or (self._sweep.tracking.model and not self._state.was_packaged(winner)):
                    self._queue.append(Work(winner.name, None))
        return self._hand_out(self._queue.popleft()) if self._queue else None

    def _choose(self) -> Work | None:
        job: Job | None = self._scheduler.choose(
            RemainingBudget(max(self.limit - len(self._tried), 0), self._epochs_left(), self.workers)
        )
        return Work(job.trial or self._sample(), job.until) if job else None

    def _sample(self) -> str:
        count, tried = len(self._tried), list(self._tried.values())
        if self._first:
            origin, point = "first", self._sampler.sample(MAX_TRIALS + count, self._first[0], tried)
        else:
            cell = self._cells[self._drawn % len(self._cells)]
            origin, point = "sampler", self._sampler.sample(self._drawn, cell, tried)
        name = f"t{count + 1:04d}"
        self._journal.add(
            "sampled", trial=name, point=point, origin=origin, confirms=None, **self._sweep.configuration(point)
        )
        self._enrol(self._state.trials[name])
        return name

    def _reruns(self) -> list[Work]:
        search, work = self._sweep.search, []
        for repeat in range(1, search.confirm.seeds + 1) if search.confirm else ():
            seed = int.from_bytes(hashlib.blake2b(f"confirm/{search.seed}/{repeat}".encode(), digest_size=4).digest())
            for finalist in finalists(self._state):
                name, given = rerun_name(finalist.name, repeat), self._sweep.configuration(finalist.point)
                if name not in self._state.trials:
                    given["loop"]["seed"] = seed
                    self._journal.add(
                        "sampled", trial=name, point=finalist.point, origin="confirm", confirms=finalist.name, **given
                    )
                if self._unfinished(self._state.trials[name]):
                    work.append(Work(name, self._sweep.epochs))
        return work

    def _spent(self) -> float:
        """The share of the tighter budget that is used."""
        budget, state = self._sweep.search.budget, self._state
        by_time = state.seconds_searched(time.time()) / budget.time if budget.time else 0.0
        return max(by_time, state.worker_seconds / 3600 / budget.worker_hours if budget.worker_hours else 0.0)

    def overrun(self) -> bool:
        return self._stage == "search" and self._spent() >= _OVERRUN

    def _epochs_left(self) -> float | None:
        """What the rest of the budget buys at the pace so far, overheads included, less what is promised."""
        spent, trained = self._spent(), self._state.epochs_trained
        if not spent or not trained:
            return None
        promised = sum(max((work.until or 0) - self._state.trials[name].epochs, 0) for name, work in self._out.items())
        return max(trained * (1 - spent) / spent - promised, 0.0)
