"""One trial in this process, with no Ray and no MLflow."""

import json
import os
import re
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from latebloom.config.differences import differences
from latebloom.config.loop_settings import CHANGEABLE, Goal, LoopSettings
from latebloom.config.params import Params
from latebloom.config.validation import check
from latebloom.errors import InputError
from latebloom.storage.checkpoints import DamagedCheckpoint, read_manifest
from latebloom.storage.lease import Lease
from latebloom.storage.store import Store
from latebloom.training import rng, trees
from latebloom.training.callbacks.base import Callback
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.callbacks.progress import Progress
from latebloom.training.callbacks.statistics import Statistics
from latebloom.training.checkpoints import Checkpointer, Written, load_checkpoint
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.events import Ending, Evaluation, Start
from latebloom.training.learner import Learner, load_weights, weights_of
from latebloom.training.parallel import DistributedContext
from latebloom.training.task import Task
from latebloom.training.trainer import Trainer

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
    test: dict[str, float]  # of the best weights; empty unless asked for


def fit(
    task: Task,
    params: Mapping[str, Any] | None = None,
    *,
    metric: str | None = None,
    mode: Literal["min", "max"] = "min",
    dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | None = None,
    device: str | torch.device | None = None,
    test: bool = False,
    **loop: Any,
) -> FitResult:
    """Train one configuration. `loop` takes the keys of a sweep file's `loop:`, of which `epochs` is required.

    With `dir`, checkpoints go there and the same call resumes. `callbacks` replaces the default ones:
    `Statistics`, `Progress` and, with a local `dir`, `CsvLog`. `test` scores the best weights on the test split.
    """
    if not isinstance(task, Task):
        raise InputError(f"fit needs an instance of an lb.Task, such as MyTask(), but got {task!r}.")
    if not isinstance(params, Mapping | None):
        raise InputError(f'fit needs params as a dict, such as {{"lr": 1e-3}}, but got {params!r:.80}.')
    for name in loop.keys() & Params.model_fields.keys():
        raise InputError(f'{name} is one of the params. Write fit(task, {{"{name}": {loop[name]!r}}}, ...).')
    settings, goal = check(LoopSettings, loop), check(Goal, {"metric": metric, "mode": mode})
    if metric is None and mode == "max":
        raise InputError('mode="max" would maximise the loss. Name the metric too, such as metric="val/accuracy".')
    if settings.activations and dir is None:
        raise InputError("activations are saved with the checkpoints. Give fit a dir.")
    folder = None if dir is None else Store(dir)
    if callbacks is None:
        callbacks = [Statistics(), Progress(), *([CsvLog()] if folder and folder.path else [])]
    elif isinstance(callbacks, Callback):
        callbacks = [callbacks]
    context = DistributedContext(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # A caller who draws parameters between fits would otherwise draw the same ones after each.
    with rng.fork(device=context.device), torch.enable_grad(), Lease(folder) if folder else nullcontext():
        learner = Learner(task, params or {}, settings, context)
        if test:
            learner.required_loader("test")
        trained, checkpointer = Trainer(learner, goal, callbacks), None
        if folder:
            facts: dict[str, Any] = {"task": learner.name, "params": dict(params or {})}
            facts |= {"loop": settings.model_dump(), "goal": goal.model_dump()}
            facts = json.loads(json.dumps(facts, default=_described))
            checkpointer = Checkpointer(trained, folder, facts, partial(_point, folder))
            for name in checkpointer.restore(_resumable(folder, facts)):
                warnings.warn(f"{folder / name} is damaged, so training resumes from before it.", stacklevel=2)
        baselines = score_baselines(learner, "val")
        ending, best_weights = _train(trained, folder, checkpointer)
        with trained.evaluated_weights():
            final = trees.frozen(weights_of(learner.model))
        tested: dict[str, float] = {}
        if test and best_weights is not None:
            load_weights(learner.model, best_weights)
            tested = score_split(learner, "test", trained.state.best.at or 0)
            baselines |= score_baselines(learner, "test")
        load_weights(learner.model, final)
    at = trained.state
    return FitResult(
        model=learner.model.eval(),
        best_weights=best_weights,
        best_epoch=at.best.at,
        best_value=None if at.best.at is None else at.best.value * goal.sign,
        epochs=at.epoch,
        reason=ending.reason,
        detail=ending.detail,
        metrics=at.metrics,
        history=next((callback.rows for callback in callbacks if isinstance(callback, Statistics)), []),
        baselines=baselines,
        test=tested,
    )


def _train(
    loop: Trainer, folder: Store | None, checkpointer: Checkpointer | None
) -> tuple[Ending, dict[str, torch.Tensor] | None]:
    """Why the trial ended, and its best weights."""
    learner, at, best_weights = loop.learner, loop.state, None
    start = Start(at.epoch, at.step, learner.settings.epochs, loop.metric, 0, folder.path if folder else None)
    loop.callback_list.call("on_fit_start", start)
    ending = Ending("error", "an exception ended the trial.")
    try:
        with _deferred_signals(checkpointer is not None) as interrupted:
            try:
                for event in loop.run(learner.settings.epochs, interrupted):
                    loop.passes.clear()
                    if checkpointer:
                        checkpointer.after(event)
                    elif isinstance(event, Evaluation) and event.is_best:
                        with loop.evaluated_weights():
                            best_weights = trees.frozen(weights_of(learner.model))
                if checkpointer:
                    checkpointer.save()
            finally:
                if checkpointer:
                    checkpointer.flush()
        if loop.ending is None:  # The caller's own handler took the signal and returned.
            raise KeyboardInterrupt
        ending = loop.ending
    except KeyboardInterrupt:
        ending = Ending("interrupted", f"stopped at step {at.step}." + " The same call resumes." * bool(checkpointer))
        raise
    except Exception as error:
        ending = Ending("error", f"{type(error).__name__} after step {at.step}: {error}")
        raise
    finally:
        loop.callback_list.call("on_fit_end", ending)
    if folder and checkpointer and checkpointer.best:
        try:
            best_weights = load_checkpoint(folder / checkpointer.best, weights_only=True)[1]["model"]
        except DamagedCheckpoint:
            warnings.warn(f"{folder / checkpointer.best} is damaged, so the best weights are lost.", stacklevel=3)
    return ending, best_weights


@contextmanager
def _deferred_signals(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Hold a first Ctrl-C or SIGTERM back until the block ends, so that what is saved is a state between steps."""
    arrived: list[int] = []
    numbers = (
        (signal.SIGINT, signal.SIGTERM) if wanted and threading.current_thread() is threading.main_thread() else ()
    )
    before = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def hold(number: int, frame: Any) -> None:
        arrived.append(number)
        put_back()

    for number in before:
        signal.signal(number, hold)
    try:
        yield lambda: bool(arrived)
    finally:
        put_back()
    if arrived:
        signal.raise_signal(arrived[0])


def _described(value: Any) -> Any:
    """A parameter that JSON cannot hold, in a form that is the same in the next process."""
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", repr(value))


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
            found.append((manifest["step"], manifest["epoch"], not name.endswith("_partial"), name))
            saved = {key: manifest.get(key) for key in facts}
            saved["loop"] = check(LoopSettings, saved["loop"] or {}).model_dump()  # Newer keys get their defaults.
            if changed := differences(saved, facts, CHANGEABLE):
                raise InputError(f"{folder} holds another trial: {'; '.join(changed)}. Give fit a new dir.")
            if (reached := manifest["epoch"] + name.endswith("_partial")) > facts["loop"]["epochs"]:
                raise InputError(f"{folder} has already reached epoch {reached}. Raise epochs, or use a new dir.")
    return [name for *_, name in sorted(found, reverse=True)]
