"""One trial in this process, with no Ray and no MLflow."""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..checked import check
from ..differences import differences
from ..errors import InputError
from ..loop import trees
from ..loop.callbacks import Callback
from ..loop.csv_log import CsvLog
from ..loop.evaluation import score_baselines
from ..loop.learner import Learner, load_weights, weights_of
from ..loop.loop import Loop
from ..loop.moments import Ending, Evaluation, Start
from ..loop.progress import Progress
from ..loop.ranks import Ranks
from ..loop.settings import CHANGEABLE, Goal, LoopSettings
from ..loop.statistics import Statistics
from ..loop.task import Task
from ..record.checkpoints import DamagedCheckpoint, read_manifest
from ..record.lease import Lease
from ..record.store import Store
from .keeper import Keeper, Written, load_checkpoint

_POINTERS = "pointers.json"


@dataclass(frozen=True)
class FitResult:
    model: torch.nn.Module  # as training left it, with the averaged weights if there are any
    best_weights: dict[str, torch.Tensor] | None
    best_epoch: int | None
    best_value: float | None
    epochs: int
    reason: str
    detail: str
    metrics: dict[str, float]  # of the last evaluation
    history: list[dict[str, Any]]  # the rows of the Statistics callback; empty without one
    baselines: dict[str, float]


def fit(
    task: Task,
    params: Mapping[str, Any] | None = None,
    *,
    metric: str | None = None,
    mode: Literal["min", "max"] = "min",
    dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | None = None,
    device: str | torch.device | None = None,
    **loop: Any,
) -> FitResult:
    """Train one configuration. `loop` takes the keys of a sweep file's `loop:`, of which `epochs` is required.

    With `dir`, checkpoints go there and the same call resumes. `callbacks` replaces the default ones:
    `Statistics`, `Progress` and, with a local `dir`, `CsvLog`.
    """
    if not isinstance(task, Task):
        raise InputError(f"fit needs an instance of an lb.Task, such as MyTask(), but got {task!r}.")
    settings, goal = check(LoopSettings, loop), check(Goal, {"metric": metric, "mode": mode})
    folder = None if dir is None else Store(dir)
    if callbacks is None:
        callbacks = [Statistics(), Progress(), *([CsvLog()] if folder and folder.path else [])]
    learner = Learner(task, params or {}, settings, Ranks(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    trained = Loop(learner, goal, callbacks)
    if folder is None:
        return _train(trained, None, None, callbacks)
    facts = {"params": dict(params or {}), "loop": settings.model_dump(), "goal": goal.model_dump()}
    with Lease(folder):
        keeper = Keeper(trained, folder, facts, lambda written: _point(folder, written))
        keeper.restore(_resumable(folder, json.loads(json.dumps(facts, default=repr))))
        return _train(trained, folder, keeper, callbacks)


def _train(loop: Loop, folder: Store | None, keeper: Keeper | None, callbacks: Sequence[Callback]) -> FitResult:
    learner, at, best_weights = loop.learner, loop.at, None
    baselines = score_baselines(learner, "val")
    start = Start(at.epoch, at.step, learner.settings.epochs, loop.metric, 0, folder.path if folder else None)
    loop.listeners.tell("on_fit_start", start)
    ending = Ending("error", "an exception ended the trial.")
    try:
        with _deferred_interrupt(keeper is not None) as interrupted:
            for moment in loop.run(learner.settings.epochs, interrupted):
                loop.passes.clear()
                if keeper:
                    keeper.after(moment)
                elif isinstance(moment, Evaluation) and moment.is_best:
                    with loop.evaluated_weights():
                        best_weights = trees.frozen(weights_of(learner.model))
            if keeper:
                keeper.save()
            if loop.ending is None:
                raise KeyboardInterrupt
        ending = loop.ending
    except KeyboardInterrupt:
        ending = Ending("interrupted", f"stopped at step {at.step}." + " The same call resumes." * bool(keeper))
        raise
    finally:
        if keeper:
            keeper.flush()
        loop.listeners.tell("on_fit_end", ending)
    if folder and keeper and keeper.best:
        best_weights = load_checkpoint(folder / keeper.best, weights_only=True)[1]["model"]
    with loop.evaluated_weights():
        final = trees.frozen(weights_of(learner.model))
    load_weights(learner.model, final)
    found = at.best_epoch is not None
    return FitResult(
        model=learner.model.eval(),
        best_weights=best_weights,
        best_epoch=at.best_epoch,
        best_value=at.best * loop.goal.sign if found else None,
        epochs=at.epoch,
        reason=ending.reason,
        detail=ending.detail,
        metrics=at.metrics,
        history=next((callback.rows for callback in callbacks if isinstance(callback, Statistics)), []),
        baselines=baselines,
    )


@contextmanager
def _deferred_interrupt(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Let a first Ctrl-C finish the step, so that what is saved is a state between steps."""
    asked = threading.Event()
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield asked.is_set
        return

    def ask(number: int, frame: Any) -> None:
        asked.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, ask)
    try:
        yield asked.is_set
    finally:
        signal.signal(signal.SIGINT, before)


def _point(folder: Store, written: Written) -> None:
    folder.write(_POINTERS, json.dumps({"best": written.best, "last": written.last}).encode())
    if written.name == written.last:
        for name in folder.names():
            if name.startswith("step_") and name not in (written.best, written.last):
                folder.remove(name)


def _resumable(folder: Store, facts: dict[str, Any]) -> list[str]:
    """The folder's checkpoints, newest first, once they are seen to be of this same trial."""
    found = []
    for name in folder.names():
        if name.startswith(("epoch_", "step_")):
            try:
                manifest = read_manifest(folder / name)
            except DamagedCheckpoint:
                continue
            found.append((manifest["step"], manifest["epoch"], name))
            if changed := differences({key: manifest.get(key) for key in facts}, facts, CHANGEABLE):
                raise InputError(f"{folder} holds another trial: {'; '.join(changed)}. Give fit a new dir.")
            if manifest["epoch"] > facts["loop"]["epochs"]:
                raise InputError(f"{folder} is already at epoch {manifest['epoch']}. Raise epochs, or use a new dir.")
    return [name for *_, name in sorted(found, reverse=True)]
