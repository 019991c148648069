"""What is known about one trial: its events, applied in order."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from latebloom.config.best import Best
from latebloom.config.loop_settings import Goal
from latebloom.storage.events import (
    CheckpointSaved,
    CheckpointsRemoved,
    Evaluated,
    FilesMeasured,
    ModelBuilt,
    Retrained,
    TaskLogged,
    TrialEnded,
    TrialEvent,
    TrialPaused,
    TrialSampled,
    TrialStarted,
    WinnerTested,
    WorkerLost,
)
from latebloom.storage.status import INFEASIBLE, SKIPPED, STOPPED_BY_USER, TrialStatus, status_after
from latebloom.storage.weight_norms import WeightNorms, split_norms

COMMAND_TAG = "command"  # what a trial of a command logs its own command line as

LogEvent = TrialStarted | TrialPaused | TrialEnded | WorkerLost


@dataclass
class TrialState:
    """The one owner of a trial's status and of its best value. Only events change them."""

    name: str
    point: dict[str, Any]  # the searched values, by dotted key
    params: dict[str, Any]
    loop: dict[str, Any]
    origin: str
    rerun_of: str | None  # the finalist that this trains again on a fresh seed
    created: float
    updated: float
    status: TrialStatus = TrialStatus.WAITING
    reason: str | None = None  # for ending
    detail: str = ""  # why it ended, or why it is paused
    traceback: str | None = None
    bad_input: bool = False  # whether its error was the user's input
    has_open_error: bool = False  # It ended in an error, and no retry has got any further yet.
    until: int = 0  # the epoch that its latest job trains to
    worker_failures: int = 0  # since its last checkpoint
    parameters: int | None = None  # of its model
    evaluations: list[Evaluated] = field(default_factory=list)  # without each tensor's norm: see `all_metrics`
    weight_norms: dict[int, WeightNorms] = field(default_factory=dict)  # by epoch
    improvements: list[Evaluated] = field(default_factory=list)  # each evaluation that was a new best
    best_value: float | None = None
    checkpoints: dict[str, CheckpointSaved] = field(default_factory=dict)
    last_checkpoint: str | None = None
    marked_best: str | None = None  # the checkpoint that its worker took for the best
    lost_step: int | None = None  # how far its checkpoints had come when all were removed, until it is back there
    retrained_best: Retrained | None = None  # what the step of its best value gave when it was last trained again
    file_bytes: int = 0  # in `trial.folder`
    has_lost_files: bool = False
    test: WinnerTested | None = None
    log: list[LogEvent] = field(default_factory=list)
    logged: list[TaskLogged] = field(default_factory=list)  # by the task's own MLflow calls
    members: list["TrialState"] = field(default_factory=list)  # with `search.average_over`, the runs of its mean
    member_of: str | None = None
    excluded_epochs: set[int] = field(default_factory=set)  # whose evaluations break a constraint, or lack a metric
    _best: Best = field(default_factory=Best)
    sampled_point: dict[str, Any] = field(init=False)  # `point` gains the keys that are searched only in other runs
    given_params: dict[str, Any] = field(init=False)  # `params` gains the task's defaults

    def __post_init__(self) -> None:
        self.sampled_point = self.point
        self.given_params = self.params

    @classmethod
    def sampled(cls, event: TrialSampled) -> Self:
        return cls(
            name=event.trial,
            point=event.point,
            params=event.params,
            loop=event.loop,
            origin=event.origin,
            rerun_of=event.rerun_of,
            created=event.time,
            updated=event.time,
        )

    @property
    def epochs(self) -> int:
        return self.evaluations[-1].epoch if self.evaluations else 0

    @property
    def status_label(self) -> str:
        """One word for people: the reason for ending early, or else the status."""
        if self.is_infeasible:
            return INFEASIBLE
        if self.is_being_saved:
            return "saving"
        if self.status is TrialStatus.COMPLETED:
            return self.status.value
        return self.reason or self.status.value

    @property
    def is_being_saved(self) -> bool:
        """It has done its job. Its worker's next trial is recorded as running before this one has paused or ended."""
        running = [run for run in self.runs if run.status is TrialStatus.RUNNING]
        return self.status is TrialStatus.RUNNING and all(0 < run.until <= run.epochs for run in running)

    @property
    def is_infeasible(self) -> bool:
        """Whether it is at rest, and only the constraints keep it from having a best value."""
        return bool(self.excluded_epochs) and self.best is None and not (self.status.is_failed or self.status.is_active)

    @property
    def is_skipped(self) -> bool:
        return self.status is TrialStatus.RULED_OUT and self.reason == SKIPPED

    @property
    def was_cut_short(self) -> bool:
        """Whether it might have improved, had the search let it go on."""
        return not self.status.is_finished or self.status is TrialStatus.PRUNED

    @property
    def was_stopped_by_user(self) -> bool:
        return self.status is TrialStatus.STOPPED and self.detail == STOPPED_BY_USER

    @property
    def runs(self) -> list["TrialState"]:
        """What workers train of it."""
        return self.members or [self]

    @property
    def model_run(self) -> "TrialState":
        """The run whose model stands for it."""
        return self.runs[0]

    @property
    def best(self) -> Evaluated | None:
        return self.improvements[-1] if self.improvements else None

    @property
    def best_epoch(self) -> int | None:
        return self._best.at

    @property
    def usable(self) -> bool:
        """Whether it can win."""
        return self.best is not None and not self.status.is_failed and not self.has_open_error

    @property
    def test_metrics(self) -> dict[str, float]:
        return self.test.metrics if self.test else {}

    @property
    def command_line(self) -> str | None:
        """Of a trial that is a command: the latest, as it may hold the horizon."""
        lines = [logged.tags[COMMAND_TAG] for logged in self.logged if COMMAND_TAG in logged.tags]
        return lines[-1] if lines else None

    @property
    def best_checkpoint(self) -> str | None:
        for name, saved in self.checkpoints.items():
            if self.best and saved.step == self.best.step and not name.endswith("_partial"):
                return name
        # A retry on other hardware can find another best than the evaluation that was recorded first.
        return self.marked_best if self.marked_best in self.checkpoints else None

    @property
    def has_lost_weights(self) -> bool:
        """Whether what it had stored was removed, and it has not been trained as far again."""
        return self.lost_step is not None or self.has_lost_files

    @property
    def kept_epochs(self) -> int:
        """Those that it need not train again to go on."""
        return max((saved.epoch for saved in self.checkpoints.values()), default=0)

    def needs_training(self, horizon: int) -> bool:
        if self.status is TrialStatus.COMPLETED:
            return self.epochs < horizon
        return not self.status.is_finished

    def needs_training_or_retry(self, horizon: int) -> bool:
        return self.needs_training(horizon) or self.status is TrialStatus.ERROR

    def resumable_from(self) -> list[str]:
        """Checkpoints, the most advanced first."""
        in_order = sorted(self.checkpoints, key=lambda name: self.checkpoints[name].progress)
        return in_order[::-1]

    def is_new(self, evaluation: Evaluated) -> bool:
        """Of an evaluation that a retry repeats, the first recorded stands."""
        return not self.evaluations or evaluation.epoch > self.epochs

    def all_metrics(self, evaluation: Evaluated) -> dict[str, float]:
        """One of `evaluations` holds a tensor's norm only if that is the sweep's metric. This adds the others."""
        norms = self.weight_norms.get(evaluation.epoch)
        return evaluation.metrics | (norms.as_metrics() if norms else {})

    def add_evaluation(self, evaluation: Evaluated, goal: Goal) -> None:
        metric = str(goal.metric)
        counts = goal.counts(evaluation.metrics)
        others, norms = split_norms(evaluation.metrics, keep=metric)
        evaluation = replace(evaluation, metrics=others)
        if norms.names:
            self.weight_norms[evaluation.epoch] = norms
        self.evaluations.append(evaluation)
        self.has_open_error = False
        value = evaluation.metrics.get(metric, math.nan)
        if not counts:
            self.excluded_epochs.add(evaluation.epoch)
        elif self._best.update(goal.sign * value, evaluation.epoch):
            self.improvements.append(evaluation)
            self.best_value = value
            self.retrained_best = None

    def apply(self, event: TrialEvent) -> None:
        if status := status_after(event):
            self.status = status
            self.updated = event.time
        if isinstance(event, LogEvent):
            self.log.append(event)
        match event:
            case TrialStarted():
                self.until = event.until
                self.reason = None
                self.detail = ""
                self.traceback = None
            case TrialPaused():
                self.reason = None
                self.detail = event.detail
            case TrialEnded():
                self.reason = event.reason
                self.detail = event.detail
                self.traceback = event.traceback
                self.bad_input = event.bad_input
                if self.status.is_finished and self.status is not TrialStatus.PRUNED:
                    self.has_open_error = self.status is TrialStatus.ERROR
            case WorkerLost():
                self.worker_failures += 1
            case ModelBuilt():
                self.parameters = event.parameters
                self.params = event.params
            case CheckpointSaved():
                self.checkpoints[event.name] = event
                self.last_checkpoint = event.last
                self.marked_best = event.best
                self.worker_failures = 0
                if self.lost_step is not None and event.step >= self.lost_step:
                    self.lost_step = None
            case CheckpointsRemoved():
                self._remove_checkpoints(event.names)
            case Retrained() if self.best and event.step == self.best.step:
                self.retrained_best = event
            case FilesMeasured():
                self.file_bytes = event.bytes
                self.has_lost_files = event.removed
            case TaskLogged():
                self.logged.append(event)
                self.updated = event.time
            case WinnerTested():
                self.test = event

    def _remove_checkpoints(self, names: list[str]) -> None:
        steps = [self.checkpoints.pop(name).step for name in names if name in self.checkpoints]
        if self.last_checkpoint not in self.checkpoints:
            self.last_checkpoint = None
        if steps and self.evaluations and not self.checkpoints:
            self.lost_step = max(self.lost_step or 0, min(max(steps), self.evaluations[-1].step))
