"""Shows the scheduler and the samplers the configurations' results, and gives back what becomes of each."""

import math

from latebloom.config.sweep import Sweep
from latebloom.samplers.base import TrialHistory
from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget
from latebloom.schedulers.front import NearFront
from latebloom.schedulers.registry import make_scheduler
from latebloom.search.own_scheduler import own_scheduler
from latebloom.storage.events import Evaluated
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


class Judge:
    """It knows the searched trials, without reruns. Under `search.average_over`, a trial is the mean of its runs."""

    def __init__(self, sweep: Sweep, state: SweepState) -> None:
        search = sweep.search
        self.failures: list[Exception] = []  # of a user's own scheduler
        own = own_scheduler(sweep, state, self.failures.append)
        self.scheduler = own or make_scheduler(search.scheduler, sweep.epochs, search.grace, search.factor)
        self.histories: list[TrialHistory] = []  # as a sampler takes them
        self._sweep = sweep
        self._state = state
        self._goal = sweep.goal
        self._by_name: dict[str, TrialHistory] = {}
        self._shown: dict[str, int] = {}  # how many of each trial's evaluations
        self._front: NearFront | None = None
        if (self._goal.others or self._goal.constraints) and search.scheduler != "none":
            has_budget = search.budget.time or search.budget.worker_hours
            self._front = NearFront(1 / 3 if has_budget else 1 / 2, has_others=bool(self._goal.others))

    def __contains__(self, trial: str) -> bool:
        return trial in self._by_name

    def register(self, trial: TrialState, history: TrialHistory) -> None:
        self.histories.append(history)
        self._by_name[trial.name] = history
        self._shown[trial.name] = 0

    def catch_up(self, trial: TrialState) -> None:
        while self._shown[trial.name] < len(trial.evaluations):
            self.observe_next(trial)

    def observe_next(self, trial: TrialState) -> None:
        """Take in the first of its evaluations that is still unseen."""
        evaluation = trial.evaluations[self._shown[trial.name]]
        self._shown[trial.name] += 1
        goal = self._goal
        history = self._by_name[trial.name]
        if history.failed or self._sweep.metric not in evaluation.metrics:  # A mean can grow after a run's failure.
            return
        metrics = trial.all_metrics(evaluation) if goal.also_needs else evaluation.metrics
        own_value = goal.sign * metrics[self._sweep.metric]
        violation = goal.violation(metrics)
        others = goal.signed_others(metrics)
        value = math.inf if violation else own_value
        is_first = history.best.at is None and not history.violation
        history.add(evaluation.epoch, value)
        if history.best.at == evaluation.epoch:
            history.others, history.violation = others, 0.0
        elif history.best.at is None and evaluation.epoch and (is_first or violation < history.violation):
            history.others, history.violation = others, violation
        self.scheduler.observe(trial.name, evaluation.epoch, value, self._training_value(evaluation))
        if self._front and evaluation.epoch:
            objectives = (own_value, *others) if violation else (history.best.value, *history.others)
            if math.isfinite(objectives[0]):
                self._front.observe(trial.name, evaluation.epoch, objectives, violation)

    def review(self, trial: str, epoch: int) -> Job | Prune | None:
        decision = self.scheduler.review(trial, epoch)
        if self._front and not isinstance(decision, Job) and epoch < self._sweep.epochs:
            if self._front.goes_on(trial):
                return self.scheduler.resume(trial, epoch)
            if decision is None:
                self._front.wait(trial)
        return decision

    def choose(self, budget: RemainingBudget) -> Job | NewTrial | None:
        if self._front is None:
            return self.scheduler.choose(budget)
        if due := self._front.next_due():
            choice: Job | NewTrial | None = self.scheduler.resume(due, self._state.whole(due).epochs)
        else:
            choice = self.scheduler.choose(budget)
        if isinstance(choice, Job):
            self._front.wake(choice.trial)
        return choice

    def end(self, trial: TrialState) -> None:
        failed = self._by_name[trial.name].failed = trial.status.is_failed
        if failed:
            self.scheduler.fail(trial.name)
        self.scheduler.end(trial.name)
        if self._front:
            self._front.wake(trial.name)
            if failed:
                self._front.fail(trial.name)

    def rivals_ahead(self, trial: str) -> float:
        return min(self.scheduler.rivals_ahead(trial), self._front.rivals_ahead(trial) if self._front else 1.0)

    def why_paused(self, trial: TrialState) -> str:
        latest = trial.evaluations[-1:]
        if latest and self._goal.violation(metrics := trial.all_metrics(latest[0])):
            return f"at epoch {trial.epochs}, {'; '.join(self._goal.broken(metrics))}"
        return self.scheduler.why_paused(trial.name)

    def _training_value(self, evaluation: Evaluated) -> float | None:
        """The signed value of a validation metric on the training set, if the task reports it there."""
        phase, _, name = self._sweep.metric.partition("/")
        if phase == "val":
            for training_metric in (f"full_train/{name}", f"train/{name}"):
                if training_metric in evaluation.metrics:
                    return self._goal.sign * evaluation.metrics[training_metric]
        return None
