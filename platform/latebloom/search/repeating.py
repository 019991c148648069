"""One recorded trial as a sweep of its own, for `latebloom train --trial`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from latebloom.config.command import dotted_keys, with_dotted_keys
from latebloom.config.space_notation import as_constant
from latebloom.config.sweep import Sweep
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import InputError, nearest
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState
from latebloom.worker.code_history import has_no_file

_CODE_KEYS = ("command", "flags", "metrics")
_OF_THE_SEARCH = ("name", "search", "keep")


def find_run(state: SweepState, name: str) -> TrialState:
    if name in state.trials:
        return state.trials[name]
    if name in state.averaged:
        members = ", ".join(run.name for run in state.averaged[name].members)
        raise InputError(f"{name} is the mean of several runs. Give --trial one of them: {members}.")
    raise InputError(f'{state.name} has no trial "{name:.80}". {nearest(name, state.trials)}')


def changes_among(state: SweepState, overrides: Sequence[str]) -> list[str]:
    """Without those that only say which sweep is meant."""
    return [
        override
        for override in overrides
        if override not in state.environment.arguments and re.split(r"[.=]", override)[0] not in _OF_THE_SEARCH
    ]


def repeat_of(state: SweepState, trial: TrialState, file: Sweep | None, changes: Sequence[str] = ()) -> Sweep:
    """The code is where the sweep's `file` says or, without one, where the record does."""
    recorded = state.sweep
    params = trial.given_params
    if "command" in recorded:
        params = with_dotted_keys(params, dotted_keys(recorded["params"]))
    loop = dict(trial.loop)
    if trial.until > loop.get("epochs", trial.until):  # It went on after the horizon was raised.
        loop["epochs"] = recorded["loop"]["epochs"]
    sweep = Sweep(
        name=f"{state.folder.name}-train-{trial.name}",
        **_code(state, file),
        **{key: recorded[key] for key in ("task_args", "metric", "mode", "resources")},
        params={key: as_constant(value) for key, value in params.items()},
        loop=loop,
        search={"trials": 1, "scheduler": "none", "timeout": recorded["search"]["timeout"]},
        tracking={**recorded["tracking"], "register_as": None, "experiment": None},
    )
    sweep._folder = file._folder if file else Path(state.task.root)
    sweep = read_sweep(sweep, changes)
    if sweep.space.dimensions:
        raise InputError(f"--trial trains one configuration, so {sweep.space.dimensions[0].key} needs a single value.")
    return sweep


def compare_curves(metric: str, original: TrialState, repeat: TrialState) -> str:
    again = {each.epoch: each.metrics.get(metric) for each in repeat.evaluations}
    first = {each.epoch: each.metrics.get(metric) for each in original.evaluations if each.epoch in again}
    if not first:
        return f"{original.name} has no {metric} to compare with."
    for epoch, value in first.items():
        if repr(value) != repr(again[epoch]):  # NaN equals itself.
            return f"{metric} first differs from {original.name}'s at epoch {epoch}: {again[epoch]}, and was {value}."
    return f"{metric} equals {original.name}'s at each evaluation that both have, up to epoch {max(first)}."


def _code(state: SweepState, file: Sweep | None) -> dict[str, Any]:
    if file:
        return {key: getattr(file, key) for key in _CODE_KEYS} if file.script else {"task": file.task}
    task = state.task
    if has_no_file(task):
        raise InputError(
            f"{task.qualname} was defined in a script or notebook, so it cannot be imported. Move it to a file of its "
            f"own, and give `latebloom train` a sweep file that names it and has name: {state.name}."
        )
    if not os.path.isdir(task.root):
        raise InputError(f"{state.name}'s code was in {task.root}, which is not here. Give its sweep file instead.")
    if "command" in state.sweep:
        return {key: state.sweep[key] for key in _CODE_KEYS}
    return {"task": f"{task.module}:{task.qualname}"}
