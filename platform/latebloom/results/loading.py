"""From the record back to a task, a model and its scores, in this process."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from latebloom.config.document import Document
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.validation import check
from latebloom.errors import InputError, SettingError, nearest
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.store import Store
from latebloom.training import rng
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.weights import load_weights
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.worker import score_checkpoint


def recorded_task(state: SweepState) -> TaskRef:
    """The task where it was or, if it has been moved or edited since, a copy of its recorded source."""
    task = state.task
    if "" in task.sources or task.module == "__main__":
        raise InputError(
            f"{task.qualname} was defined in a script or notebook, so it cannot be imported. "
            f"Pass it: load_model(task={task.qualname}())."
        )
    root = Path(task.root)
    if not all(_holds(root / name, text) for name, text in task.sources.items()):
        root = Path(tempfile.mkdtemp(prefix="latebloom-task-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, text in task.sources.items():
            if (root / name).resolve().is_relative_to(root.resolve()):
                Store(root).write(name, text.encode())
    return TaskRef(task.module, task.qualname, str(root), task.home, state.sweep["task_args"])


def _holds(path: Path, text: str) -> bool:
    try:
        return path.read_text(encoding="utf-8-sig") == text
    except (OSError, ValueError):
        return False


@contextmanager
def _at_home(home: str) -> Iterator[None]:
    with chdir(home if os.path.isdir(home) else "."), rng.fork():
        yield


def find_checkpoint(state: SweepState, trial: TrialState, name: str) -> Store:
    found = {"best": trial.best_checkpoint, "last": trial.last_checkpoint}.get(name, name)
    if found not in trial.checkpoints:
        hint = nearest(name, trial.checkpoints) if trial.checkpoints else "It has none: see `keep` in the sweep file."
        raise InputError(f'{trial.name} has no checkpoint "{name}". {hint}')
    return state.trial_folder(trial.name) / str(found)


def load_model(
    state: SweepState, trial: TrialState, name: str, task: Any, reference: TaskRef | None
) -> torch.nn.Module:
    _, saved = load_checkpoint(find_checkpoint(state, trial, name), weights_only=True)
    with _at_home(state.task.home):
        task = task or (reference or recorded_task(state)).build()
        model = Learner(
            task, trial.params, check(LoopSettings, {**trial.loop, "compile": False}), DistributedContext()
        ).model
    load_weights(model, saved["model"])
    return model.eval()


def score(state: SweepState, trial: TrialState, name: str, split: str, overrides: Sequence[str]) -> dict[str, float]:
    """Overrides may change `params`, `loop` and `task_args`."""
    checkpoint = find_checkpoint(state, trial, name)
    reference = recorded_task(state)
    document = Document(state.name, {"params": trial.params, "loop": trial.loop, "task_args": reference.args})
    for override in overrides:
        if not override.startswith(("params.", "loop.", "task_args.")):
            raise InputError(f"override {override}: an evaluation takes only params.*, loop.* and task_args.* keys.")
        document.override(override)
    given = document.values
    context = DistributedContext("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with _at_home(reference.home):
            task = replace(reference, args=given["task_args"]).build()
            learner = Learner(task, given["params"], check(LoopSettings, given["loop"], "loop"), context)
            return score_checkpoint(learner, checkpoint, split)
    except SettingError as error:
        raise document.locate(error) from None
