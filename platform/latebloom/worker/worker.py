"""One rank of a warm worker: it keeps the task alive and carries out commands, trial after trial."""

import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import watch_reads
from latebloom.config.validation import check
from latebloom.errors import InputError
from latebloom.storage.events import (
    BaselinesScored,
    CheckpointSaved,
    Evaluated,
    ModelBuilt,
    ParamsRead,
    PassSummary,
    WarningRaised,
    WinnerTested,
)
from latebloom.storage.store import Store
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.checkpoints import (
    Checkpointer,
    StorageFailed,
    Written,
    deserialize,
    load_checkpoint,
    serialize,
)
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.events import Ending, Evaluation, Start
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer
from latebloom.training.weights import load_weights
from latebloom.worker.export import export_model
from latebloom.worker.protocol import (
    Advance,
    CheckpointFiles,
    CheckpointsDamaged,
    Close,
    Closed,
    Command,
    Failed,
    GetCheckpoint,
    Heartbeat,
    Message,
    Open,
    Ready,
    RunTest,
    Waiting,
)
from latebloom.worker.task_loading import TaskRef, users_traceback

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5


@dataclass
class _OpenTrial:
    name: str
    trainer: Trainer
    checkpointer: Checkpointer | None = None  # None where the caller stores the checkpoints


class Worker:
    """Every rank gets every command. Rank 0 reports; any rank reports its own failure."""

    def __init__(
        self, reference: TaskRef, context: DistributedContext, send: Callable[[Message], None], stop: threading.Event
    ) -> None:
        self._reference = reference
        self._context = context
        self._send = send
        self._stop = stop
        self._task: Any = None
        self._last_trial: str | None = None  # the one that an error is charged to
        self._trial: _OpenTrial | None = None
        self._next_heartbeat = 0.0
        self._reads = watch_reads(None, ())
        self._reported_reads: ParamsRead | None = None

    def prepare(self, cpus: float, storage_problem: Callable[[], str | None] | None = None) -> None:
        try:
            if storage_problem and (problem := storage_problem()):
                raise InputError(problem)
            torch.set_num_threads(max(int(cpus), 1))
            if os.path.isdir(self._reference.home):
                os.chdir(self._reference.home)
            self._send(Heartbeat())  # From here on, silence is a constructor that hangs.
            self._task = self._reference.build()
            # A first optimizer imports much of torch's compiler, which should not count against a first trial.
            torch.optim.SGD([torch.zeros(1)])
            gc.freeze()  # All this lives as long as the worker, and would make every full collection slow.
        except (Exception, SystemExit) as error:
            self._fail(error, fatal=True)
        else:
            # Never INFO in a worker: Ray Train shows that level of every logger.
            logger.debug("Rank %d built %s on %s.", self._context.rank, self._reference.qualname, self._context.device)
            self._send(Ready())

    def handle(self, command: Command) -> None:
        try:
            if isinstance(command, Open):
                self._open(command)
            elif isinstance(command, RunTest):
                self._test(command)
            elif self._trial is None:
                return  # The trial failed before this command arrived.
            elif isinstance(command, Advance):
                self._advance(self._trial, command.until)
            elif isinstance(command, Close):
                self._close(self._trial, command.ending)
            elif isinstance(command, GetCheckpoint):
                self._send_checkpoint(self._trial.trainer)
        except (Exception, SystemExit) as error:
            self._fail(error, fatal=isinstance(error, StorageFailed))

    def _report(self, message: Message) -> None:
        if self._context.rank == 0:
            self._send(message)

    def _beat(self) -> bool:
        """Sends a heartbeat if one is due. Returns False, so that it can stand in for `_is_interrupted`."""
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self._report(Heartbeat())
        return False

    def _is_interrupted(self) -> bool:
        """The trainer asks this at every batch, which makes it the sign of life too."""
        self._beat()
        return self._stop.is_set()

    def _build_learner(self, command: Open | RunTest) -> Learner:
        self._last_trial = command.trial
        self._trial = None
        if self._context.device.type == "cuda":
            gc.collect()  # A reference cycle could keep the last trial's model on the GPU.
        settings = check(LoopSettings, command.loop, "loop")
        return Learner(self._task, command.params, settings, self._context, self._warn)

    def _warn(self, topic: str, text: str) -> None:
        self._report(WarningRaised(topic=topic, text=text))

    def _report_reads(self, trial: str) -> None:
        reads = ParamsRead(trial=trial, read=self._reads.read(), unread=self._reads.unread())
        if (reads.read or reads.unread) and reads != self._reported_reads:
            self._reported_reads = reads
            self._report(reads)

    def _open(self, command: Open) -> None:
        self._reads.close()
        self._reads = watch_reads(self._task.Params, command.watch)
        learner = self._build_learner(command)
        trainer = Trainer(learner, command.goal, [CsvLog()] if command.csv_log else [])
        trial = _OpenTrial(command.trial, trainer)
        folder = None if command.folder is None else Store(command.folder)
        if folder:
            facts = {"trial": trial.name, "params": command.params, "loop": command.loop}
            trial.checkpointer = Checkpointer(trainer, folder, facts, partial(self._report_saved, trial.name))
            if damaged := trial.checkpointer.restore(command.resume):
                self._report(CheckpointsDamaged(trial=trial.name, names=damaged))
        elif command.files:
            saved = deserialize(command.files["state.pt"])
            trainer.load_state_dict({**saved, "model": deserialize(command.files["model.pt"])})
        if not command.resume:
            self._report(_describe_model(trial.name, learner))
        if command.baselines:
            self._report(BaselinesScored(trial=trial.name, metrics=score_baselines(learner, "val")))
        self._trial = trial
        start = Start(
            epoch=trainer.state.epoch,
            step=trainer.state.step,
            epochs=learner.settings.epochs,
            metric=trainer.metric,
            rank=self._context.rank,
            folder=folder.path if folder else None,
        )
        trainer.callback_list.call("on_fit_start", start)
        self._reads.read()  # Most tasks have read everything by now, which ends the watching.

    def _report_saved(self, trial: str, written: Written) -> None:
        self._report(CheckpointSaved(trial=trial, **asdict(written)))

    def _advance(self, trial: _OpenTrial, until: int | None) -> None:
        trainer = trial.trainer
        evaluated_before = trainer.state.evaluated_epoch
        for evaluation in trainer.run(until or trainer.learner.settings.epochs, self._is_interrupted):
            if evaluation is not None:
                self._report(_evaluated(trial, evaluation))
                if evaluation.epoch:
                    self._report_reads(trial.name)
            if trial.checkpointer:
                trial.checkpointer.after(evaluation)
            if until is None and evaluation is not None:
                break
        interrupted = until is not None and trainer.state.epoch < until
        if trial.checkpointer and (trainer.ending or interrupted):
            self._close(trial, None)
            return
        last_result = None
        if until is None and trainer.state.evaluated_epoch == evaluated_before:
            last_result = _last_result(trainer)
        self._report(
            Waiting(trial=trial.name, epoch=trainer.state.epoch, ending=trainer.ending, last_result=last_result)
        )

    def _close(self, trial: _OpenTrial, ending: Ending | None) -> None:
        ending = trial.trainer.ending or ending
        if trial.checkpointer:
            trial.checkpointer.save()
            trial.checkpointer.flush()
        self._trial = None
        trial.trainer.callback_list.call("on_fit_end", ending)
        self._reads.close()
        self._report(Closed(trial=trial.name, ending=ending, passes=_take_passes(trial.trainer)))

    def _send_checkpoint(self, trainer: Trainer) -> None:
        files = {}
        if (saved := trainer.state_dict()) is not None:
            files["model.pt"] = bytes(serialize(saved.pop("model")))
            files["state.pt"] = bytes(serialize(saved))
        self._report(CheckpointFiles(files=files, epoch=trainer.state.epoch, step=trainer.state.step))

    def _test(self, command: RunTest) -> None:
        learner = self._build_learner(command)
        metrics = {}
        try:
            if learner.loader("test") is not None:
                metrics = score_checkpoint(learner, Store(command.checkpoint), "test", self._beat)
                self._report(BaselinesScored(trial=command.trial, metrics=score_baselines(learner, "test")))
        finally:  # Last, as unpickling a copy of the model rebinds its class's methods.
            if command.export_to and self._context.rank == 0:
                self._report(export_model(self._task, command, Store(command.export_to)))
        checkpoint = command.checkpoint.rpartition("/")[2]
        self._report(WinnerTested(trial=command.trial, checkpoint=checkpoint, metrics=metrics))

    def _fail(self, error: BaseException, fatal: bool) -> None:
        logger.debug("Rank %d failed in %s.", self._context.rank, self._last_trial, exc_info=error)
        failed = _describe_failure(self._last_trial, error, fatal)
        self._reads.close()
        trial, self._trial = self._trial, None
        if trial:
            with suppress(Exception):
                if trial.checkpointer:
                    trial.checkpointer.flush()
            with suppress(Exception):
                trial.trainer.callback_list.call("on_fit_end", Ending("error", failed.detail))
        self._send(failed)


def score_checkpoint(
    learner: Learner, checkpoint: Store, split: str, interrupted: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    manifest, saved = load_checkpoint(checkpoint, weights_only=True)
    load_weights(learner.model, saved["model"])
    learner.required_loader(split)
    return score_split(learner, split, manifest["epoch"], manifest["step"], interrupted=interrupted)


def _describe_model(trial: str, learner: Learner) -> ModelBuilt:
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    return ModelBuilt(trial=trial, parameters=size, params=learner.described_params)


def _describe_failure(trial: str | None, error: BaseException, fatal: bool) -> Failed:
    explained = isinstance(error, InputError | StorageFailed)
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    detail = str(error) if explained else f"{type(error).__name__}: {error}"
    if out_of_memory:
        detail = f"out of memory. {detail}"
    return Failed(
        trial=trial,
        detail=detail[:2000],
        traceback=None if explained else users_traceback(error)[-20_000:],
        bad_input=isinstance(error, InputError),
        fatal=fatal,
        out_of_memory=out_of_memory,
        device_failed=isinstance(error, torch.AcceleratorError),
        lost_peer=isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error),
    )


def _evaluated(trial: _OpenTrial, evaluation: Evaluation) -> Evaluated:
    return Evaluated(
        trial=trial.name,
        epoch=evaluation.epoch,
        step=evaluation.step,
        samples=evaluation.samples,
        seconds=evaluation.seconds,
        metrics=evaluation.metrics,
        passes=_take_passes(trial.trainer),
    )


def _last_result(trainer: Trainer) -> dict[str, float]:
    """A result for a trial that ended between evaluations: the last one's, or all NaN if it diverged."""
    state = trainer.state
    metrics = dict(state.metrics)
    if not metrics:
        metrics = {"train/loss": math.nan}
        for split in ("val", "train"):
            if trainer.learner.loader(split) is not None:
                metrics |= score_split(trainer.learner, split)
    epoch = state.epoch
    if trainer.ending is not None and trainer.ending.reason == "diverged":
        metrics = dict.fromkeys(metrics, math.nan)
        epoch += 1
    return {**metrics, "epoch": epoch, "step": state.step, "samples": state.samples, "seconds": 0.0}


def _take_passes(trainer: Trainer) -> tuple[PassSummary, ...]:
    """The passes since the last message, with alike ones in a row merged."""
    merged: list[PassSummary] = []
    for done in trainer.passes:
        last = merged[-1] if merged else None
        if last and (last.phase, last.steps, last.reason) == (done.phase, done.steps, done.reason):
            merged[-1] = last._replace(last_epoch=done.epoch)
        else:
            merged.append(PassSummary(done.phase, done.epoch, done.epoch, done.steps, done.reason))
    trainer.passes.clear()
    return tuple(merged)
