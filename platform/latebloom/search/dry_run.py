"""A few batches of a sweep's middle configuration, to catch mistakes and to estimate the cost."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import watch_reads
from latebloom.config.space import Dimension, Point
from latebloom.config.sweep import Sweep
from latebloom.config.validation import check
from latebloom.errors import Skip
from latebloom.results.warnings import remedy_for, unread_warning
from latebloom.training.callbacks.base import Callback
from latebloom.training.data.lengths import Sizes
from latebloom.training.data.ray_data import is_ray_dataset
from latebloom.training.data.source import BatchSource
from latebloom.training.data.streaming import StreamingSource
from latebloom.training.evaluation_schedule import scheduled_evaluations
from latebloom.training.events import Step
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.task import Task
from latebloom.training.trainer import Trainer
from latebloom.training.weight_copies import recommend_saving_frozen_once
from latebloom.training.weights import parameter_count
from latebloom.worker.task_loading import TaskRef, locate_code
from latebloom.worker.task_validation import Demands, validate_task

_BATCHES = 3
_PROBING_SECONDS = 20.0  # for trying other values, to see that they change something


@dataclass(frozen=True)
class DryRun:
    device: str
    parameters: int
    samples: dict[str, int]
    unfinished: set[str]  # the streams that have more samples than were counted
    metrics: dict[str, float]
    steps: int  # in a whole trial
    step_seconds: float
    trial_seconds: float
    may_never_end: bool  # whether a pass that nothing limits had not ended
    warnings: list[str]


class _Stopwatch(Callback):
    """The fastest batch of each phase: the first pays for warming up."""

    def __init__(self) -> None:
        self.fastest: dict[str, float] = {}
        self._begun = 0.0

    def on_batch_start(self, phase: str) -> None:
        self._begun = time.perf_counter()

    def on_batch_end(self, step: Step) -> None:
        seconds = time.perf_counter() - self._begun
        self.fastest[step.phase] = min(seconds, self.fastest.get(step.phase, seconds))


@dataclass(frozen=True)
class _FirstBatches:
    learner: Learner
    metrics: dict[str, float]
    outcome: str  # differs if anything about the training does


def _first_batches(
    sweep: Sweep, task: Task, point: Point, warnings: dict[str, str], stopwatch: _Stopwatch
) -> _FirstBatches:
    given = sweep.configuration(point)
    caps = dict.fromkeys(("val", "full_train", "test"), _BATCHES)
    short = {**given["loop"], "steps_per_epoch": _BATCHES, "max_batches": caps, "eval_at_start": False}
    fits_a_gpu = sweep.resources.gpus and not sweep.resources.is_sharded
    context = DistributedContext("cuda" if fits_a_gpu and torch.cuda.is_available() else "cpu")
    learner = Learner(task, given["params"], check(LoopSettings, short, "loop"), context, warnings.__setitem__)
    trainer = Trainer(learner, sweep.goal, [stopwatch])
    with closing(trainer):
        trainer.start(None)
        evaluations = [evaluation for evaluation in trainer.run(1) if evaluation]
    metrics = evaluations[-1].metrics if evaluations else {}
    results = {name: value for name, value in metrics.items() if name != "steps_per_second"}
    optimization = (trainer.state_dict() or {}).get("optimization")  # A scheduler's settings may act only later.
    return _FirstBatches(learner, metrics, repr([results, optimization]))


def _another_value(dimension: Dimension, value: Any) -> Any:
    top = dimension.distribution.at(1)
    return dimension.distribution.at(0) if top == value else top


def _without_effect(
    sweep: Sweep, task: Task, middle: Point, keys: list[str], outcome: str, warnings: dict[str, str]
) -> list[str]:
    """Those of the keys for which another value trains just as the middle one does. It tries as many as are quick."""
    with closing(watch_reads(task.Params, keys)) as reads:
        task.callbacks(task.hp)
        keys = reads.unread()  # A callback may well act later.
    deadline = time.monotonic() + _PROBING_SECONDS
    found = []
    for dimension in sweep.space.dimensions:
        if dimension.key not in keys or time.monotonic() > deadline:
            continue
        point = sweep.space.middle(middle | {dimension.key: _another_value(dimension, middle[dimension.key])})
        try:
            if point != middle and _first_batches(sweep, task, point, warnings, _Stopwatch()).outcome == outcome:
                found.append(dimension.key)
        except Skip:
            continue
        except Exception as error:
            warnings[f"fails/{dimension.key}"] = (
                f"With {dimension.key} at {point[dimension.key]!r:.80}, the task fails: {error!r:.200}. "
                "Such trials end as errors, and the others go on."
            )
    return found


def _member_warnings(sweep: Sweep, task: Task, middle: Point, outcome: str) -> dict[str, str]:
    """The first run has been tried. For each averaged key, this tries its last value."""
    warnings: dict[str, str] = {}
    for key, value in sweep.members[-1].items() if sweep.members else ():
        try:
            tried = _first_batches(sweep, task, middle | {key: value}, warnings, _Stopwatch())
        except Skip:
            continue
        except Exception as error:
            warnings[f"fails/{key}"] = (
                f"With {key} at {value!r:.80}, the task fails: {error!r:.200}. Then no trial has a mean."
            )
            continue
        if value != sweep.members[0][key] and tried.outcome == outcome:
            remedy = "To vary the seed, average over loop.seed." if key.endswith("seed") else "Make the task use it."
            warnings[f"useless/{key}"] = f"{key} is averaged over, but has no effect on the first batches. {remedy}"
    return warnings


def _as_in_a_trial(source: BatchSource, sweep: Sweep) -> BatchSource:
    """Here one process reads what the ranks would, and they cannot use the length of a stream that they split."""
    is_split = isinstance(source, StreamingSource) and getattr(source.dataset, "sharded_by_rank", False)
    return replace(source, length=None, sharded_by_rank=True) if is_split and sweep.resources.workers > 1 else source


def _stream_warnings(source: StreamingSource, sweep: Sweep) -> dict[str, str]:
    warnings = {}
    if not source.begins_alike():
        outcome = "a paused trial differs from one that was never paused"
        if source.split != "train":
            outcome = "evaluations may score different samples"
        if sweep.resources.workers > 1 and not source.sharded_by_rank:
            outcome = "several ranks cannot divide it, and every trial fails"
        warnings[f"stream_changes/{source.split}"] = (
            f"{source.name} gives other samples when it is read again, so {outcome}. "
            "Seed its generators, and sort its files."
        )
    if is_ray_dataset(source.dataset) and sweep.search.concurrency is None:
        warnings["ray_data"] = (
            "Ray Data's tasks need CPUs, and by default trials take as many as there are, and then fail. "
            "Set search.concurrency so that some stay free."
        )
    return warnings


def validated(sweep: Sweep) -> TaskRef:
    reference = locate_code(sweep)
    examples = [sweep.configuration(point)["params"] for point in sweep.probes()]
    return replace(reference, sources=validate_task(reference, examples, Demands.of(sweep)))


def dry_run(sweep: Sweep, reference: TaskRef | None = None, point: Point | None = None) -> DryRun:
    reference = reference or validated(sweep)
    middle = sweep.space.middle(point)
    whole = check(LoopSettings, sweep.configuration(middle)["loop"], "loop")
    torch.set_num_threads(max(int(sweep.resources.cpus), 1))
    task = reference.build()
    warnings: dict[str, str] = {}
    stopwatch = _Stopwatch()
    begun = time.monotonic()
    with closing(watch_reads(task.Params, [key for key in middle if key.startswith("params.")])) as reads:
        tried = _first_batches(sweep, task, middle, warnings, stopwatch)
        read, unread = reads.read(), reads.unread()
    for key in unread:
        warnings[f"useless/{key}"] = unread_warning(key, "in its first batches")
    if tried.metrics and time.monotonic() - begun < _PROBING_SECONDS:
        for key in _without_effect(sweep, task, middle, read, tried.outcome, warnings):
            warnings[f"useless/{key}"] = (
                f"{key} has no effect on the first {_BATCHES} batches: another value gives the same results to the "
                f"last digit. That is in order if it acts later. Otherwise: {remedy_for(key)}"
            )
    if tried.metrics:
        warnings |= _member_warnings(sweep, task, middle, tried.outcome)
    learner = tried.learner
    recommend_saving_frozen_once(learner)
    task.hp = learner.hp
    loaders = {split: loader for split in ("train", "val", "test") if (loader := learner.loader(split)) is not None}
    loaders = {split: _as_in_a_trial(loader, sweep) for split, loader in loaders.items()}
    for loader in loaders.values():
        if isinstance(loader, StreamingSource):
            warnings |= _stream_warnings(loader, sweep)

    sizes = Sizes(task, whole, loaders, warnings.__setitem__)
    steps = whole.epochs * sizes.batches["train"]
    seconds = steps * stopwatch.fastest["train"]
    for phase in ("val", "full_train"):
        if phase in stopwatch.fastest and phase in sizes.batches:
            seconds += len(scheduled_evaluations(whole)) * sizes.batches[phase] * stopwatch.fastest[phase]
    fraction = min((whole.max_steps or steps) / steps, 1)
    return DryRun(
        device=learner.context.device.type,
        parameters=parameter_count(learner.model),
        samples=sizes.samples,
        unfinished=sizes.unfinished,
        metrics=tried.metrics,
        steps=round(steps * fraction),
        step_seconds=stopwatch.fastest["train"],
        trial_seconds=min(seconds * fraction, whole.max_seconds or seconds),
        may_never_end=sizes.may_never_end,
        warnings=list(warnings.values()),
    )
