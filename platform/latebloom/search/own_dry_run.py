"""The first epochs of a function or a command, in its middle configuration, straight through and with a pause."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from latebloom.config.space import Point
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError, SearchError, Skip
from latebloom.results.warnings import short_curve_warning, unread_warning
from latebloom.search.failures import unreported
from latebloom.storage.events import (
    CheckpointSaved,
    Evaluated,
    ModelBuilt,
    ParamsRead,
    Pausing,
    PausingFound,
    WarningRaised,
)
from latebloom.worker.protocol import Advance, Close, Closed, Command, Failed, Open, Ready, Waiting, WorkerDied
from latebloom.worker.python_state import PythonState
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import ThreadWorker

_PATIENCE_SECONDS = 60.0  # for the first result, unless the sweep sets search.timeout
_PROBING_SECONDS = 15.0  # A first epoch that takes longer is not trained again to try a pause.
_GRACE_SECONDS = 20.0  # for the worker to say where the code hangs


@dataclass
class OwnDryRun:
    evaluations: list[Evaluated] = field(default_factory=list)
    pausing: Pausing = "none"
    warnings: dict[str, str] = field(default_factory=dict)
    survives_a_pause: bool | None = None  # None if that was not tried


class _FirstEpochs:
    def __init__(self, sweep: Sweep, worker: ThreadWorker, folder: str, point: Point) -> None:
        self._point = point
        self.found = OwnDryRun()
        self._sweep = sweep
        self._worker = worker
        self._folder = folder
        self._timeout = sweep.search.timeout if "timeout" in sweep.search.model_fields_set else _PATIENCE_SECONDS
        self._evaluations: list[Evaluated] = []
        self._last_checkpoint: str | None = None
        self._parameters: int | None = None
        self._unread: list[str] = []
        self._has_ended = False

    def run(self) -> None:
        self._wait(math.inf)
        self._open("straight")
        self._train_to(1)
        is_quick = self._evaluations[0].seconds < _PROBING_SECONDS
        if is_quick:
            self._train_to(self._evaluations[0].epoch + 1)
        self._close()
        self.found.evaluations = self._evaluations
        reported = {name for evaluation in self._evaluations for name in evaluation.metrics}
        for name in self._sweep.goal.also_needs:
            if name not in reported:
                self.found.warnings[f"unreported/{name}"] = f"So far, {unreported(name, self._sweep.metric, reported)}"
        for key in self._unread:
            self.found.warnings[f"useless/{key}"] = unread_warning(key, "in its first epochs", is_task=False)
        if is_quick and len(self._evaluations) > 1 and self.found.pausing == "checkpoint":
            self._try_a_pause()

    def _try_a_pause(self) -> None:
        metric = self._sweep.metric
        straight = [evaluation.metrics[metric] for evaluation in self._evaluations]
        self._evaluations = []
        self._last_checkpoint = None
        for _ in straight:
            self._open("paused")
            self._train_to(self._evaluations[-1].epoch + 1 if self._evaluations else 1)
            self._close()
        paused = [evaluation.metrics[metric] for evaluation in self._evaluations]
        if paused[0] != straight[0]:
            self.found.warnings["unrepeatable"] = (
                f"Two runs of one trial gave {metric} {straight[0]!r} and {paused[0]!r}, so it is not known whether a "
                "pause changes it. Build the model anew for each trial, and seed your own generators with trial.seed."
            )
        elif repr(paused) != repr(straight):
            self.found.warnings["pause"] = (
                f"A pause changes the trial: its next {metric} was {paused[-1]!r}, against {straight[-1]!r} without "
                "one. Pass trial.epochs all that changes from epoch to epoch, with your own counters in a dict. With a "
                "Trainer, put that in its checkpoint."
            )
        else:
            self.found.survives_a_pause = True

    def _open(self, name: str) -> None:
        sweep = self._sweep
        middle = self._point
        self._has_ended = False
        opening = Open(
            trial="t0000",
            **sweep.configuration(middle),
            goal=sweep.goal,
            folder=os.path.join(self._folder, name),
            resume=(self._last_checkpoint,) if self._last_checkpoint else (),
            watch=tuple(key for key in middle if key.startswith("params.")),
            curve=tuple((each.epoch, each.metrics[sweep.metric]) for each in self._evaluations),
            parameters=self._parameters,
            timeout=self._timeout,
        )
        self._worker.send(opening)

    def _train_to(self, epoch: int) -> None:
        self._command(Advance(epoch))

    def _close(self) -> None:
        self._command(Close())

    def _command(self, command: Command) -> None:
        if not self._has_ended:
            self._worker.send(command)
            self._wait(self._timeout + _GRACE_SECONDS)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        is_answered = False
        while not is_answered:
            if time.monotonic() > deadline:
                raise SearchError(
                    f"the code has given no result in {seconds:g} s. If it is only slow, set search.timeout to how "
                    "long `check` may wait."
                )
            for message in self._worker.receive(0.5):
                self._take(message)
                is_answered |= isinstance(message, Ready | Waiting | Closed)

    def _take(self, message: object) -> None:
        match message:
            case Evaluated():
                self._evaluations.append(message)
            case CheckpointSaved():
                self._last_checkpoint = message.last
            case ModelBuilt():
                self._parameters = message.parameters
            case PausingFound():
                self.found.pausing = message.pausing
            case WarningRaised():
                self.found.warnings[message.topic] = message.text
            case ParamsRead():
                self._unread = message.unread
            case Closed():
                self._has_ended = True
                if message.ending and message.ending.reason == "finished":
                    self._warn_of_short_curve()
            case Failed() if message.ruled_out:
                raise Skip(message.detail)
            case Failed() if message.bad_input:
                raise InputError(message.traceback or message.detail)
            case Failed():
                raise SearchError(f"the middle configuration failed.\n{message.traceback or message.detail}")
            case WorkerDied():
                raise SearchError(message.detail)

    def _warn_of_short_curve(self) -> None:
        sweep = self._sweep
        given = self._evaluations[-1].epoch
        self.found.warnings["short"] = short_curve_warning(
            sweep.metric, given, sweep.epochs, sweep.metric in sweep.metrics
        )


def needs_ray_train(sweep: Sweep, sources: dict[str, str]) -> bool:
    """Such a function runs only under a TorchTrainer."""
    uses_it = any("ray.train" in text or "from ray import" in text for text in sources.values())
    return uses_it and sweep.script is None and sweep.resources.workers > 1


def own_dry_run(sweep: Sweep, reference: TaskRef, point: Point | None = None) -> OwnDryRun:
    """Several workers are tried as a process group of one."""
    use_gpu = bool(sweep.resources.gpus) and torch.cuda.is_available()
    is_distributed = sweep.resources.workers > 1
    with ExitStack() as stack:
        stack.enter_context(PythonState())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="latebloom-check-", ignore_cleanup_errors=True))
        if is_distributed:
            stack.enter_context(_process_group_of_one(use_gpu))
        cpus = min(sweep.resources.cpus, os.cpu_count() or 1)
        worker = stack.enter_context(closing(ThreadWorker(reference, cpus, use_gpu, is_distributed=is_distributed)))
        first_epochs = _FirstEpochs(sweep, worker, folder, sweep.space.middle(point))
        first_epochs.run()
    return first_epochs.found


@contextmanager
def _process_group_of_one(use_gpu: bool) -> Iterator[None]:
    destroy = dist.destroy_process_group
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    dist.init_process_group("nccl" if use_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        destroy()
