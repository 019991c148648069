"""From the record back to a task, a model and its scores, in this process."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from latebloom.config.document import Document
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.validation import check
from latebloom.errors import InputError, SettingError, nearest
from latebloom.results.warnings import other_weights_warning
from latebloom.storage.checkpoints import read_manifest
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState
from latebloom.training import rng
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.learner import Learner
from latebloom.training.mup.readout_hooks import load_without_hooks
from latebloom.training.parallel import DistributedContext
from latebloom.training.weights import load_tensors
from latebloom.worker.code_history import CodeHistory, found_sources_of, has_no_file
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.own_code.model_building import model_of
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.task_program import score_checkpoint


def _task_that_trained(state: SweepState, trial: TrialState, checkpoint: Store, given: TaskRef | None) -> TaskRef:
    """`given` is the task of a search that this process has just run."""
    earlier = CodeHistory(state.folder, state.task.sources).earlier_code(trial.name, checkpoint)
    task = earlier or state.task
    if not has_no_file(task):
        name = str(checkpoint).rpartition("/")[2]
        sources = (found_sources_of(state.folder, trial.name, name) if state.found_sources else {}) | task.sources
        args = state.sweep["task_args"]
        return TaskRef(task.module, task.qualname, state.task.root, state.task.home, args, sources=sources)
    if given is None:
        raise InputError(
            f"{task.qualname} was defined in a script or notebook, so it cannot be imported. "
            f"Pass it: load_model(task={task.qualname}{'' if state.pausing else '()'})."
        )
    if earlier:
        warnings.warn(
            f"{trial.name} was trained before {task.qualname} was edited, and the record cannot rebuild a class from a "
            "script or notebook. If the model has changed, pass the earlier class: load_model(task=...).",
            stacklevel=4,
        )
    return given


@contextmanager
def _running_task_code(home: str, reference: TaskRef | None) -> Iterator[None]:
    """Leaves the caller's random streams, modules and MLflow runs as they are."""
    code = reference.recorded_code() if reference else nullcontext()
    with code, chdir(home if os.path.isdir(home) else "."), rng.fork(), capture_mlflow():
        yield


def find_checkpoint(state: SweepState, trial: TrialState, name: str) -> Store:
    found = {"best": trial.best_checkpoint, "last": trial.last_checkpoint}.get(name, name)
    if found not in trial.checkpoints:
        hint = nearest(name, trial.checkpoints) if trial.checkpoints else "It has none: see `keep` in the sweep file."
        if state.pausing in ("restart", "none") and not trial.checkpoints:
            hint = "Its code saved none. Pass the model to trial.epochs, or save it in trial.folder."
        raise InputError(f'{trial.name} has no checkpoint "{name}". {hint}')
    return state.trial_folder(trial.name) / str(found)


def load_model(
    state: SweepState, trial: TrialState, name: str, task: Any, reference: TaskRef | None
) -> torch.nn.Module:
    checkpoint = find_checkpoint(state, trial, name)
    if name == "best" and (text := other_weights_warning(trial)):
        warnings.warn(text, stacklevel=3)
    if state.pausing:
        return _load_own_model(state, trial, checkpoint, task, reference)
    _, saved = load_checkpoint(checkpoint, weights_only=True)
    reference = None if task else _task_that_trained(state, trial, checkpoint, reference)
    with _running_task_code(state.task.home, reference):
        if reference:
            task = reference.build()
        settings = check(LoopSettings, {**trial.loop, "compile": False, "mup": None})
        model = Learner(task, trial.params, settings, DistributedContext()).model
    load_without_hooks(model, saved["model"])
    return model.eval()


def _load_own_model(
    state: SweepState, trial: TrialState, checkpoint: Store, given: Any, reference: TaskRef | None
) -> torch.nn.Module:
    """`given` is a model to fill, or the function that builds it."""
    files = read_manifest(checkpoint)["files"]
    if "model.ckpt" in files:
        raise InputError(f'Lightning saved this model. Use YourModule.load_from_checkpoint("{checkpoint}/model.ckpt").')
    if "trainer_state.json" in files:
        raise InputError(f'Transformers saved this model. Use YourModel.from_pretrained("{checkpoint}").')
    if "model.pt" not in files:
        raise InputError(f"{checkpoint} has no model that trial.epochs was given. It holds {', '.join(files)}.")
    model = given
    if not isinstance(given, torch.nn.Module):
        if "command" in state.sweep:
            raise InputError(
                f"only the script can build its model. Pass a new one, as in load_model(task=model), or load "
                f"{checkpoint}/model.pt."
            )
        reference = None if given else _task_that_trained(state, trial, checkpoint, reference)
        with _running_task_code(state.task.home, reference):
            function = partial(reference.code() if reference else given, **state.sweep["task_args"])
            model = model_of(function, trial.name, trial.params, trial.loop["seed"], state.sweep["loop"]["epochs"])
    load_tensors(model, load_checkpoint(checkpoint, weights_only=True)[1]["model"])
    return model.eval()


def score(state: SweepState, trial: TrialState, name: str, split: str, overrides: Sequence[str]) -> dict[str, float]:
    """Overrides may change `params`, `loop` and `task_args`."""
    if state.pausing:
        raise InputError(
            f"{state.name} searched a function or a command, whose data and scores are its own, and eval needs an "
            "lb.Task. Score the trial's checkpoint with your own code."
        )
    checkpoint = find_checkpoint(state, trial, name)
    reference = _task_that_trained(state, trial, checkpoint, None)
    document = Document(state.name, {"params": trial.params, "loop": trial.loop, "task_args": reference.args})
    for override in overrides:
        if not override.startswith(("params.", "loop.", "task_args.")):
            raise InputError(f"override {override}: an evaluation takes only params.*, loop.* and task_args.* keys.")
        document.override(override)
    given = document.values
    context = DistributedContext("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with _running_task_code(reference.home, reference):
            task = replace(reference, args=given["task_args"]).build()
            learner = Learner(task, given["params"], check(LoopSettings, given["loop"], "loop"), context)
            return score_checkpoint(learner, checkpoint, split)
    except SettingError as error:
        raise document.locate(error) from None
