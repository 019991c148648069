"""Drive a scheduler over recorded curves as a live search would, showing it only what it has paid for.

Every epoch takes one unit of time on any worker, and a paused trial that goes on takes `pause_cost` units more.
In a table with seconds, the unit is its mean epoch, and each epoch takes what it took when it was recorded.
"""

import heapq
import math
import statistics
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from latebloom.config.best import Best
from latebloom.replay.curves import Curve, Curves
from latebloom.replay.lookup import Coordinates, MakeSampler, Nearest, Shuffled
from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget, Scheduler


@dataclass(frozen=True)
class Outcome:
    """One replayed search."""

    best: float  # the lowest value seen
    trials: int
    finished: int  # trials that reached the horizon
    epochs: float  # the units spent, over all workers, with the cost of pauses
    duration: float  # in units


@dataclass(frozen=True)
class Replay:
    outcomes: list[Outcome]
    regrets: list[float]

    @property
    def regret(self) -> float:
        return statistics.fmean(self.regrets)

    @property
    def standard_error(self) -> float | None:
        return statistics.stdev(self.regrets) / math.sqrt(len(self.regrets)) if len(self.regrets) > 1 else None


def replay(
    table: Curves,
    make_scheduler: Callable[[int], Scheduler],
    budget: float | None,
    workers: int = 1,
    repeats: int = 100,
    make_sampler: MakeSampler | None = None,
    seed: int = 0,
    trials: int | None = None,
    pause_cost: float = 0,
    shows_seconds: bool = True,
    stack: int = 1,
) -> Replay:
    """`budget` counts full-length runs and `trials` configurations. One seed gives every scheduler the same order.

    Without `shows_seconds`, a table's seconds are paid but the scheduler is not told of them.
    """
    if budget is None and trials is None:
        raise ValueError("a replay needs a budget or a number of trials")
    coordinates = Coordinates(table.curves) if make_sampler else None
    epochs = None if budget is None else round(budget * table.horizon)
    unit = table.epoch_seconds
    limit = RemainingBudget(trials, epochs, workers, stack=stack)
    outcomes = []
    for repeat in range(repeats):
        own_seed = (seed << 32) + repeat
        if make_sampler and coordinates:
            order: Shuffled = Nearest(table.curves, coordinates, make_sampler, own_seed)
        else:
            order = Shuffled(len(table.curves), own_seed)
        scheduler = make_scheduler(table.horizon)
        scheduler.pause_cost = pause_cost
        if unit is None:
            search = _Search(table, scheduler, order, limit)
        else:
            search = _TimedSearch(table, scheduler, order, limit, unit, shows_seconds)
        outcomes.append(search.run())
    return Replay(outcomes, regrets(table, [outcome.best for outcome in outcomes]))


def regrets(table: Curves, found: list[float]) -> list[float]:
    """0 is the table's best value, and 1 the best value of its median configuration."""
    bests = sorted(best for curve in table.curves if math.isfinite(best := curve.best))
    scale = (statistics.median(bests) - bests[0]) or (bests[-1] - bests[0]) or 1.0  # half may tie for best
    return [((value if math.isfinite(value) else bests[-1]) - bests[0]) / scale for value in found]


@dataclass
class _Trial:
    name: str
    row: int
    curve: Curve
    paid: int = 0  # evaluations shown so far
    epoch: int = 0
    until: int = 0


class _Search:
    def __init__(self, table: Curves, scheduler: Scheduler, order: Shuffled, budget: RemainingBudget) -> None:
        self._table = table
        self._scheduler = scheduler
        self._order = order
        self._budget = budget
        self._trials: list[_Trial] = []
        self._paused: dict[str, _Trial] = {}
        self._running: list[tuple[float, int, _Trial]] = []  # a heap, by the time of the next evaluation
        self._now: float = 0
        self._pause_cost = scheduler.pause_cost
        self._events = 0  # scheduled so far, which orders those that fall at the same time
        self._promised: float = 0  # epochs
        self._pauses: float = 0  # the part of those that pauses took
        self._best = Best()

    def run(self) -> Outcome:
        self._fill_workers()
        while self._running:
            self._now, _, trial = heapq.heappop(self._running)
            self._evaluate(trial)
        finished = sum(trial.epoch == self._table.horizon for trial in self._trials)
        return Outcome(self._best.value, len(self._trials), finished, self._promised, self._now)

    @property
    def _epochs_left(self) -> float:
        return math.inf if self._budget.epochs is None else self._budget.epochs - self._promised

    def _fill_workers(self, still_open: _Trial | None = None) -> None:
        """A trial that is chosen again at once by the worker that has it is never paused."""
        limit = self._budget
        while len(self._running) < limit.workers * limit.stack and self._epochs_left >= 1:
            trials = None if limit.trials is None else limit.trials - len(self._trials)
            epochs = None if limit.epochs is None else self._epochs_left
            job = self._scheduler.choose(
                replace(limit, trials=trials, epochs=epochs, elapsed=self._now, is_wall_time=False)
            )
            if job is None:
                return
            trial = self._new_trial() if isinstance(job, NewTrial) else self._paused.pop(job.trial)
            delay = 0 if isinstance(job, NewTrial) or trial is still_open else self._pause_cost
            still_open = None
            if self._epochs_left < delay + 1:
                self._paused[trial.name] = trial
                return
            self._promised += delay
            self._pauses += delay
            self._start(trial, job, delay)

    def _new_trial(self) -> _Trial:
        row = self._order.take(lambda: [(trial.row, trial.paid) for trial in self._trials])
        self._trials.append(_Trial(str(len(self._trials)), row, self._table.curves[row]))
        return self._trials[-1]

    def _start(self, trial: _Trial, job: Job | NewTrial, delay: float = 0) -> None:
        # A sparse curve has nothing to show between its evaluations, so the job pays its way to the next.
        until = max(job.until, trial.epoch + 1)
        recorded = trial.curve.epochs
        if until <= recorded[-1]:
            until = recorded[bisect_left(recorded, until)]
        # A job is promised whole even where the curve will stop first: the remaining budget must not give that away.
        trial.until = int(min(until, trial.epoch + self._epochs_left))
        self._promised += trial.until - trial.epoch
        self._schedule_evaluation(trial, delay)

    def _schedule_evaluation(self, trial: _Trial, delay: float = 0) -> None:
        self._events += 1
        heapq.heappush(self._running, (self._now + delay + self._duration(trial), self._events, trial))

    def _duration(self, trial: _Trial) -> float:
        """To its next evaluation, or to the end of its job."""
        return min(trial.curve.epochs[trial.paid], trial.until) - trial.epoch

    def _evaluate(self, trial: _Trial) -> None:
        curve = trial.curve
        scheduler = self._scheduler
        trial.epoch = min(curve.epochs[trial.paid], trial.until)
        if trial.epoch == curve.epochs[trial.paid]:
            value = curve.values[trial.paid]
            scheduler.observe(trial.name, trial.epoch, value, curve.trains[trial.paid])
            trial.paid += 1
            self._best.update(value, trial.epoch)
        if trial.paid == len(curve.epochs):
            self._promised -= trial.until - trial.epoch
            if curve.diverged:
                scheduler.fail(trial.name)
            scheduler.end(trial.name)
        elif trial.epoch < trial.until:
            self._schedule_evaluation(trial)
            return
        else:
            decision = scheduler.review(trial.name, trial.epoch)
            if decision is None:
                self._paused[trial.name] = trial
            elif isinstance(decision, Prune):
                scheduler.end(trial.name)
            elif self._epochs_left >= 1:
                self._start(trial, decision)
        self._fill_workers(still_open=trial)


class _TimedSearch(_Search):
    """As in a live search, the epochs left are an estimate from the pace so far. No result comes past the budget."""

    def __init__(
        self,
        table: Curves,
        scheduler: Scheduler,
        order: Shuffled,
        budget: RemainingBudget,
        unit: float,
        shows_seconds: bool,
    ) -> None:
        super().__init__(table, scheduler, order, budget)
        self._unit = unit
        self._shows_seconds = shows_seconds
        self._trained = 0  # epochs
        self._spent = 0.0  # units, on those

    def run(self) -> Outcome:
        return replace(super().run(), epochs=self._spent + self._pauses)

    @property
    def _units_left(self) -> float:
        return math.inf if self._budget.epochs is None else self._budget.epochs - self._spent - self._pauses

    @property
    def _epochs_left(self) -> float:
        pace = self._spent / self._trained if self._trained else 1.0
        under_way = self._promised - self._pauses - self._trained
        return self._units_left / pace - under_way

    def _duration(self, trial: _Trial) -> float:
        curve = trial.curve
        assert curve.seconds is not None
        previous = curve.epochs[trial.paid - 1] if trial.paid else 0
        share = super()._duration(trial) / (curve.epochs[trial.paid] - previous)
        return share * curve.seconds[trial.paid] / self._unit

    def _evaluate(self, trial: _Trial) -> None:
        epochs = round(super()._duration(trial))
        units = self._duration(trial)
        if units > self._units_left * (1 + 1e-9):  # The margin is for rounding.
            self._spent += self._units_left
            self._running.clear()
            return
        self._spent += units
        self._trained += epochs
        if self._shows_seconds:
            self._scheduler.spend(trial.name, epochs, units * self._unit)
        super()._evaluate(trial)
