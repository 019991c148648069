"""From what a user types, a path or a shipped name and overrides, to a Sweep."""

import os
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from latebloom.config.averaging import averaged_values
from latebloom.config.document import Document, read_document
from latebloom.config.ladder import RUNNING_SECTIONS, section_of, without_key
from latebloom.config.space_notation import as_constant
from latebloom.config.sweep import Sweep
from latebloom.config.values import key_text
from latebloom.errors import InputError, SettingError, nearest


def shipped_sweeps() -> dict[str, Path]:
    folder = Path(str(files("latebloom.search_spaces")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_sweep(source: str | os.PathLike[str] | Sweep, overrides: Sequence[str] = ()) -> Sweep:
    if isinstance(source, Sweep):
        if not overrides:
            return source
        document = Document(source.name, source._keys())
        return _build(document, source._folder, overrides)
    shown = os.fspath(source)
    path = Path(source)
    folder = path.absolute().parent
    if not os.path.isfile(path):
        shipped = shipped_sweeps()
        if shown not in shipped:
            known = [*shipped, *(str(path.parent / near.name) for near in folder.glob("*.y*ml"))]
            raise InputError(f'"{shown:.200}" is neither a file nor a shipped sweep. {nearest(shown, known)}')
        path = shipped[shown]
        folder = Path.cwd()
        shown = f"{shown}.yaml"
    document = read_document(path, shown)
    if "parameters" in document.values and not document.values.keys() & {"task", "params"}:
        raise InputError(f"{shown} is a W&B sweep. Convert it: latebloom import {shlex.quote(shown)} -o latebloom.yaml")
    if document.values.get("name") is None:
        document.values["name"] = path.stem
    return _build(document, folder, overrides)


def _build(document: Document, folder: Path, overrides: Sequence[str]) -> Sweep:
    for override in overrides:
        document.override(override)
        key = override.partition("=")[0].strip()
        if "ladder" in document.values and section_of(key) in RUNNING_SECTIONS:  # It holds for every step.
            document.values["ladder"] = without_key(document.values["ladder"], key)
    try:
        sweep = Sweep(**{key_text(key): value for key, value in document.values.items()})
    except SettingError as error:
        raise document.locate(_in_first_step(error, document)) from None
    for override in overrides:
        key = override.partition("=")[0]
        if key in averaged_values(sweep.search.average_over):
            raise InputError(
                f"override {override:.200}: {key} is averaged over, so this would have no effect. "
                "Change search.average_over, or switch that off with search.average_over={}."
            )
    sweep._document = document
    sweep._folder = folder
    sweep._overrides = tuple(overrides)
    return sweep


def _in_first_step(error: SettingError, document: Document) -> SettingError:
    """A key that the file has only in its ladder is at fault there."""
    for written in (error.key, error.key.removeprefix("params.")):
        if error.key not in document.origins and f"ladder.steps.0.{written}" in document.origins:
            return SettingError(f"ladder.steps.0.{written}", error.problem)
    return error


def changed_sweep(sweep: Sweep, changes: Mapping[str, Any], written_at: Mapping[str, str]) -> Sweep:
    """With values set by dotted key. `written_at` gives the key of the sweep's file that a change comes from."""
    origins = dict(sweep._document.origins) if sweep._document else {}
    document = Document(sweep._document.name if sweep._document else sweep.name, sweep._keys(), dict(origins))
    for key, value in changes.items():
        document.set(key, value, origins.get(written_at.get(key, key), document.name))
    return _build(document, sweep._folder, ())


def one_configuration(sweep: Sweep) -> Sweep:
    """The sweep with each range at its middle, as a sweep of one trial."""
    search = {"trials": 1, "scheduler": "none", "retries": sweep.search.retries, "timeout": sweep.search.timeout}
    search["average_over"] = sweep.search.average_over
    middle = sweep.configuration(sweep.space.middle())
    values = sweep.script.values(middle["params"]) if sweep.script else middle["params"]
    params = {key: as_constant(value) for key, value in values.items()}
    changed = {
        "name": f"{sweep.name}-train",
        "ladder": None,
        "search": search,
        "params": params,
        "loop": middle["loop"],
        "tracking": {**sweep.tracking.model_dump(), "register_as": None},  # That name is for the search's winner.
    }
    origins = sweep._document.origins if sweep._document else {}
    single = _build(Document(sweep.name, {**sweep._keys(), **changed}, origins), sweep._folder, ())
    single._warnings = sweep.warnings
    return single
