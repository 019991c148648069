"""Trials of an `lb.Task`, which run in latebloom's own loop."""

import gc
import math
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch.nn.parameter import is_lazy

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import watch_reads
from latebloom.config.validation import check
from latebloom.storage.events import (
    BaselinesScored,
    Evaluated,
    ModelBuilt,
    ParamsRead,
    PassSummary,
    TaskLogged,
)
from latebloom.storage.frozen_files import FROZEN
from latebloom.storage.store import Store
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.checkpoint_writer import as_blob
from latebloom.training.checkpoints import Checkpointer, deserialize
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.events import Ending, Evaluation
from latebloom.training.learner import Learner
from latebloom.training.requests import Request
from latebloom.training.trainer import Trainer
from latebloom.training.weight_copies import recommend_saving_frozen_once
from latebloom.training.weights import parameter_count
from latebloom.worker.code_history import VERSION
from latebloom.worker.protocol import CheckpointFiles, CheckpointsDamaged, Closed, Failed, Open, RunTest, Waiting
from latebloom.worker.session import WorkerServices
from latebloom.worker.task_versions import TaskVersion


class TaskSession:
    def __init__(
        self, services: WorkerServices, command: Open, version: TaskVersion, logged_when_built: TaskLogged | None
    ) -> None:
        self.name = command.trial
        self._services = services
        self._command = command
        self._logged_when_built = logged_when_built
        self._logged_until = command.last_recorded  # What the task logs up to this position, the record has already.
        self._reads = watch_reads(version.task.Params, command.watch)
        self._reported_reads: ParamsRead | None = None
        self._has_ended = False
        learner = build_learner(services, command, version)
        self.trainer = Trainer(learner, command.goal, [CsvLog()] if command.csv_log else [])
        self._checkpointer: Checkpointer | None = None  # None where the caller stores the checkpoints
        if command.folder is not None:
            facts = {"trial": self.name, "params": command.params, "loop": command.loop, VERSION: version.name}
            report_saved = partial(services.report_saved, self.name)
            folder = Store(command.folder)
            frozen_folder = folder.parent.parent / FROZEN  # SWEEP/trials/TRIAL
            self._checkpointer = Checkpointer(self.trainer, folder, facts, report_saved, frozen_folder)

    def restore(self) -> None:
        command = self._command
        if self._checkpointer:
            if damaged := self._checkpointer.restore(command.resume):
                self._services.report(CheckpointsDamaged(trial=self.name, names=damaged))
        elif command.files:
            saved = deserialize(command.files["state.pt"])
            self.trainer.load_state_dict({**saved, "model": deserialize(command.files["model.pt"])})

    def start(self) -> None:
        command = self._command
        services = self._services
        trainer = self.trainer
        learner = trainer.learner
        if command.resume:
            self._logged_until = max(self._logged_until or self._position, self._position)
        else:
            size = parameter_count(learner.model)
            services.report(ModelBuilt(trial=self.name, parameters=size, params=learner.described_params))
            if not any(map(is_lazy, learner.model.parameters())):
                command.goal.check_size(size)
        if self._logged_when_built and self._logged_until is None:
            services.report(replace(self._logged_when_built, trial=self.name))
        if command.baselines:
            services.report(BaselinesScored(trial=self.name, metrics=score_baselines(learner, "val")))
        trainer.start(None if command.folder is None else Store(command.folder).path)
        if self._checkpointer:
            recommend_saving_frozen_once(learner)
        if self._logged_until:
            services.log.take(self.name)  # It has logged the same when it was first opened.
        self._reads.read()  # Most tasks have read everything by now, which ends the watching.

    def advance(self, until: int | None) -> Waiting | Closed:
        try:
            next(self.advancing(until))
        except StopIteration as stop:
            return stop.value
        raise AssertionError("only a trainer in a stack makes requests")

    def advancing(self, until: int | None) -> Generator[Request, None, Waiting | Closed]:
        trainer = self.trainer
        evaluated_before = trainer.state.evaluated_epoch
        for evaluation in trainer.run_with_requests(until or trainer.learner.settings.epochs, self._is_interrupted):
            if isinstance(evaluation, Request):
                yield evaluation
                continue
            self._report_logged()
            if evaluation is not None:
                self._services.report(self._evaluated(evaluation))
                if evaluation.epoch:
                    self._report_reads()
            if self._checkpointer:
                self._checkpointer.after(evaluation)
            if until is None and evaluation is not None:
                break
        was_interrupted = until is not None and trainer.state.epoch < until
        if self._checkpointer and (trainer.ending or was_interrupted):
            return self.close(None)
        last_result = None
        if until is None and trainer.state.evaluated_epoch == evaluated_before:
            last_result = _last_result(trainer)
        return Waiting(trial=self.name, epoch=trainer.state.epoch, ending=trainer.ending, last_result=last_result)

    def close(self, ending: Ending | None) -> Closed:
        ending = self.trainer.ending or ending
        if self._checkpointer:
            self._checkpointer.save()
            self._checkpointer.flush()
            self._services.held = self._checkpointer.held
        self._has_ended = True
        self.trainer.close()
        self.trainer.callback_list.call("on_fit_end", ending)
        self._report_logged()
        self._reads.close()
        return Closed(trial=self.name, ending=ending, passes=_take_passes(self.trainer))

    def suspend(self) -> Open:
        """Close it without a word to the controller. Returns the command that opens it where it is now."""
        if not self.trainer.state.step:
            self.abandon(Failed(trial=self.name, detail="it is opened again."))
            return self._command
        self.close(None)
        last = self._checkpointer.last if self._checkpointer else None
        return replace(self._command, resume=(last,) if last else (), baselines=False)

    def abandon(self, failed: Failed) -> Failed:
        self._reads.close()
        self.trainer.close()
        if not self._has_ended:
            with suppress(Exception):
                if self._checkpointer:
                    self._checkpointer.salvage()
            with suppress(Exception):
                self.trainer.callback_list.call("on_fit_end", Ending("error", failed.detail))
            self._report_logged()
        return failed

    def checkpoint_files(self) -> CheckpointFiles:
        state = self.trainer.state
        saved = self.trainer.state_dict()
        files = {}
        if saved is not None:
            files = {"model.pt": as_blob(saved.pop("model")), "state.pt": as_blob(saved)}
        return CheckpointFiles(files=files, epoch=state.epoch, step=state.step)

    @property
    def _position(self) -> tuple[int, int]:
        return self.trainer.state.step, self.trainer.state.evaluated_epoch

    def _is_interrupted(self) -> bool:
        """The trainer asks this at every batch, which makes it the sign of life too."""
        self._services.beat()
        return self._services.stop.is_set()

    def _report_reads(self) -> None:
        reads = ParamsRead(trial=self.name, read=self._reads.read(), unread=self._reads.unread())
        if (reads.read or reads.unread) and reads != self._reported_reads:
            self._reported_reads = reads
            self._services.report(reads)

    def _report_logged(self) -> None:
        logged = self._services.log.take(self.name)
        if logged and (self._logged_until is None or self._position > self._logged_until):
            self._services.report(logged)

    def _evaluated(self, evaluation: Evaluation) -> Evaluated:
        return Evaluated(
            trial=self.name,
            epoch=evaluation.epoch,
            step=evaluation.step,
            samples=evaluation.samples,
            seconds=evaluation.seconds,
            metrics=evaluation.metrics,
            passes=_take_passes(self.trainer),
        )


def build_learner(services: WorkerServices, command: Open | RunTest, version: TaskVersion) -> Learner:
    if services.context.device.type == "cuda" or services.context.is_sharded:
        gc.collect()  # A reference cycle, as FSDP makes, could keep the last trial's model in memory.
    settings = check(LoopSettings, command.loop, "loop")
    return Learner(version.task, command.params, settings, services.context, services.warn, services.beat)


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
