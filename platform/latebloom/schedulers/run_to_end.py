"""The scheduler `none`."""

from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget, Scheduler


class RunToEnd(Scheduler):
    """No pruning: every trial trains to the horizon."""

    def review(self, trial: str, epoch: int) -> Job | Prune | None:
        return Job(trial, self.epochs)

    def choose(self, budget: RemainingBudget) -> NewTrial | None:
        return NewTrial(self.epochs) if budget.trials != 0 else None
