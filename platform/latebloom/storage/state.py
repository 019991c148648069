"""What is known about a sweep and its trials: the record's events, applied in order."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from latebloom.config.averaging import with_values, without_keys
from latebloom.config.objectives import Criteria
from latebloom.config.space_changes import Placement
from latebloom.errors import InputError, nearest
from latebloom.storage.averaged import AveragedTrial, means
from latebloom.storage.disk_use import DiskUse
from latebloom.storage.events import (
    BaselinesScored,
    CheckpointSaved,
    CheckpointsRemoved,
    EarlierSweepRead,
    Environment,
    Evaluated,
    Event,
    FilesMeasured,
    FindingsUpdated,
    ModelBuilt,
    ModelExported,
    Outcome,
    ParamsRead,
    PauseMeasured,
    Pausing,
    PausingFound,
    RecordedTask,
    Retrained,
    SourcesFound,
    SweepClosed,
    SweepOpened,
    TrialEnded,
    TrialEvent,
    TrialSampled,
    TrialStarted,
    WarningRaised,
    WorkerLost,
)
from latebloom.storage.ladder import ladder_names, refuse_ladder
from latebloom.storage.record_files import FOLDER, RecordReader
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState

MODEL = "model"  # the folder of the winner's exported model
OWN_FILES = "files"  # `trial.folder`, within the trial's folder


@dataclass
class SweepState:
    folder: Store
    id: str = ""  # changes when a sweep without a usable result starts over
    retired: list[str] = field(default_factory=list)  # earlier ids
    sweep: dict[str, Any] = field(default_factory=dict)  # its keys, as last run
    task: RecordedTask = field(default_factory=RecordedTask)
    found_sources: dict[str, str] = field(default_factory=dict)  # beyond those in `task`
    environment: Environment = field(default_factory=Environment)
    status: Literal["new", "running"] | Outcome = "new"
    detail: str = ""
    findings: str | None = None
    pausing: Pausing | None = None  # known once a function or a command has given a result, and None for a task
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    params_read: dict[str, bool] = field(default_factory=dict)  # by dotted key: whether any trial has read it
    earlier: dict[str, EarlierSweepRead] = field(default_factory=dict)  # by source
    spaces: dict[int, dict[str, Any]] = field(default_factory=dict)  # `sweep`, by the trials before its space began
    created: float = 0.0
    opened: float = 0.0  # when its latest run began
    updated: float = 0.0
    trials: dict[str, TrialState] = field(default_factory=dict)  # those that workers train, so members for a mean
    averaged: dict[str, AveragedTrial] = field(default_factory=dict)
    baselines: dict[str, float] | None = None
    scored_baselines: dict[int, dict[str, float]] = field(default_factory=dict)  # by `place_among_members`
    last_export: ModelExported | None = None
    search_seconds: float = 0.0  # of wall time from each run's first trial on, without confirmation
    worker_seconds: float = 0.0
    epochs_trained: int = 0
    disk_use: DiskUse = field(default_factory=DiskUse)
    pause_cost: PauseMeasured | None = None
    _searching_since: float | None = None
    _goal: tuple[dict[str, Any], Criteria] | None = None  # with the `sweep` that it was read from
    _placement: Placement | None = None  # once the space has changed

    @property
    def name(self) -> str:
        return self.sweep["name"]

    @property
    def metric(self) -> str:
        return self.sweep["metric"]

    @property
    def sign(self) -> int:
        """Multiplies the metric so that lower is better."""
        return 1 if self.sweep["mode"] == "min" else -1

    @property
    def goal(self) -> Criteria:
        if self._goal is None or self._goal[0] is not self.sweep:
            self._goal = self.sweep, Criteria.of(self.sweep)
        return self._goal[1]

    @property
    def searched_trials(self) -> list[TrialState]:
        """One for each configuration."""
        return [trial for trial in (self.averaged or self.trials).values() if not trial.rerun_of]

    @property
    def reruns(self) -> list[TrialState]:
        return [trial for trial in (self.averaged or self.trials).values() if trial.rerun_of]

    @property
    def training(self) -> list[TrialState]:
        """The runs that workers are training now."""
        return [run for run in self.trials.values() if run.status is TrialStatus.RUNNING and not run.is_being_saved]

    @property
    def trials_and_means(self) -> list[TrialState]:
        return [*self.averaged.values(), *self.trials.values()]

    def find(self, name: str) -> TrialState | None:
        return self.trials.get(name) or self.averaged.get(name)

    def whole(self, name: str) -> TrialState:
        """The trial of that name or, for a member, the mean that it belongs to."""
        trial = self.averaged.get(name) or self.trials[name]
        return self.averaged[trial.member_of] if trial.member_of else trial

    def place_among_members(self, run: str) -> int:
        """0 without averaging."""
        return [each.name for each in self.whole(run).runs].index(run)

    def trial_folder(self, trial: str) -> Store:
        return self.folder / f"trials/{trial}"

    def has_raised_horizon(self, trial: TrialState) -> bool:
        return trial.loop.get("epochs", math.inf) < self.sweep["loop"]["epochs"]

    def checkpoint_path(self, trial: TrialState, name: str | None) -> str | None:
        if name is None:
            return None
        run = trial.model_run
        return run.checkpoints[name].path or f"{self.folder}/trials/{run.name}/{name}"

    def was_exported(self, trial: TrialState) -> bool:
        """Whether the last export, successful or not, was of this trial's best checkpoint."""
        export = self.last_export
        run = trial.model_run
        return export is not None and export.trial == run.name and export.checkpoint == run.best_checkpoint

    def model_path(self, trial: TrialState) -> str | None:
        if self.last_export is None or self.last_export.problem or not self.was_exported(trial):
            return None
        return f"{self.folder}/{MODEL}" if self.sweep["tracking"]["model"] else None

    def seconds_searched(self, now: float) -> float:
        if self._searching_since is None:
            return self.search_seconds
        return self.search_seconds + max(now - self._searching_since, 0)

    def mark_driver_dead(self) -> None:
        """Show a sweep whose record says running as interrupted. The record itself stays as it is."""
        self.status = "interrupted"
        for trial in self.trials.values():
            if trial.status.is_active:
                trial.apply(
                    TrialEnded(
                        time=trial.updated, trial=trial.name, reason="interrupted", detail="the search was killed."
                    )
                )
        for mean in self.averaged.values():
            mean.follow_members(self.goal)

    def apply(self, event: Event) -> None:
        """Takes any stored event as it is. The journal checks status changes before they are stored."""
        self.updated = event.time
        match event:
            case Evaluated():
                self._add_evaluation(self.trials[event.trial], event)
            case SweepOpened():
                self._open(event)
            case SweepClosed():
                self._close(event)
            case FindingsUpdated():
                self.findings = event.findings
            case EarlierSweepRead():
                self.earlier[event.source] = event
            case SourcesFound():
                self.found_sources |= event.sources
            case PausingFound():
                self.pausing = event.pausing
            case PauseMeasured():
                self.pause_cost = event
            case CheckpointSaved() | CheckpointsRemoved() | FilesMeasured():
                self._count_bytes(self.trials[event.trial], event)
                self.trials[event.trial].apply(event)
            case Retrained():
                self._add_retraining(self.trials[event.trial], event)
            case WarningRaised():
                self.warnings[event.topic] = event.text
            case ParamsRead():
                self.params_read = dict.fromkeys(event.unread, False) | self.params_read
                self.params_read |= dict.fromkeys(event.read, True)
            case TrialEnded() | WorkerLost():
                self._count_worker_time(self.trials[event.trial], event.seconds)
                self.trials[event.trial].apply(event)
            case BaselinesScored():
                self._add_baselines(event)
            case ModelExported():
                self.last_export = event
            case TrialSampled():
                self._add_trial(event)
            case TrialStarted():
                self._count_search_time(self.trials[event.trial], event.time)
                self.trials[event.trial].apply(event)
            case TrialEvent():
                self.trials[event.trial].apply(event)
        run = self.trials.get(event.trial) if self.averaged and isinstance(event, TrialEvent) else None
        if run and run.member_of:
            self.averaged[run.member_of].follow_members(self.goal)
        if self._placement and isinstance(event, TrialSampled | ModelBuilt):
            whole = self.whole(event.trial)
            for trial in (whole, *whole.members):
                trial.point = self._placement.whole_point(trial)

    def _open(self, event: SweepOpened) -> None:
        if event.id != self.id:
            self._start_over(event)
        has_changed = any(event.sweep.get(key) != self.sweep.get(key) for key in ("params", "loop"))
        if self.trials and (has_changed or self._placement):
            self._placement = Placement.in_recorded(event.sweep, self.searched_trials)
            for trial in self.trials_and_means:
                trial.point = self._placement.whole_point(trial)
        if has_changed or not self.spaces:
            self.spaces[len(self.searched_trials)] = event.sweep
        self.opened = event.time
        self.sweep = event.sweep
        self.task = event.task
        self.environment = event.environment
        self.status = "running"
        self.detail = ""
        self._searching_since = None

    def _start_over(self, event: SweepOpened) -> None:
        if self.id:
            self.retired.append(self.id)
        self.id = event.id
        self.created = event.time
        self.trials = {}
        self.averaged = {}
        self._placement = None
        self.spaces = {}
        self.pausing = None
        self.found_sources = {}
        self.warnings = {}
        self.params_read = {}
        self.earlier = {}
        self.baselines = None
        self.scored_baselines = {}
        self.last_export = None
        self.search_seconds = 0.0
        self.worker_seconds = 0.0
        self.epochs_trained = 0
        self.disk_use = DiskUse()
        self.pause_cost = None

    def _close(self, event: SweepClosed) -> None:
        self.status = event.status
        self.detail = event.detail
        self.findings = event.findings
        for name, why in event.paused.items():
            self.trials[name].detail = why
        for mean in self.averaged.values():
            mean.follow_members(self.goal)

    def _add_baselines(self, event: BaselinesScored) -> None:
        """Each fold has its own, and they are averaged as the trials are."""
        place = self.place_among_members(event.trial) if self.averaged else 0
        self.scored_baselines[place] = self.scored_baselines.get(place, {}) | event.metrics
        if not self.averaged or len(self.scored_baselines) == len(self.whole(event.trial).members):
            self.baselines = means(list(self.scored_baselines.values()))

    def _add_trial(self, event: TrialSampled) -> None:
        if not event.members:
            self.trials[event.trial] = TrialState.sampled(event)
            return
        mean = self.averaged[event.trial] = AveragedTrial.sampled(event)
        for number, values in enumerate(event.members, 1):
            configuration = with_values({"params": event.params, "loop": event.loop}, values)
            own = replace(event, trial=f"{event.trial}-m{number}", point=event.point | values, **configuration)
            member = self.trials[own.trial] = TrialState.sampled(own)
            member.member_of = mean.name
            mean.members.append(member)
        shared = without_keys({"params": event.params, "loop": event.loop}, event.members[0])
        mean.params = mean.given_params = shared["params"]
        mean.loop = shared["loop"]

    def _count_search_time(self, trial: TrialState, now: float) -> None:
        if not trial.rerun_of:
            self.search_seconds = self.seconds_searched(now)
            self._searching_since = now

    def _count_worker_time(self, trial: TrialState, seconds: float) -> None:
        if not trial.rerun_of:
            self.worker_seconds += seconds * self.sweep["resources"]["workers"]

    def _count_bytes(self, trial: TrialState, event: CheckpointSaved | CheckpointsRemoved | FilesMeasured) -> None:
        if isinstance(event, FilesMeasured):
            self.disk_use.change(trial.name, event.bytes - trial.file_bytes)
            return
        gone = {event.name} if isinstance(event, CheckpointSaved) else set(event.names)  # A retry replaces one.
        for name in gone & trial.checkpoints.keys():
            self.disk_use.remove(trial.checkpoints[name])
        if isinstance(event, CheckpointSaved):
            self.disk_use.add(event)

    def _add_retraining(self, trial: TrialState, event: Retrained) -> None:
        trial.apply(event)
        if trial.status.is_active and not trial.rerun_of:  # A finalist's model is made again outside the budget.
            self._count_search_time(trial, event.time)
            self._count_worker_time(trial, event.seconds)
            self.epochs_trained += event.epochs

    def _add_evaluation(self, trial: TrialState, event: Evaluated) -> None:
        self._count_search_time(trial, event.time)
        trial.updated = event.time
        if not trial.is_new(event):
            return
        self._count_worker_time(trial, event.seconds)
        if not trial.rerun_of:
            self.epochs_trained += event.epoch - trial.epochs + event.repeated
        trial.add_evaluation(event, self.goal.for_member() if trial.member_of else self.goal)


def fold(reader: RecordReader, state: SweepState | None = None) -> SweepState:
    """Apply the events that the reader has not yet returned."""
    state = state or SweepState(reader.folder)
    for event in reader.read():
        state.apply(event)
    return state


def sweep_names(root: Store) -> list[str]:
    return [name for name in root.names() if root.names(f"{name}/{FOLDER}")]


def read_state(root: Store, name: str) -> SweepState:
    """The sweep of that name in a results folder."""
    state = fold(RecordReader(root / name))
    if not state.id:
        refuse_ladder(root / name)
        known = [*sweep_names(root), *ladder_names(root)]
        hint = nearest(name, known) if known else "Give --dir the folder that it was run with."
        raise InputError(f'there is no sweep "{name}" in {root}. {hint}')
    return state
