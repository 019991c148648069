"""A configuration under `search.average_over`. It has no events of its own: all of it follows from its members."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from latebloom.config.averaging import without_keys
from latebloom.config.loop_settings import Goal
from latebloom.storage.events import Evaluated, TrialEnded, TrialPaused
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

# It takes the first of these that any member has. One that the user has stopped comes right after an error.
_PRECEDENCE = (
    TrialStatus.RULED_OUT,
    TrialStatus.DIVERGED,
    TrialStatus.PRUNED,
    TrialStatus.ERROR,
    TrialStatus.RUNNING,
    TrialStatus.WAITING,
    TrialStatus.INTERRUPTED,
    TrialStatus.PAUSED,
    TrialStatus.COMPLETED,
    TrialStatus.STOPPED,
)


def evaluation_from(run: TrialState, epoch: int) -> Evaluated | None:
    """Its first from that epoch on. A run that has ended by its own rule keeps its last."""
    index = bisect_left(run.evaluations, epoch, key=attrgetter("epoch"))
    if index < len(run.evaluations):
        return run.evaluations[index]
    has_own_end = run.status is TrialStatus.STOPPED and not run.was_stopped_by_user
    return run.evaluations[-1] if run.evaluations and has_own_end else None


def _precedence(run: TrialState) -> tuple[int, bool, float]:
    status = TrialStatus.ERROR if run.was_stopped_by_user else run.status
    return _PRECEDENCE.index(status), run.was_stopped_by_user, -run.updated


def _means(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Of the metrics that all have. Equal values are their own mean, so that rounding takes none past a limit."""
    columns = {name: [each[name] for each in metrics] for name in metrics[0] if all(name in each for each in metrics)}
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in columns.items()}


@dataclass
class AveragedTrial(TrialState):
    """`evaluations` is the mean curve, at the epochs that every member has reached."""

    @property
    def best_checkpoint(self) -> str | None:
        return self.model_run.best_checkpoint

    def follow_members(self, goal: Goal) -> None:
        self.updated = max(run.updated for run in self.members)
        while (evaluations := self._next_in_common()) is not None:
            self.add_evaluation(self._mean(evaluations, goal), goal)
        first = self.model_run
        if self.parameters != first.parameters:  # Its model has been built, which gives the task's defaults.
            averaged = first.sampled_point.keys() - self.sampled_point.keys()
            self.params = without_keys({"params": first.params}, averaged)["params"]
        self.parameters = first.parameters
        self.last_checkpoint = first.last_checkpoint
        self.has_open_error = any(run.has_open_error for run in self.members)
        tests = [run.test for run in self.members if run.test and run.test.checkpoint == run.best_checkpoint]
        is_tested = bool(tests) and len(tests) == sum(run.best is not None for run in self.members)
        self.test = replace(tests[0], metrics=_means([test.metrics for test in tests])) if is_tested else None
        self._take_status(min(self.members, key=_precedence))

    def _take_status(self, run: TrialState) -> None:
        has_changed = run.status is not self.status
        self.status = run.status
        self.reason = run.reason
        self.detail = f"{run.name}: {run.detail}" if run.status.is_failed else run.detail
        self.traceback = run.traceback
        self.bad_input = run.bad_input
        if has_changed and run.log and isinstance(run.log[-1], TrialPaused | TrialEnded):
            self.log.append(replace(run.log[-1], trial=self.name, time=self.updated))

    def _next_in_common(self) -> list[Evaluated] | None:
        """Each member's evaluation at the next epoch that none of them lacks."""
        epoch = self.epochs + 1 if self.evaluations else 0
        while True:
            evaluations = [each for run in self.members if (each := evaluation_from(run, epoch))]
            epochs = {evaluation.epoch for evaluation in evaluations if evaluation.epoch >= epoch}
            if len(evaluations) < len(self.members) or not epochs:
                return None
            if epochs == {epoch}:
                return evaluations
            epoch = max(epochs)

    def _mean(self, evaluations: list[Evaluated], goal: Goal) -> Evaluated:
        latest = max(evaluations, key=attrgetter("epoch"))
        seconds = 0.0
        for run in self.members:
            begin = bisect_left(run.evaluations, self.epochs + 1 if self.evaluations else 0, key=attrgetter("epoch"))
            end = bisect_left(run.evaluations, latest.epoch + 1, key=attrgetter("epoch"))
            seconds += sum(evaluation.seconds for evaluation in run.evaluations[begin:end])
        metrics = [
            run.all_metrics(each) if goal.also_needs else each.metrics
            for run, each in zip(self.members, evaluations, strict=True)
        ]
        return Evaluated(
            time=self.updated,
            trial=self.name,
            epoch=latest.epoch,
            step=latest.step,
            samples=sum(evaluation.samples for evaluation in evaluations) // len(evaluations),
            seconds=seconds,
            metrics=_means(metrics),
        )
