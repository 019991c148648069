"""One trial in this process, with no Ray and no MLflow."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from latebloom.config.loop_settings import UNSTATED_MODE, Goal, LoopSettings
from latebloom.config.params import Params
from latebloom.config.validation import check
from latebloom.errors import InputError
from latebloom.storage.checkpoints import DamagedCheckpoint
from latebloom.storage.lease import Lease
from latebloom.storage.store import Store
from latebloom.training import rng
from latebloom.training.callbacks.base import Callback
from latebloom.training.callbacks.csv_log import CsvLog
from latebloom.training.callbacks.progress import Progress
from latebloom.training.callbacks.statistics import Statistics
from latebloom.training.checkpoints import Checkpointer, load_checkpoint
from latebloom.training.direction_watch import DirectionWatch
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.events import Ending, Evaluation
from latebloom.training.fit_folder import describe_trial, resumable_checkpoints, update_pointers
from latebloom.training.frozen_weights import unshared
from latebloom.training.learner import Learner
from latebloom.training.mup.kept_surveys import forget_surveys
from latebloom.training.mup.readout_hooks import remove_hooks, untied_weights
from latebloom.training.parallel import DistributedContext
from latebloom.training.signals import deferred_signals
from latebloom.training.task import Task
from latebloom.training.trainer import Trainer
from latebloom.training.weights import changes_in, load_weights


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
    mode: Literal["min", "max"] = UNSTATED_MODE,
    dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | None = None,
    device: str | torch.device | None = None,
    test: bool = False,
    **loop: Any,
) -> FitResult:
    """Train one configuration. `loop` takes the keys of a sweep file's `loop:`, of which `epochs` is required.

    With `dir`, checkpoints go there and the same call resumes. `callbacks` replaces the default ones:
    `Statistics`, `Progress` and, with a local `dir`, `CsvLog`. `test` scores the best weights on the test split.
    Without `mode`, a well-known score such as an accuracy is maximised, and any other metric is minimised.
    """
    if not isinstance(task, Task):
        raise InputError(f"fit needs an instance of an lb.Task, such as MyTask(), but got {task!r}.")
    if not isinstance(params, Mapping | None):
        raise InputError(f'fit needs params as a dict, such as {{"lr": 1e-3}}, but got {params!r:.80}.')
    if misplaced := loop.keys() & Params.model_fields.keys():
        name = min(misplaced)
        raise InputError(f'{name} is one of the params. Write fit(task, {{"{name}": {loop[name]!r}}}, ...).')
    params = params or {}
    settings = check(LoopSettings, loop)
    goal = check(Goal, {"metric": metric, "mode": mode})
    if metric is None and mode == "max":
        raise InputError('mode="max" would maximise the loss. Name the metric too, such as metric="val/accuracy".')
    if note := goal.inference_note(mode):
        print(note, file=sys.stderr)
    if settings.activations and dir is None:
        raise InputError("activations are saved with the checkpoints. Give fit a dir.")
    folder = None if dir is None else Store(dir)
    if callbacks is None:
        callbacks = [Statistics(), Progress()]
        if folder and folder.path:
            callbacks.append(CsvLog())
    elif isinstance(callbacks, Callback):
        callbacks = [callbacks]
    context = DistributedContext(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    forget_surveys()  # In a notebook, the model's code may have changed since the last call.
    # A caller who draws parameters between fits would otherwise draw the same ones after each.
    with rng.fork(device=context.device), torch.enable_grad(), Lease(folder) if folder else nullcontext():
        learner = Learner(task, params, settings, context)
        if test:
            learner.required_loader("test")
        trainer = Trainer(learner, goal, callbacks)
        checkpointer = None
        if folder:
            facts = describe_trial(learner.name, params, settings, goal)
            checkpointer = Checkpointer(trainer, folder, facts, partial(update_pointers, folder))
            for name in checkpointer.restore(resumable_checkpoints(folder, facts)):
                warnings.warn(f"{folder / name} is damaged, so training resumes from before it.", stacklevel=2)
        baselines = score_baselines(learner, "val")
        ending, best_weights = _train(trainer, folder, checkpointer)
        final_weights = trainer.weights()
        test_metrics: dict[str, float] = {}
        if test and best_weights is not None:
            tested = learner
            if changes_in(best_weights)["parts"] == changes_in(final_weights)["parts"]:
                trainer.load_weights(best_weights)
            else:  # A callback has rebuilt the model since its best.
                tested = Learner(task, params, settings, context)
                load_weights(tested.model, best_weights)
            test_metrics = score_split(tested, "test", trainer.state.best.at or 0)
            baselines |= score_baselines(learner, "test")
        trainer.load_weights(final_weights)
        trainer.close()
    if learner.mup:
        remove_hooks(learner.model)
    state = trainer.state
    return FitResult(
        model=learner.model.eval(),
        best_weights=best_weights and untied_weights(unshared(best_weights)),
        best_epoch=state.best.at,
        best_value=None if state.best.at is None else state.best.value * goal.sign,
        epochs=state.epoch,
        reason=ending.reason,
        detail=ending.detail,
        metrics=state.metrics,
        history=next((callback.rows for callback in callbacks if isinstance(callback, Statistics)), []),
        baselines=baselines,
        test=test_metrics,
    )


def _train(
    trainer: Trainer, folder: Store | None, checkpointer: Checkpointer | None
) -> tuple[Ending, dict[str, torch.Tensor] | None]:
    """Why the trial ended, and its best weights."""
    learner = trainer.learner
    state = trainer.state
    best_weights = None
    direction = None if state.step else DirectionWatch(trainer.goal)
    trainer.start(folder.path if folder else None)
    ending = Ending("error", "an exception ended the trial.")
    try:
        with deferred_signals(checkpointer is not None) as interrupted:
            try:
                for event in trainer.run(learner.settings.epochs, interrupted):
                    trainer.passes.clear()
                    if direction and event and (text := direction.observe(event.metrics, trainer.ending is not None)):
                        learner.warn("direction", text)
                    if checkpointer:
                        checkpointer.after(event)
                    elif isinstance(event, Evaluation) and event.is_best:
                        best_weights = trainer.scored_weights()
                if checkpointer:
                    checkpointer.save()
            finally:
                if checkpointer:
                    checkpointer.flush()
        if trainer.ending is None:  # The caller's own handler took the signal and returned.
            raise KeyboardInterrupt
        ending = trainer.ending
    except KeyboardInterrupt:
        detail = f"stopped at step {trainer.state.step}."
        if checkpointer:
            detail += " The same call resumes."
        ending = Ending("interrupted", detail)
        raise
    except Exception as error:
        ending = Ending("error", f"{type(error).__name__} after step {trainer.state.step}: {error}")
        raise
    finally:
        trainer.close()
        trainer.callback_list.call("on_fit_end", ending)
    if folder and checkpointer and checkpointer.best:
        try:
            best_weights = load_checkpoint(folder / checkpointer.best, weights_only=True)[1]["model"]
        except DamagedCheckpoint:
            warnings.warn(f"{folder / checkpointer.best} is damaged, so the best weights are lost.", stacklevel=3)
    return ending, best_weights
