"""Opening a sweep's record for a run: anew, or to continue it if its results stay comparable."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from latebloom.config.differences import differences
from latebloom.config.loop_settings import CHANGEABLE, LoopSettings
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError
from latebloom.search.space_change import obstacles
from latebloom.storage.events import RecordedTask, SourcesFound, SweepOpened, WarningRaised
from latebloom.storage.journal import Journal
from latebloom.storage.provenance import describe_environment
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import SweepState
from latebloom.worker.sources import edited, fingerprint, read_source
from latebloom.worker.task_loading import TaskRef


def _comparable(sweep: Mapping[str, Any]) -> dict[str, Any]:
    defaults = LoopSettings(epochs=1).model_dump()
    given = {"seed": sweep["search"]["seed"], **sweep["loop"]}
    loop = {key: value for key, value in given.items() if value != defaults.get(key)}
    # The same file may be named from another folder; an edit to it is noticed by its source.
    task = sweep["task"].rpartition("/")[2]
    keys = {key: sweep[key] for key in ("task_args", "metric", "mode", "params")}
    keys |= {key: sweep.get(key, {}) for key in ("objectives", "constraints")}
    keys["search"] = {"average_over": sweep["search"].get("average_over", {})}
    if "command" in sweep:
        return {"command": sweep["task"], "flags": sweep["flags"], "metrics": sweep["metrics"], "loop": loop, **keys}
    return {"task": task, "loop": loop, **keys}


def _has_results(state: SweepState) -> bool:
    return any(trial.best or trial.excluded_epochs for trial in state.trials.values())


def refuse_incomparable(state: SweepState, sweep: Sweep) -> None:
    if not _has_results(state):
        return
    remedy = "Undo that, or start another sweep with name=NEW_NAME or another --dir."
    old, new = _comparable(state.sweep), _comparable(sweep.recorded())
    changed = differences(old, new, ("params", "loop"))
    if changed != differences(old, new, CHANGEABLE):
        changed += obstacles(state, sweep)
    if changed:
        raise InputError(
            f"{state.folder} holds results that would not be comparable: {'; '.join(changed)}. {remedy} "
            f"With search.learn_from=[{state.name}], a new sweep starts from what this one found."
        )
    if sweep.has_one_result != state.sweep.get("one_result", False):
        raise InputError(
            f"{state.folder} holds results that would not be comparable: with loop.epochs a trial's best value counts, "
            f"and without it the last. {remedy}"
        )
    if sweep.epochs < state.sweep["loop"]["epochs"]:
        raise InputError(
            f"{state.folder} holds longer trials: loop.epochs was {state.sweep['loop']['epochs']} and is now "
            f"{sweep.epochs}, and it can only rise. {remedy}"
        )


def _mixed_code_warning(state: SweepState, edits: list[str]) -> WarningRaised:
    last = [trial.name for trial in state.trials.values() if not trial.rerun_of and trial.evaluations][-1]
    return WarningRaised(
        topic="edited",
        text=f"Results up to trial {last} date from before {', '.join(edits)} changed, and are ranked with later ones. "
        "Reruns, and trials that go on, use the edited code. If the edit changes results, start another sweep.",
    )


def note_found_sources(journal: Journal, found: SourcesFound) -> WarningRaised | None:
    """Returns a warning if a worker has imported another version than an earlier one did."""
    known = journal.state.found_sources
    edits = edited(known, found.sources)
    if edits or found.sources.keys() - known.keys():
        journal.append(found)
    if not edits:
        return None
    return WarningRaised(
        topic="edited_while_running",
        text=f"{', '.join(edits)} changed while the search ran, and is imported by a computed name, so workers differ "
        "in their version of it. If the edit changes results, start another sweep.",
    )


def open_record(
    journal: Journal,
    sweep: Sweep,
    reference: TaskRef,
    sources: Mapping[str, str],
    arguments: Sequence[str],
    accept_edits: bool,
    options: Sequence[str] = (),
) -> None:
    state = journal.state
    recorded = sweep.recorded()
    if not state.folder.names(FOLDER) and state.folder.names("trials"):
        raise InputError(f"{state.folder} has a trials folder but no record. Move it away, or use another name.")
    found = {
        name: text for name in state.found_sources if (text := read_source(Path(reference.root, name))) is not None
    }
    edits = edited(state.found_sources | state.task.sources, found | dict(sources))
    unchanged = bool(state.id) and not edits and not differences(_comparable(state.sweep), _comparable(recorded))
    # Without a single result there is nothing to lose, and the user has presumably just corrected something.
    keep_trials = _has_results(state) or unchanged
    if keep_trials and edits and not accept_edits:
        raise InputError(
            f"{', '.join(edits)} changed since the results in {state.folder} were made. Start another sweep with "
            "name=NEW_NAME or, if they still hold, keep them with --accept-edits, which also retries failed trials."
        )
    task = RecordedTask(
        module=reference.module,
        qualname=reference.qualname,
        root=reference.root,
        home=reference.home,
        sources=dict(sources),
        hashes={name: fingerprint(text) for name, text in sources.items()},
    )
    sweep_id = state.id if keep_trials else uuid.uuid4().hex
    environment = replace(describe_environment(reference.root, arguments), options=list(options))
    journal.append(SweepOpened(id=sweep_id, sweep=recorded, task=task, environment=environment))
    if keep_trials and found != state.found_sources:
        journal.append(SourcesFound(sources=found))
    if edits and _has_results(state):
        journal.append(_mixed_code_warning(state, edits))
    journal.flush()
    if journal.failure:
        raise InputError(f"{journal.failure}. Make room, or choose another --dir.")
