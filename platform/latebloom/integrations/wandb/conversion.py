"""From a W&B sweep file to the text of one of ours, and notes on all that differs. Nothing in it is run."""

import math
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latebloom.config.direction import known_mode
from latebloom.config.space_notation import read_space
from latebloom.config.sweep import MAX_TRIALS, Sweep, check_name
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import InputError, SettingError, nearest
from latebloom.integrations.wandb.command import convert_command
from latebloom.integrations.wandb.early_terminate import convert_early_terminate
from latebloom.integrations.wandb.parameters import convert_parameters
from latebloom.integrations.wandb.source import Source, as_number, read_source
from latebloom.integrations.wandb.writing import printable, sweep_text

_TRIALS_WITHOUT_A_CAP = 50
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_CONVERTED = (
    "command",
    "description",
    "early_terminate",
    "method",
    "metric",
    "name",
    "parameters",
    "program",
    "project",
    "run_cap",
)
_SERVICE_KEYS = ("entity", "controller", "job", "image_uri", "scheduler", "launch", "apiVersion", "kind")


@dataclass(frozen=True)
class Conversion:
    text: str
    notes: list[str]


def convert(path: Path, folder: Path) -> Conversion:
    """`folder` is where the text will be saved."""
    source = read_source(path)
    if "parameters" not in source.document.values:
        if source.document.values.keys() & {"task", "params"}:
            raise InputError(f"{path} is a latebloom sweep already. Use it as it is, with `latebloom run`.")
        raise InputError(f"{path}:1: parameters: is missing. A W&B sweep lists what it searches under that key.")
    try:
        keys = _keys(source, path, folder.resolve())
        Sweep(**keys)
    except SettingError as error:
        key = re.sub(r"^params\b", "parameters", error.key)
        raise source.document.locate(SettingError(key, error.problem)) from None

    notes = [printable(note) for note in source.notes]
    comments = [f"Converted from the W&B sweep {path.name}."]
    if description := source.get("description"):
        comments += ["", *str(description).splitlines()]
    if notes:
        comments += ["", *(f"- {note}" for note in notes)]
    text = sweep_text(keys, comments)
    _check(text, path)
    return Conversion(text, notes)


def _keys(source: Source, path: Path, folder: Path) -> dict[str, Any]:
    method = source.get("method")
    if method is None:
        source.note("method", "is missing, so the search is random.")
        method = "random"
    if not isinstance(method, str) or method not in _SAMPLERS:
        raise SettingError("method", f"{method!r:.60} cannot be converted. {nearest(str(method), _SAMPLERS)}")
    params, renamed = convert_parameters(source, is_grid=method == "grid")
    keys = {"name": _name(source, path), **convert_command(source, renamed, folder), **_goal(source), "params": params}
    search = _search(source, method, params)
    scheduler, epochs = convert_early_terminate(source)
    if epochs:
        keys["loop"] = {"epochs": epochs}
    keys["search"] = search | scheduler
    if project := source.get("project"):
        keys["tracking"] = {"experiment": str(project)[:500]}

    for key in source.document.values:
        if key in _SERVICE_KEYS:
            source.note(key, "is left out, as only W&B's service uses it.")
        elif key not in _CONVERTED:
            source.note(key, f"is left out, as it is no known key of a W&B sweep. {nearest(key, _CONVERTED)}")
    return keys


def _name(source: Source, path: Path) -> str:
    given = str(source.get("name") or path.stem)
    try:
        return check_name(given)
    except ValueError:
        name = re.sub(r"[^\w.]+|^mlflow\.db|^mlartifacts", "-", given)[:50].strip(".-")
    try:
        check_name(name)
    except ValueError:
        name = "sweep"
    source.note("name", f"became {name}, since it names a folder here.")
    return name


def _goal(source: Source) -> dict[str, str]:
    given = source.get("metric") or {}
    if isinstance(given, str):
        given = {"name": given}
    if not isinstance(given, Mapping) or isinstance(given.get("name"), dict | list):
        raise SettingError("metric", f"needs one name and a goal, as in {{name: loss, goal: minimize}}: {given!r:.80}.")
    name = given.get("name")
    if name is None or name == "":
        name = "val/loss"
        source.note("metric", f"has no name, and trials need one to be ranked. Replace {name} by one that you log.")
    name = str(name)

    goal = given.get("goal")
    if goal not in (None, "minimize", "maximize"):
        source.note("metric.goal", f"W&B takes {goal!r:.60} to mean minimize. Set mode: max if higher is better.")
    elif goal is None and known_mode(name) == "max":
        source.note("metric.goal", f"is missing, so {name} is minimised, as in W&B. Set mode: max if higher is better.")
    for extra in sorted(given.keys() - {"name", "goal"}):
        if extra == "target":
            reason = "the search goes on when a trial reaches it. Limit it with search.trials or search.budget."
        elif extra.startswith("impute"):
            reason = "tpe ranks a failed trial last, and a running one by its best value so far."
        else:
            reason = nearest(extra, ["name", "goal"])
        source.note(f"metric.{extra}", f"is left out: {reason}")
    return {"metric": name, "mode": "max" if goal == "maximize" else "min"}


def _search(source: Source, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
    counts = [dimension.distribution.count for dimension in read_space({"params": params}).dimensions]
    size = None if None in counts else math.prod(count or 1 for count in counts)
    sampler = _SAMPLERS[method]
    if method == "bayes":
        source.note("method", "bayes became tpe, which also learns from results, but not by a Gaussian process.")
    elif method == "grid" and (size or 0) > MAX_TRIALS:
        source.note("method", f"the grid is over the limit of {MAX_TRIALS:,} cells, so they are drawn at random.")
        sampler = "random"

    cap = source.get("run_cap")
    trials = None if cap is None else as_number(cap, "run_cap")
    if trials is None and sampler == "grid":
        return {"sampler": sampler}
    if trials is None:
        trials = min(size or _TRIALS_WITHOUT_A_CAP, _TRIALS_WITHOUT_A_CAP)
        source.note(
            "run_cap",
            f"is missing, so W&B would go on until stopped. search.trials is {trials} here: "
            "change it, or set search.budget.time in its place.",
        )
    elif trials < 1 or trials % 1:
        raise SettingError("run_cap", f"needs a whole number of at least 1, got {trials!r:.80}.")
    elif trials > MAX_TRIALS:
        source.note("run_cap", f"became {MAX_TRIALS:,}, the most trials that a search can have.")
        trials = MAX_TRIALS
    if method != "grid" and size is not None and size <= MAX_TRIALS:
        source.note("method", f"W&B may run a configuration again. Here none of the {size:,} is tried twice.")
    return {"sampler": sampler, "trials": int(trials)}


def _check(text: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "sweep.yaml")
        file.write_text(text, encoding="utf-8")
        try:
            read_sweep(file)
        except InputError as error:
            problem = str(error).replace(str(file), "the new file")
            raise InputError(f"{path} converts to a sweep that cannot be read: {problem}") from None
