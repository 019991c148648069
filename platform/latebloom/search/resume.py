"""Opening a sweep's record for a run: anew, or to continue it if its results stay comparable."""

import ast
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from latebloom.config.differences import differences
from latebloom.config.loop_settings import CHANGEABLE, LoopSettings
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError
from latebloom.storage.events import RecordedTask, SweepOpened
from latebloom.storage.journal import Journal
from latebloom.storage.provenance import describe_environment
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import SweepState
from latebloom.worker.task_loading import TaskRef


def _comparable(sweep: Mapping[str, Any]) -> dict[str, Any]:
    defaults = LoopSettings(epochs=1).model_dump()
    given = {"seed": sweep["search"]["seed"], **sweep["loop"]}
    loop = {key: value for key, value in given.items() if value != defaults.get(key)}
    # The same file may be named from another folder; an edit to it is noticed by its source.
    task = sweep["task"].rpartition("/")[2]
    return {"task": task, "loop": loop, **{key: sweep[key] for key in ("task_args", "metric", "mode", "params")}}


def _fingerprint(source: str) -> str:
    """A hash that comments, docstrings and layout do not change."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return hashlib.sha256(source.encode()).hexdigest()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _edited(state: SweepState, sources: Mapping[str, str]) -> list[str]:
    before = state.task.sources
    edited = []
    for name in before.keys() & sources.keys():
        if before[name] != sources[name] and _fingerprint(before[name]) != _fingerprint(sources[name]):
            edited.append(name or "the task's class")
    return sorted(edited)


def _has_results(state: SweepState) -> bool:
    return any(trial.best for trial in state.trials.values())


def refuse_incomparable(state: SweepState, sweep: Sweep) -> None:
    if not _has_results(state):
        return
    remedy = "Undo that, or start another sweep with name=NEW_NAME or another --dir."
    if changed := differences(_comparable(state.sweep), _comparable(sweep.recorded()), CHANGEABLE):
        raise InputError(f"{state.folder} holds results that would not be comparable: {'; '.join(changed)}. {remedy}")
    if sweep.epochs < state.sweep["loop"]["epochs"]:
        raise InputError(
            f"{state.folder} holds longer trials: loop.epochs was {state.sweep['loop']['epochs']} and is now "
            f"{sweep.epochs}, and it can only rise. {remedy}"
        )


def open_record(
    journal: Journal,
    sweep: Sweep,
    reference: TaskRef,
    sources: Mapping[str, str],
    arguments: Sequence[str],
    accept_edits: bool,
) -> None:
    state = journal.state
    recorded = sweep.recorded()
    if not state.folder.names(FOLDER) and state.folder.names("trials"):
        raise InputError(f"{state.folder} has a trials folder but no record. Move it away, or use another name.")
    edited = _edited(state, sources)
    unchanged = bool(state.id) and not edited and not differences(_comparable(state.sweep), _comparable(recorded))
    # Without a single result there is nothing to lose, and the user has presumably just corrected something.
    keep_trials = _has_results(state) or unchanged
    if keep_trials and edited and not accept_edits:
        raise InputError(
            f"{', '.join(edited)} changed since the results in {state.folder} were made. Start another sweep with "
            "name=NEW_NAME or, if they still hold, keep them with --accept-edits, which also retries failed trials."
        )
    task = RecordedTask(
        module=reference.module,
        qualname=reference.qualname,
        root=reference.root,
        home=reference.home,
        sources=dict(sources),
        hashes={name: _fingerprint(text) for name, text in sources.items()},
    )
    sweep_id = state.id if keep_trials else uuid.uuid4().hex
    environment = describe_environment(reference.root, arguments)
    journal.append(SweepOpened(id=sweep_id, sweep=recorded, task=task, environment=environment))
    journal.flush()
    if journal.failure:
        raise InputError(f"{journal.failure}. Make room, or choose another --dir.")
