"""A few batches of a sweep's middle configuration, to catch mistakes and to estimate the cost."""

import time
from dataclasses import dataclass

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.sweep import Sweep
from latebloom.config.validation import check
from latebloom.training.callbacks.base import Callback
from latebloom.training.evaluation_schedule import scheduled_evaluations
from latebloom.training.events import Step
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer
from latebloom.worker.task_loading import locate_task
from latebloom.worker.task_validation import validate_task

_BATCHES = 3


@dataclass(frozen=True)
class DryRun:
    device: str
    parameters: int
    samples: dict[str, int]
    metrics: dict[str, float]
    steps: int  # in a whole trial
    trial_seconds: float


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


def dry_run(sweep: Sweep) -> DryRun:
    reference = locate_task(sweep.task, sweep.task_args, sweep._folder)
    validate_task(reference, [sweep.configuration(point)["params"] for point in sweep.probes()])
    given = sweep.configuration(sweep.space.middle())
    whole = check(LoopSettings, given["loop"], "loop")
    caps = dict.fromkeys(("val", "full_train", "test"), _BATCHES)
    short = {**given["loop"], "steps_per_epoch": _BATCHES, "max_batches": caps, "eval_at_start": False}
    torch.set_num_threads(max(int(sweep.resources.cpus), 1))
    context = DistributedContext("cuda" if sweep.resources.gpus and torch.cuda.is_available() else "cpu")
    learner = Learner(reference.build(), given["params"], check(LoopSettings, short, "loop"), context)
    stopwatch = _Stopwatch()
    evaluations = [evaluation for evaluation in Trainer(learner, sweep.goal, [stopwatch]).run(1) if evaluation]
    loaders = {split: loader for split in ("train", "val", "test") if (loader := learner.loader(split)) is not None}

    steps = whole.epochs * (whole.steps_per_epoch or len(loaders["train"]))
    seconds = steps * stopwatch.fastest["train"]
    for phase, split in (("val", "val"), ("full_train", "train")):
        if phase in stopwatch.fastest:
            batches = len(loaders[split].resized(whole.eval_batch_size))
            batches = min(batches, getattr(whole.max_batches, phase) or batches)
            seconds += len(scheduled_evaluations(whole)) * batches * stopwatch.fastest[phase]
    fraction = min((whole.max_steps or steps) / steps, 1)
    return DryRun(
        device=context.device.type,
        parameters=sum(parameter.numel() for parameter in learner.model.parameters()),
        samples={split: len(loader.dataset) for split, loader in loaders.items()},
        metrics=evaluations[-1].metrics if evaluations else {},
        steps=round(steps * fraction),
        trial_seconds=min(seconds * fraction, whole.max_seconds or seconds),
    )
