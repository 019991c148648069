"""One rank of a warm worker: it keeps the task alive and carries out commands, trial after trial."""

import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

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
    RecordedTask,
    TaskLogged,
    WarningRaised,
    WinnerTested,
)
from latebloom.storage.outages import StorageFailed, on_storage_wait
from latebloom.storage.store import Store
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.checkpoints import (
    Checkpointer,
    Written,
    deserialize,
    load_checkpoint,
    serialize,
)
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.events import Ending, Evaluation
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer
from latebloom.training.weights import load_weights
from latebloom.worker.code_history import VERSION, has_no_file
from latebloom.worker.export import export_model
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.process_state import ProcessState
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
from latebloom.worker.sources import version_of
from latebloom.worker.task_loading import TaskRef, users_traceback
from latebloom.worker.task_log import TaskLog
from latebloom.worker.task_versions import EarlierVersions, TaskVersion

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5


@dataclass
class _OpenTrial:
    name: str
    trainer: Trainer
    checkpointer: Checkpointer | None = None  # None where the caller stores the checkpoints
    logged_until: tuple[int, int] | None = None  # What the task logs up to this position, the record has already.

    @property
    def position(self) -> tuple[int, int]:
        return self.trainer.state.step, self.trainer.state.evaluated_epoch


class Worker:
    """Every rank gets every command. Rank 0 reports; any rank reports its own failure."""

    def __init__(
        self,
        reference: TaskRef,
        context: DistributedContext,
        send: Callable[[Message], None],
        stop: threading.Event,
        captures_mlflow: bool = True,
    ) -> None:
        self._reference = reference
        self._context = context
        self._send = send
        self._stop = stop
        self._captures_mlflow = captures_mlflow
        self._present = TaskVersion(None, None, nullcontext())
        self._earlier_versions = EarlierVersions(reference)
        self._until_closed = ExitStack()
        self._until_next_trial = ExitStack()
        self._state_when_built: ProcessState | None = None
        self._log = TaskLog()
        self._logged_when_built: TaskLogged | None = None  # It holds for every trial.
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
            self._build_task()
            # A first optimizer imports much of torch's compiler, which should not count against a first trial.
            torch.optim.SGD([torch.zeros(1)])
            self._state_when_built = ProcessState()
            gc.freeze()  # All this lives as long as the worker, and would make every full collection slow.
        except (Exception, SystemExit) as error:
            self._fail(error, fatal=True)
        else:
            # Never INFO in a worker: Ray Train shows that level of every logger.
            logger.debug("Rank %d built %s on %s.", self._context.rank, self._reference.qualname, self._context.device)
            self._send(Ready())

    def handle(self, command: Command) -> None:
        if isinstance(command, Open):
            self._log = self._new_log(None if command.folder is None else Store(command.folder))
        elif isinstance(command, RunTest):
            self._log = self._new_log(Store(command.checkpoint.rpartition("/")[0]))
        with self._capturing(self._log), on_storage_wait(self._beat):  # Waiting for storage is no hang.
            try:
                self._carry_out(command)
            except (Exception, SystemExit) as error:
                never_opened = isinstance(command, Open) and not command.resume and self._trial is None
                if never_opened and (logged := self._log.take(str(self._last_trial))):
                    self._report(logged)
                self._fail(error, fatal=isinstance(error, StorageFailed))

    def _carry_out(self, command: Command) -> None:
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

    def close(self) -> None:
        """For a process that lives on, perhaps to hold another worker."""
        self._trial = None
        self._present = TaskVersion(None, None, nullcontext())
        self._reads.close()
        self._until_next_trial.close()
        self._until_closed.close()
        gc.unfreeze()

    def _build_task(self) -> None:
        self._until_closed.enter_context(self._reference.recorded_code())
        log = self._new_log(None)
        with self._capturing(log):
            self._reference.task_class()
            # Only now, as the next worker in this process would not import it again.
            self._until_closed.callback(ProcessState().restore)
            task = self._reference.build()
        self._logged_when_built = log.take("")
        sources = self._reference.sources
        self._present = TaskVersion(task, None if sources is None else version_of(sources), nullcontext())

    def _new_log(self, folder: Store | None) -> TaskLog:
        return TaskLog(folder, self._warn) if self._context.rank == 0 else TaskLog()

    def _capturing(self, log: TaskLog | None) -> AbstractContextManager[None]:
        return capture_mlflow(log) if self._captures_mlflow else nullcontext()

    def _report(self, message: Message) -> None:
        if self._context.rank == 0:
            self._send(message)

    def _beat(self) -> None:
        """Sends a heartbeat if one is due."""
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self._report(Heartbeat())

    def _is_interrupted(self) -> bool:
        """The trainer asks this at every batch, which makes it the sign of life too."""
        self._beat()
        return self._stop.is_set()

    def _clear_for(self, trial: str) -> None:
        """Undo what the last trial did to the process."""
        self._last_trial = trial
        self._trial = None
        self._until_next_trial.close()
        if self._state_when_built:
            self._state_when_built.restore()

    def _switch_to(self, earlier: RecordedTask) -> TaskVersion:
        with self._capturing(None):
            version = self._earlier_versions.build(earlier)
        self._until_next_trial.enter_context(version.code)
        return version

    def _build_learner(self, command: Open | RunTest, version: TaskVersion) -> Learner:
        if self._context.device.type == "cuda":
            gc.collect()  # A reference cycle could keep the last trial's model on the GPU.
        settings = check(LoopSettings, command.loop, "loop")
        return Learner(version.task, command.params, settings, self._context, self._warn, self._beat)

    def _warn(self, topic: str, text: str) -> None:
        self._report(WarningRaised(topic=topic, text=text))

    def _report_reads(self, trial: str) -> None:
        reads = ParamsRead(trial=trial, read=self._reads.read(), unread=self._reads.unread())
        if (reads.read or reads.unread) and reads != self._reported_reads:
            self._reported_reads = reads
            self._report(reads)

    def _report_logged(self, trial: _OpenTrial) -> None:
        logged = self._log.take(trial.name)
        if logged and (trial.logged_until is None or trial.position > trial.logged_until):
            self._report(logged)

    def _build_trial(self, command: Open, version: TaskVersion) -> _OpenTrial:
        self._reads.close()
        self._reads = watch_reads(version.task.Params, command.watch)
        trainer = Trainer(self._build_learner(command, version), command.goal, [CsvLog()] if command.csv_log else [])
        trial = _OpenTrial(command.trial, trainer, logged_until=command.last_recorded)
        if command.folder is not None:
            facts = {"trial": trial.name, "params": command.params, "loop": command.loop, VERSION: version.name}
            folder = Store(command.folder)
            trial.checkpointer = Checkpointer(trainer, folder, facts, partial(self._report_saved, trial.name))
        return trial

    def _restore(self, trial: _OpenTrial, command: Open) -> None:
        if trial.checkpointer:
            if damaged := trial.checkpointer.restore(command.resume):
                self._report(CheckpointsDamaged(trial=trial.name, names=damaged))
        elif command.files:
            saved = deserialize(command.files["state.pt"])
            trial.trainer.load_state_dict({**saved, "model": deserialize(command.files["model.pt"])})

    def _restored_trial(self, command: Open) -> _OpenTrial:
        """With the present code or, if an accepted edit has made its checkpoint unfit for that, with the earlier."""
        trial = self._build_trial(command, self._present)
        try:
            self._restore(trial, command)
        except OSError:
            raise
        except Exception as error:
            checkpoints = [Store(f"{command.folder}/{name}") for name in command.resume]
            earlier = self._earlier_versions.find(command.trial, checkpoints)
            if earlier is None:
                raise
            if has_no_file(earlier):
                raise InputError(
                    f"{command.trial} was trained before {earlier.qualname} was edited, and its checkpoint no longer "
                    f"fits. Undo the edit and run with accept_edits to let it go on, or start another sweep.\n{error}"
                ) from None
        else:
            return trial
        self._warn(
            "earlier_code",
            f"The checkpoints of some trials, such as {command.trial}, do not fit the edited task, so they go on with "
            "the code that trained them. To rank only the edited model, start another sweep.",
        )
        self._clear_for(command.trial)
        trial = self._build_trial(command, self._switch_to(earlier))
        self._restore(trial, command)
        return trial

    def _open(self, command: Open) -> None:
        self._clear_for(command.trial)
        trial = self._restored_trial(command)
        trainer = trial.trainer
        learner = trainer.learner
        if command.resume:
            trial.logged_until = max(trial.logged_until or trial.position, trial.position)
        else:
            self._report(_describe_model(trial.name, learner))
        if self._logged_when_built and trial.logged_until is None:
            self._report(replace(self._logged_when_built, trial=trial.name))
        if command.baselines:
            self._report(BaselinesScored(trial=trial.name, metrics=score_baselines(learner, "val")))
        self._trial = trial
        trainer.start(None if command.folder is None else Store(command.folder).path)
        if trial.logged_until:
            self._log.take(trial.name)  # It has logged the same when it was first opened.
        self._reads.read()  # Most tasks have read everything by now, which ends the watching.

    def _report_saved(self, trial: str, written: Written) -> None:
        self._report(CheckpointSaved(trial=trial, **asdict(written)))

    def _advance(self, trial: _OpenTrial, until: int | None) -> None:
        trainer = trial.trainer
        evaluated_before = trainer.state.evaluated_epoch
        for evaluation in trainer.run(until or trainer.learner.settings.epochs, self._is_interrupted):
            self._report_logged(trial)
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
        self._report_logged(trial)
        self._reads.close()
        self._report(Closed(trial=trial.name, ending=ending, passes=_take_passes(trial.trainer)))

    def _send_checkpoint(self, trainer: Trainer) -> None:
        files = {}
        if (saved := trainer.state_dict()) is not None:
            files["model.pt"] = bytes(serialize(saved.pop("model")))
            files["state.pt"] = bytes(serialize(saved))
        self._report(CheckpointFiles(files=files, epoch=trainer.state.epoch, step=trainer.state.step))

    def _test(self, command: RunTest) -> None:
        self._clear_for(command.trial)
        version = self._version_to_test(command)
        with self._capturing(None):  # The trial has logged all this before.
            learner = self._build_learner(command, version)
        metrics = {}
        try:
            if learner.loader("test") is not None:
                metrics = score_checkpoint(learner, Store(command.checkpoint), "test", self._context)
                self._report(BaselinesScored(trial=command.trial, metrics=score_baselines(learner, "test")))
                if logged := self._log.take(command.trial):
                    self._report(_marked_as_test(logged))
        finally:  # Last, as unpickling a copy of the model rebinds its class's methods.
            if command.export_to and self._context.rank == 0:
                with self._capturing(None):
                    self._report(export_model(version.task, command, Store(command.export_to)))
        checkpoint = command.checkpoint.rpartition("/")[2]
        self._report(WinnerTested(trial=command.trial, checkpoint=checkpoint, metrics=metrics))

    def _version_to_test(self, command: RunTest) -> TaskVersion:
        earlier = self._earlier_versions.find(command.trial, [Store(command.checkpoint)])
        if earlier is None:
            return self._present
        if not has_no_file(earlier):
            return self._switch_to(earlier)
        self._warn(
            "tested_with_edits",
            f"{command.trial} was trained before {earlier.qualname} was edited, but is tested and exported with the "
            "edited class, as the record cannot rebuild one from a script or notebook. Keep the task in a file.",
        )
        return self._present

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
            self._report_logged(trial)
        self._send(failed)


def score_checkpoint(
    learner: Learner, checkpoint: Store, split: str, context: DistributedContext | None = None
) -> dict[str, float]:
    manifest, saved = load_checkpoint(checkpoint, weights_only=True, context=context)
    load_weights(learner.model, saved["model"])
    learner.required_loader(split)
    return score_split(learner, split, manifest["epoch"], manifest["step"])


def _marked_as_test(logged: TaskLogged) -> TaskLogged:
    """A task's `evaluate` may log under one name for every split, and the test would then extend a validation curve."""
    metrics = [each if "test" in each.name else each._replace(name=f"test/{each.name}") for each in logged.metrics]
    return replace(logged, metrics=tuple(metrics))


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
