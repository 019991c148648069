"""Ray's own stopping rules behind the scheduler contract, so that they resume and replay like any other."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune.schedulers import TrialScheduler

from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget, Scheduler


@dataclass(frozen=True)
class _Trial:
    """All that Ray's rules read of a Tune trial."""

    trial_id: str


class _Controller:
    """With nothing waiting, the median rule never asks a trial to yield."""

    def get_live_trials(self) -> list[_Trial]:
        return []


def _decision_epochs(first: int, following: Callable[[float], float], horizon: int) -> list[int]:
    """`first`, `following(first)` and so on, rounded up, each once and short of the horizon."""
    epochs: list[int] = []
    exact: float = first
    while (epoch := math.ceil(exact)) < horizon:
        if not epochs or epoch != epochs[-1]:
            epochs.append(epoch)
        exact = following(exact)
    return epochs


class RayRule(Scheduler):
    """Shows a Ray rule one finite value per trial and decision epoch.

    Ray's ASHA never prunes NaN, loses a rung to an infinity, and fills a skipped rung with a later value.
    """

    def __init__(self, epochs: int, rule: Any, first: int, following: Callable[[float], float]) -> None:
        super().__init__(epochs)
        self._rule = rule
        self._controller = _Controller()
        self._decision_epochs = _decision_epochs(first, following, epochs)
        self._values: dict[int, list[float]] = {epoch: [] for epoch in self._decision_epochs}
        self._passed: dict[str, int] = {}  # how many decision epochs each trial has reached
        self._pruned: dict[str, Prune] = {}

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        if trial not in self._passed:
            self._passed[trial] = 0
            self._rule.on_trial_add(self._controller, _Trial(trial))
        passed = bisect_right(self._decision_epochs, epoch)
        if passed == self._passed[trial] or epoch >= self.epochs:
            return
        self._passed[trial] = passed
        self._pruned.pop(trial, None)
        if not math.isfinite(value):
            self._pruned[trial] = Prune(f"its metric was not finite at epoch {epoch}")
            return
        decision = self._decision_epochs[passed - 1]
        values = self._values[decision]
        values.append(value)
        action = self._rule.on_trial_result(self._controller, _Trial(trial), {"epoch": decision, "value": value})
        if action == TrialScheduler.STOP:
            rank = 1 + sum(other < value for other in values)
            self._pruned[trial] = Prune(f"ranked {rank} of {len(values)} at epoch {epoch}, {self._criterion()}")

    def review(self, trial: str, epoch: int) -> Job | Prune:
        return self._pruned.get(trial) or Job(trial, self._next_stop(epoch))

    def choose(self, budget: RemainingBudget) -> NewTrial | None:
        return NewTrial(self._next_stop(0)) if budget.trials != 0 else None

    def _next_stop(self, epoch: int) -> int:
        index = bisect_right(self._decision_epochs, epoch)
        return self._decision_epochs[index] if index < len(self._decision_epochs) else self.epochs

    @abstractmethod
    def _criterion(self) -> str:
        """The end of the sentence that says why a trial was pruned."""
