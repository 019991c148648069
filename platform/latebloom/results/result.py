"""A sweep's outcome, for Python."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from latebloom.config.values import copied
from latebloom.errors import SearchError
from latebloom.results.confirmation import Interval
from latebloom.results.formatting import short_key
from latebloom.results.front import values_at_best
from latebloom.results.ladder import LadderState
from latebloom.results.members import member_interval
from latebloom.results.pretrained import pretrained_path
from latebloom.results.selection import select_winner
from latebloom.storage.state import SweepState, read_state
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState
from latebloom.worker.task_loading import TaskRef

if TYPE_CHECKING:
    from torch import nn


class Trial:
    """One configuration and what became of it. `checkpoint` is the folder of its best one.

    `metrics` are those of its best epoch. Under `search.average_over` they are means over its `members`, `interval` is
    that of `best_value`, and its checkpoint and model are those of its first member.
    """

    def __init__(self, state: SweepState, trial: TrialState, reference: TaskRef | None) -> None:
        self._state = state
        self._trial = trial
        self._reference = reference
        self.name = trial.name
        self.params = copied(trial.params)
        self.loop = copied(trial.loop)
        self.state = trial.status.state
        self.reason = trial.reason
        self.detail = trial.detail
        self.epochs = trial.epochs
        self.best_value = trial.best_value
        self.best_epoch = trial.best_epoch
        self.checkpoint = state.checkpoint_path(trial, trial.best_checkpoint)
        self.test = trial.test_metrics
        self.members = [Trial(state, member, reference) for member in trial.members]

    @property
    def metrics(self) -> dict[str, float]:
        return values_at_best(self._trial) if self._trial.best else {}

    @property
    def interval(self) -> Interval | None:
        return member_interval(self._state, self._trial)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each evaluation, as in metrics.parquet."""
        return [
            {"epoch": evaluation.epoch, "step": evaluation.step, "seconds": evaluation.seconds}
            | self._trial.all_metrics(evaluation)
            for evaluation in self._trial.evaluations
        ]

    def load_model(self, checkpoint: str = "best", task: Any = None) -> "nn.Module":
        """The model on the CPU, in eval mode. `checkpoint` is `best`, `last` or a name such as `epoch_4`.

        It is built by the task's code as recorded, unless you pass a `task` instance. A function is run up to
        its `trial.epochs`; for that or a script, `task` may also be a new model to fill.
        """
        from latebloom.results.loading import load_model

        return load_model(self._state, self._trial.model_run, checkpoint, task, self._reference)

    def __repr__(self) -> str:
        return f"Trial({self.name}, {self._state.metric}={self.best_value}, {self.reason or self.state}, {self.params})"


class Result:
    """`trials` are ranked, the winner first. `verdict` is a sentence, and `finalists` holds the intervals behind it.

    With `objectives`, `front` lists the trials that no other beats in all of them.
    `pretrained` is the folder that `from_pretrained` opens, if the winner is a Transformers or peft model.
    """

    def __init__(self, state: SweepState, reference: TaskRef | None = None) -> None:
        self._state = state
        self._selection = select_winner(state)
        self.name = state.name
        self.path = str(state.folder)
        self.baselines = state.baselines or {}
        self.trials = [Trial(state, trial, reference) for trial in self._selection.ranking]
        by_name = {trial.name: trial for trial in self.trials}
        self.front = [by_name[each.trial.name] for each in self._selection.front]
        self.verdict = self._selection.verdict
        self.warnings = self._selection.warnings
        self.finalists = self._selection.finalists
        self.pretrained = pretrained_path(state, self._selection.winner)

    @property
    def best(self) -> Trial:
        if self._selection.winner is None:
            raise SearchError(self.verdict)
        return self.trials[0]

    def __repr__(self) -> str:
        return f"Result({self.name}: {self.verdict})"


class LadderResult(Result):
    """A ladder's. `best` is the target's one trial or, for a ladder without a target, the largest step's winner.

    `steps` and `target` are the results of its sweeps, and `trials` holds all theirs, from the largest size down.
    `predicted` has the settings that the target was given, and `forecast` what was expected of its `best_value`.
    """

    def __init__(self, ladder: LadderState, reference: TaskRef | None = None) -> None:
        def result_of(state: SweepState) -> Result:
            own = reference and replace(reference, args=state.sweep["task_args"], sources=state.task.sources)
            return Result(state, own)

        self._ladder = ladder
        self.name = ladder.name
        self.path = str(ladder.folder)
        self.verdict = ladder.verdict
        self.warnings = ladder.warnings
        self.steps = [result_of(step.state) for step in ladder.steps if step.state]
        target = ladder.target
        self.target = result_of(target.state) if target and target.state else None
        self.predicted = {short_key(key): each.value for key, each in (target.stage.settings if target else {}).items()}
        self.forecast = target.stage.forecast if target else None
        results = [*self.steps, self.target] if self.target else self.steps
        self.trials = [trial for result in reversed(results) for trial in result.trials]
        self._largest = results[-1] if ladder.stages[-1].winner else None
        self.baselines = self._largest.baselines if self._largest else {}
        self.finalists = self._largest.finalists if self._largest else []
        self.pretrained = self._largest.pretrained if self._largest else None
        self.front = []

    @property
    def best(self) -> Trial:
        if self._largest is None:
            raise SearchError(self.verdict)
        return self._largest.best


def load(name: str, dir: str | os.PathLike[str] = "runs") -> Result:
    """The result of a sweep or a ladder that has run, or is running."""
    if ladder := LadderState.read(Store(dir) / name):
        return LadderResult(ladder)
    return Result(read_state(Store(dir), name))
