"""What is known about a sweep: its events, folded."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from latebloom.errors import InputError, nearest
from latebloom.storage.record_files import FOLDER, Event, Reader
from latebloom.storage.store import Store

FAILURES = ("error", "diverged")
MODEL = "model"  # the folder of the winner's MLflow model


@dataclass
class TrialState:
    name: str
    point: dict[str, Any]  # the searched values, by dotted key
    params: dict[str, Any]
    loop: dict[str, Any]
    origin: str  # sampler, first or confirm
    confirms: str | None  # the finalist that this reruns on a fresh seed
    created: float
    updated: float
    state: Literal["running", "paused", "ended"] = "running"
    reason: str | None = None
    detail: str = ""  # why it ended, or why it is paused
    traceback: str | None = None
    until: int = 0  # the end of its latest piece
    losses: int = 0  # of its worker or node, since its last checkpoint
    parameters: int | None = None  # of its model
    evaluations: list[Event] = field(default_factory=list)
    best: Event | None = None  # the first evaluation with the best finite value
    best_value: float | None = None
    checkpoints: dict[str, Event] = field(default_factory=dict)
    last_checkpoint: str | None = None
    marked_best: str | None = None  # the worker's word on it
    test: Event | None = None
    log: list[Event] = field(default_factory=list)  # everything but evaluations and checkpoints

    @property
    def epochs(self) -> int:
        return self.evaluations[-1]["epoch"] if self.evaluations else 0

    @property
    def usable(self) -> bool:
        return self.best is not None and self.reason not in FAILURES

    @property
    def best_checkpoint(self) -> str | None:
        for name, saved in self.checkpoints.items():
            if self.best and saved["step"] == self.best["step"] and not name.endswith("_partial"):
                return name
        # A retry on other hardware can find another best than the evaluation that was recorded first.
        return self.marked_best if self.marked_best in self.checkpoints else None

    def resumable_from(self) -> list[str]:
        """Checkpoints, the most advanced first."""
        return sorted(self.checkpoints, key=lambda name: (self.checkpoints[name]["step"], "partial" not in name))[::-1]


@dataclass
class SweepState:
    folder: Store
    id: str = ""  # changes when a sweep without a usable result starts over
    retired: list[str] = field(default_factory=list)  # earlier ids
    sweep: dict[str, Any] = field(default_factory=dict)  # as last run
    task: dict[str, Any] = field(default_factory=dict)  # how to import it, and its source
    environment: dict[str, Any] = field(default_factory=dict)
    status: str = "new"  # running, finished, interrupted or failed
    detail: str = ""
    findings: str | None = None
    created: float = 0.0
    updated: float = 0.0
    trials: dict[str, TrialState] = field(default_factory=dict)
    baselines: dict[str, float] | None = None
    packaged: Event | None = None  # the last export of a winner, with its `problem` if it failed
    search_seconds: float = 0.0  # of wall time from each run's first trial on, without confirmation
    worker_seconds: float = 0.0
    epochs_trained: int = 0
    _searching_since: float | None = None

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

    def trial_folder(self, trial: str) -> Store:
        return self.folder / f"trials/{trial}"

    def checkpoint_path(self, trial: TrialState, name: str | None) -> str | None:
        if name is None:
            return None
        # A user's own Tuner keeps checkpoints where it likes.
        return trial.checkpoints[name].get("path") or f"{self.folder}/trials/{trial.name}/{name}"

    def was_packaged(self, trial: TrialState) -> bool:
        """Whether the last export, successful or not, was of this trial's best checkpoint."""
        last = self.packaged
        return last is not None and (last["trial"], last["checkpoint"]) == (trial.name, trial.best_checkpoint)

    def model_path(self, trial: TrialState) -> str | None:
        whole = self.packaged and not self.packaged["problem"] and self.was_packaged(trial)
        return f"{self.folder}/{MODEL}" if whole and self.sweep["tracking"]["model"] else None

    def seconds_searched(self, now: float) -> float:
        return self.search_seconds + (0 if self._searching_since is None else max(now - self._searching_since, 0))

    def apply(self, event: Event) -> None:
        kind, self.updated = event["kind"], event["time"]
        if kind == "opened":
            self._open(event)
        elif kind == "closed":
            self.status, self.detail, self.findings = event["status"], event["detail"], event["findings"]
            for name, why in event["paused"].items():
                self.trials[name].detail = why
        elif kind == "learnt":
            self.findings = event["findings"]
        elif kind == "baselines":
            self.baselines = {**(self.baselines or {}), **event["metrics"]}
        elif kind == "packaged":
            self.packaged = event
        elif kind == "sampled":
            facts = (event[key] for key in ("trial", "point", "params", "loop", "origin", "confirms", "time", "time"))
            self.trials[event["trial"]] = TrialState(*facts)
        else:
            self._advance(self.trials[event["trial"]], event)

    def _open(self, event: Event) -> None:
        if event["id"] != self.id:
            self.retired += [self.id] * bool(self.id)
            self.id, self.created, self.trials, self.baselines = event["id"], event["time"], {}, None
            self.search_seconds = self.worker_seconds = self.epochs_trained = 0
            self.packaged = None
        self.sweep, self.task, self.environment = event["sweep"], event["task"], event["environment"]
        self.status, self.detail, self._searching_since = "running", "", None

    def _advance(self, trial: TrialState, event: Event) -> None:
        kind = event["kind"]
        if kind in ("started", "evaluated") and not trial.confirms:
            self.search_seconds, self._searching_since = self.seconds_searched(event["time"]), event["time"]
        if kind in ("started", "evaluated", "paused", "ended"):
            trial.updated = event["time"]
        if kind == "evaluated":
            self._evaluated(trial, event)
        elif kind == "saved":
            trial.checkpoints[event["name"]] = event
            trial.last_checkpoint, trial.marked_best, trial.losses = event["last"], event["best"], 0
        elif kind == "removed":
            for name in event["names"]:
                trial.checkpoints.pop(name, None)
            if trial.last_checkpoint not in trial.checkpoints:
                trial.last_checkpoint = None
        elif kind == "built":
            trial.parameters, trial.params = event["parameters"], event["params"]
        elif kind == "tested":
            trial.test = event
        else:
            trial.log.append(event)
            if kind == "started":
                trial.state, trial.reason, trial.detail, trial.until = "running", None, "", event["until"]
                trial.traceback = None
            elif kind == "paused":
                trial.state, trial.reason, trial.detail = "paused", None, event["detail"]
            elif kind == "ended":
                trial.state, trial.reason, trial.detail = "ended", event["reason"], event["detail"]
                trial.traceback = event.get("traceback")
            elif kind == "lost":
                trial.losses += 1

    def is_new(self, evaluated: Event) -> bool:
        """Of an evaluation that a retry repeats, the first recorded stands."""
        trial = self.trials[evaluated["trial"]]
        return not trial.evaluations or evaluated["epoch"] > trial.epochs

    def _evaluated(self, trial: TrialState, event: Event) -> None:
        if not self.is_new(event):
            return
        if not trial.confirms:
            self.worker_seconds += event["seconds"] * self.sweep["resources"]["workers"]
            self.epochs_trained += event["epoch"] - trial.epochs
        trial.evaluations.append(event)
        value = event["metrics"].get(self.metric, math.nan)
        if math.isfinite(value) and (trial.best_value is None or self.sign * value < self.sign * trial.best_value):
            trial.best, trial.best_value = event, value


def fold(reader: Reader, state: SweepState | None = None) -> SweepState:
    """Apply what the reader has not yet returned."""
    state = state or SweepState(reader.folder)
    for event in reader.read():
        state.apply(event)
    return state


def sweep_names(root: Store) -> list[str]:
    return [name for name in root.names() if root.names(f"{name}/{FOLDER}")]


def read_state(root: Store, name: str) -> SweepState:
    """The sweep of that name in a results folder."""
    state = fold(Reader(root / name))
    if not state.id:
        known = sweep_names(root)
        hint = nearest(name, known) if known else "Give --dir the folder that it was run with."
        raise InputError(f'there is no sweep "{name}" in {root}. {hint}')
    return state
