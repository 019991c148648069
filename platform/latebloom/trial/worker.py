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

from ..checked import check
from ..errors import InputError, UnreportedMetric
from ..loop.csv_log import CsvLog
from ..loop.evaluation import Evaluator, evaluate_split, score_baselines
from ..loop.learner import Learner, load_weights
from ..loop.loop import Loop
from ..loop.moments import Ending, Start
from ..loop.ranks import Ranks
from ..loop.settings import LoopSettings
from ..record.store import Store
from .export import package
from .keeper import Keeper, StorageFailed, deserialised, load_checkpoint, serialised
from .orders import Advance, Close, Export, Open, Order, Report, Test
from .reference import TaskRef, users_traceback

_PULSE_SECONDS = 0.5


class Worker:
    """Every rank gets every order. Rank 0 reports; any rank reports its own failure."""

    def __init__(self, reference: TaskRef, ranks: Ranks, emit: Callable[[Report], None], stop: threading.Event) -> None:
        self._reference, self._ranks, self._emit, self._stop = reference, ranks, emit, stop
        self._task: Any = None
        self._trial: str | None = None
        self._loop: Loop | None = None
        self._keeper: Keeper | None = None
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

    def obey(self, order: Order) -> None:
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
        if not self._ranks.rank:
            self._emit({"kind": kind, "trial": trial or self._trial, **facts})

    def _interrupted(self) -> bool:
        """The loop asks this at every batch, which makes it the sign of life too."""
        if (now := time.monotonic()) >= self._next_pulse:
            self._next_pulse = now + _PULSE_SECONDS
            self._report("pulse")
        return self._stop.is_set()

    def _open(self, order: Open) -> None:
        self._trial, self._loop, self._keeper = order.trial, None, None
        if self._ranks.device.type == "cuda":
            gc.collect()  # A reference cycle could keep the last trial's model on the GPU.
        learner = Learner(self._task, order.params, check(LoopSettings, order.loop, "loop"), self._ranks)
        loop = Loop(learner, order.goal, [CsvLog()] if order.csv_log else [])
        folder = None if order.folder is None else Store(order.folder)
        if folder:
            facts = {"trial": order.trial, "params": order.params, "loop": order.loop}
            self._keeper = Keeper(loop, folder, facts, lambda done: self._report("saved", order.trial, **asdict(done)))
            if damaged := self._keeper.restore(order.resume):
                self._report("damaged", names=damaged)
        elif order.files:
            loop.load_state_dict(
                {**deserialised(order.files["state.pt"]), "model": deserialised(order.files["model.pt"])}
            )
        if not order.resume:
            hp = learner.hp
            params = dict.copy(hp) if isinstance(hp, dict) else hp.model_dump(mode="json")
            size = sum(parameter.numel() for parameter in learner.model.parameters())
            self._report("built", parameters=size, params=json.loads(json.dumps(params, default=str)))
        if order.baselines:
            self._report("baselines", metrics=score_baselines(learner, "val"))
        self._loop, at = loop, loop.at
        local = folder.path if folder else None
        start = Start(at.epoch, at.step, learner.settings.epochs, loop.metric, self._ranks.rank, local)
        loop.listeners.tell("on_fit_start", start)

    def _advance(self, loop: Loop, until: int | None) -> None:
        before = loop.at.evaluated_epoch
        for moment in loop.run(until or loop.learner.settings.epochs, self._interrupted):
            if moment is not None:
                facts = {key: getattr(moment, key) for key in ("epoch", "step", "samples", "seconds", "metrics")}
                self._report("evaluated", **facts, passes=_passes(loop))
            if self._keeper:
                self._keeper.after(moment)
            if until is None and moment is not None:
                break
        if self._keeper and (loop.ending or (until and loop.at.epoch < until)):
            self._close(loop, None)
        else:
            standing = _standing(loop) if until is None and loop.at.evaluated_epoch == before else None
            self._report("waiting", epoch=loop.at.epoch, ending=loop.ending and asdict(loop.ending), standing=standing)

    def _close(self, loop: Loop, ending: Ending | None) -> None:
        ending = loop.ending or ending
        if self._keeper:
            self._keeper.save()
            self._keeper.flush()
        self._loop = self._keeper = None
        loop.listeners.tell("on_fit_end", ending)
        self._report("closed", ending=ending and asdict(ending), passes=_passes(loop))

    def _export(self, loop: Loop) -> None:
        state, files = loop.state_dict(), None
        if state is not None:
            files = {"model.pt": bytes(serialised(state.pop("model"))), "state.pt": bytes(serialised(state))}
        self._report("exported", files=files, epoch=loop.at.epoch, step=loop.at.step)

    def _test(self, order: Test) -> None:
        self._trial, self._loop, self._keeper = order.trial, None, None
        learner = Learner(self._task, order.params, check(LoopSettings, order.loop, "loop"), self._ranks)
        metrics = {}
        try:
            if learner.feed("test") is not None:
                checkpoint = Store(order.checkpoint)
                metrics = score_checkpoint(learner, checkpoint, "test", lambda: self._interrupted() and False)
                self._report("baselines", metrics=score_baselines(learner, "test"))
        finally:  # Last, as unpickling a copy of the model rebinds its class's methods.
            if order.model and not self._ranks.rank:
                self._report("packaged", **package(self._task, order, Store(order.model)))
        self._report("tested", checkpoint=order.checkpoint.rpartition("/")[2], metrics=metrics)

    def _fail(self, error: BaseException, fatal: bool) -> None:
        loop, keeper, self._loop, self._keeper = self._loop, self._keeper, None, None
        explained = isinstance(error, InputError | StorageFailed)
        out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        detail = str(error) if explained else f"{type(error).__name__}: {error}"
        detail = ("out of memory. " * out_of_memory + detail)[:2000]
        with suppress(Exception):
            if keeper:
                keeper.flush()
        with suppress(Exception):
            if loop:
                loop.listeners.tell("on_fit_end", Ending("error", detail))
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
    learner.required_feed(split)
    return evaluate_split(Evaluator(learner, manifest["epoch"], manifest["step"], interrupted=interrupted), split, [])


def _standing(loop: Loop) -> dict[str, float]:
    """A result for a trial that ended between evaluations: the last one's, or all NaN if it diverged."""
    at, learner = loop.at, loop.learner
    diverged, metrics = loop.ending is not None and loop.ending.reason == "diverged", dict(at.metrics)
    if not metrics:
        metrics = {"train/loss": math.nan}
        for split in ("val", "train"):
            if learner.feed(split) is not None:
                metrics |= evaluate_split(Evaluator(learner), split, [])
    place = {"epoch": at.epoch + diverged, "step": at.step, "samples": at.samples, "seconds": 0.0}
    return (dict.fromkeys(metrics, math.nan) if diverged else metrics) | place


def _passes(loop: Loop) -> list[list[Any]]:
    """The passes since the last report, as [phase, first epoch, last epoch, steps, reason], alike ones merged."""
    merged: list[list[Any]] = []
    for done in loop.passes:
        if merged and merged[-1][0] == done.phase and merged[-1][3:] == [done.steps, done.reason]:
            merged[-1][2] = done.epoch
        else:
            merged.append([done.phase, done.epoch, done.epoch, done.steps, done.reason])
    loop.passes.clear()
    return merged
