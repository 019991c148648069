"""What `asha` and `median` share: a trial is judged at fixed epochs, and goes on in place or is pruned."""

import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable

from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget, Scheduler


def _decision_epochs(first: int, following: Callable[[float], float], horizon: int) -> list[int]:
    """`first`, `following(first)` and so on, rounded up, each once and short of the horizon."""
    epochs: list[int] = []
    exact: float = first
    while (epoch := math.ceil(exact)) < horizon:
        if not epochs or epoch != epochs[-1]:
            epochs.append(epoch)
        exact = following(exact)
    return epochs


class StoppingRule(Scheduler):
    """Shows a rule at most one value per trial and decision epoch, and prunes those that are not finite itself."""

    def __init__(self, epochs: int, first: int, following: Callable[[float], float]) -> None:
        super().__init__(epochs)
        self._decision_epochs = _decision_epochs(first, following, epochs)
        self._values: list[list[float]] = [[] for _ in self._decision_epochs]  # each sorted
        self._passed: dict[str, int] = {}  # how many decision epochs each trial has reached
        self._pruned: dict[str, Prune] = {}

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        passed = bisect_right(self._decision_epochs, epoch)
        if passed == self._passed.get(trial, 0) or epoch >= self.epochs:
            return
        self._passed[trial] = passed
        self._pruned.pop(trial, None)
        if not math.isfinite(value):
            self._pruned[trial] = Prune(f"its metric was not finite at epoch {epoch}")
            return
        decision = passed - 1
        values = self._values[decision]
        insort(values, value)
        if self._stops(trial, decision, value):
            rank = 1 + bisect_left(values, value)
            self._pruned[trial] = Prune(f"at epoch {epoch} it ranked {rank} of {len(values)}, {self._criterion()}")

    def review(self, trial: str, epoch: int) -> Job | Prune:
        return self._pruned.get(trial) or Job(trial, self._next_stop(epoch))

    def choose(self, budget: RemainingBudget) -> NewTrial | None:
        return NewTrial(self._next_stop(0)) if budget.trials != 0 else None

    def _next_stop(self, epoch: int) -> int:
        index = bisect_right(self._decision_epochs, epoch)
        return self._decision_epochs[index] if index < len(self._decision_epochs) else self.epochs

    @abstractmethod
    def _stops(self, trial: str, decision: int, value: float) -> bool:
        """Take in a finite value, and judge the trial by it. `decision` is an index into the decision epochs."""

    @abstractmethod
    def _criterion(self) -> str:
        """The end of the sentence that says why a trial was pruned."""
