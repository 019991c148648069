"""One rank of a warm worker: it keeps the task alive and carries out orders, trial after trial."""

import gc
import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.validation import check
from latebloom.errors import InputError, UnreportedMetric
from latebloom.storage.store import Store
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.checkpoints import Checkpointer, StorageFailed, deserialize, load_checkpoint, serialize
from latebloom.training.evaluation import Evaluator, evaluate_split, score_baselines
from latebloom.training.events import Ending, Start
from latebloom.training.learner import Learner, load_weights
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer
from latebloom.worker.export import package
from latebloom.worker.protocol import Advance, Close, Command, Export, Message, Open, Test
from latebloom.worker.task_loading import TaskRef, users_traceback

_PULSE_SECONDS = 0.5


class Worker:
    """Every rank gets every order. Rank 0 reports; any rank reports its own failure."""

    def __init__(
        self, reference: TaskRef, context: DistributedContext, emit: Callable[[Message], None], stop: threading.Event
    ) -> None:
        self._reference, self._context, self._emit, self._stop = reference, context, emit, stop
        self._task: Any = None
        self._trial: str | None = None
        self._loop: Trainer | None = None
        self._checkpointer: Checkpointer | None = None
        self._next_pulse = 0.0

    def prepare(self, threads: int | None, storage_problem: Callable[[], str | None] | None = None) -> None:
        try:
            if storage_problem and (problem := storage_problem()):
                raise InputError(problem)
            if threads:
                torch.set_num_threads(threads)
            if os.path.isdir(self._reference.home):
                os.chdir(self._reference.home)
            self._task = self._reference.build()
            # A first optimizer imports much of torch's compiler, which should not count against a first trial.
            torch.optim.SGD([torch.zeros(1)])
            gc.freeze()  # All this lives as long as the worker, and would make every full collection slow.
        except (Exception, SystemExit) as error:
            self._fail(error, fatal=True)
        else:
            self._emit({"kind": "ready"})

    def obey(self, order: Command) -> None:
        try:
            if isinstance(order, Open):
                self._open(order)
            elif isinstance(order, Test):
                self._test(order)
            elif self._loop is None:
                return  # The trial failed before this order arrived.
            elif isinstance(order, Advance):
                self._advance(self._loop, order.until)
            elif isinstance(order, Close):
                self._close(self._loop, order.ending)
            elif isinstance(order, Export):
                self._export(self._loop)
        except (Exception, SystemExit) as error:
            self._fail(error, fatal=isinstance(error, UnreportedMetric | StorageFailed))

    def _report(self, kind: str, trial: str | None = None, **facts: Any) -> None:
        if not self._context.rank:
            self._emit({"kind": kind, "trial": trial or self._trial, **facts})

    def _interrupted(self) -> bool:
        """The loop asks this at every batch, which makes it the sign of life too."""
        if (now := time.monotonic()) >= self._next_pulse:
            self._next_pulse = now + _PULSE_SECONDS
            self._report("pulse")
        return self._stop.is_set()

    def _open(self, order: Open) -> None:
        self._trial, self._loop, self._checkpointer = order.trial, None, None
        if self._context.device.type == "cuda":
            gc.collect()  # A reference cycle could keep the last trial's model on the GPU.
        learner = Learner(self._task, order.params, check(LoopSettings, order.loop, "loop"), self._context)
        loop = Trainer(learner, order.goal, [CsvLog()] if order.csv_log else [])
        folder = None if order.folder is None else Store(order.folder)
        if folder:
            facts = {"trial": order.trial, "params": order.params, "loop": order.loop}
            self._checkpointer = Checkpointer(
                loop, folder, facts, lambda done: self._report("saved", order.trial, **asdict(done))
            )
            if damaged := self._checkpointer.restore(order.resume):
                self._report("damaged", names=damaged)
        elif order.files:
            loop.load_state_dict(
                {**deserialize(order.files["state.pt"]), "model": deserialize(order.files["model.pt"])}
            )
        if not order.resume:
            hp = learner.hp
            params = dict.copy(hp) if isinstance(hp, dict) else hp.model_dump(mode="json")
            size = sum(parameter.numel() for parameter in learner.model.parameters())
            self._report("built", parameters=size, params=json.loads(json.dumps(params, default=str)))
        if order.baselines:
            self._report("baselines", metrics=score_baselines(learner, "val"))
        self._loop, at = loop, loop.state
        local = folder.path if folder else None
        start = Start(at.epoch, at.step, learner.settings.epochs, loop.metric, self._context.rank, local)
        loop.callback_list.call("on_fit_start", start)

    def _advance(self, loop: Trainer, until: int | None) -> None:
        before = loop.state.evaluated_epoch
        for event in loop.run(until or loop.learner.settings.epochs, self._interrupted):
            if event is not None:
                facts = {key: getattr(event, key) for key in ("epoch", "step", "samples", "seconds", "metrics")}
                self._report("evaluated", **facts, passes=_passes(loop))
            if self._checkpointer:
                self._checkpointer.after(event)
            if until is None and event is not None:
                break
        if self._checkpointer and (loop.ending or (until and loop.state.epoch < until)):
            self._close(loop, None)
        else:
            standing = _standing(loop) if until is None and loop.state.evaluated_epoch == before else None
            self._report(
                "waiting", epoch=loop.state.epoch, ending=loop.ending and asdict(loop.ending), standing=standing
            )

    def _close(self, loop: Trainer, ending: Ending | None) -> None:
        ending = loop.ending or ending
        if self._checkpointer:
            self._checkpointer.save()
            self._checkpointer.flush()
        self._loop = self._checkpointer = None
        loop.callback_list.call("on_fit_end", ending)
        self._report("closed", ending=ending and asdict(ending), passes=_passes(loop))

    def _export(self, loop: Trainer) -> None:
        state, files = loop.state_dict(), None
        if state is not None:
            files = {"model.pt": bytes(serialize(state.pop("model"))), "state.pt": bytes(serialize(state))}
        self._report("exported", files=files, epoch=loop.state.epoch, step=loop.state.step)

    def _test(self, order: Test) -> None:
        self._trial, self._loop, self._checkpointer = order.trial, None, None
        learner = Learner(self._task, order.params, check(LoopSettings, order.loop, "loop"), self._context)
        metrics = {}
        try:
            if learner.loader("test") is not None:
                checkpoint = Store(order.checkpoint)
                metrics = score_checkpoint(learner, checkpoint, "test", lambda: self._interrupted() and False)
                self._report("baselines", metrics=score_baselines(learner, "test"))
        finally:  # Last, as unpickling a copy of the model rebinds its class's methods.
            if order.model and not self._context.rank:
                self._report("packaged", **package(self._task, order, Store(order.model)))
        self._report("tested", checkpoint=order.checkpoint.rpartition("/")[2], metrics=metrics)

    def _fail(self, error: BaseException, fatal: bool) -> None:
        loop, checkpointer, self._loop, self._checkpointer = self._loop, self._checkpointer, None, None
        explained = isinstance(error, InputError | StorageFailed)
        out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        detail = str(error) if explained else f"{type(error).__name__}: {error}"
        detail = ("out of memory. " * out_of_memory + detail)[:2000]
        with suppress(Exception):
            if checkpointer:
                checkpointer.flush()
        with suppress(Exception):
            if loop:
                loop.callback_list.call("on_fit_end", Ending("error", detail))
        self._emit(
            {
                "kind": "failed",
                "trial": self._trial,
                "detail": detail,
                "traceback": None if explained else users_traceback(error)[-20_000:],
                "bad_input": isinstance(error, InputError),
                "fatal": fatal,
                "out_of_memory": out_of_memory,
                "spoilt": isinstance(error, torch.AcceleratorError),  # Every later CUDA call here would fail too.
                "lost_peer": isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error),
            }
        )


def score_checkpoint(
    learner: Learner, checkpoint: Store, split: str, interrupted: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    manifest, state = load_checkpoint(checkpoint, weights_only=True)
    load_weights(learner.model, state["model"])
    learner.required_loader(split)
    return evaluate_split(Evaluator(learner, manifest["epoch"], manifest["step"], interrupted=interrupted), split, [])


def _standing(loop: Trainer) -> dict[str, float]:
    """A result for a trial that ended between evaluations: the last one's, or all NaN if it diverged."""
    at, learner = loop.state, loop.learner
    diverged, metrics = loop.ending is not None and loop.ending.reason == "diverged", dict(at.metrics)
    if not metrics:
        metrics = {"train/loss": math.nan}
        for split in ("val", "train"):
            if learner.loader(split) is not None:
                metrics |= evaluate_split(Evaluator(learner), split, [])
    place = {"epoch": at.epoch + diverged, "step": at.step, "samples": at.samples, "seconds": 0.0}
    return (dict.fromkeys(metrics, math.nan) if diverged else metrics) | place


def _passes(loop: Trainer) -> list[list[Any]]:
    """The passes since the last report, as [phase, first epoch, last epoch, steps, reason], alike ones merged."""
    merged: list[list[Any]] = []
    for done in loop.passes:
        if merged and merged[-1][0] == done.phase and merged[-1][3:] == [done.steps, done.reason]:
            merged[-1][2] = done.epoch
        else:
            merged.append([done.phase, done.epoch, done.epoch, done.steps, done.reason])
    loop.passes.clear()
    return merged
