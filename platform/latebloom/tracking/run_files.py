"""Which files each run should have. An upload holds its own values, as the state changes while it waits."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from latebloom.results.report import FILE as REPORT
from latebloom.storage.links import note_links
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState
from latebloom.tracking import artifacts
from latebloom.tracking.names import as_json_data
from latebloom.tracking.run_data import trial_params
from latebloom.tracking.runs import Run, digest
from latebloom.tracking.uploads import Upload


def sweep_files(client: Any, run: Run, state: SweepState) -> Iterator[Upload]:
    yield _json(client, run, "sweep.json", state.sweep)
    with suppress(OSError):
        yield _text(client, run, REPORT, state.folder.read(REPORT).decode(errors="replace"))


def trial_files(client: Any, run: Run, state: SweepState, trial: TrialState, won: bool) -> Iterator[Upload]:
    if trial_params(trial):
        whole = {"params": trial.params, "loop": trial.loop, "task_args": state.sweep.get("task_args")}
        yield _json(client, run, artifacts.CONFIG, whole)
    if trial.traceback:
        yield _text(client, run, artifacts.TRACEBACK, trial.traceback)
    if trial.checkpoints or trial.evaluations:
        wanted = artifacts.wanted(state, trial)
        publish = partial(_publish, client, run, state.trial_folder(trial.name), wanted, "best" if won else None)
        # A retry can write a checkpoint again under the same name.
        times = [each.time for each in trial.checkpoints.values() if each.name in wanted or not trial.status.is_active]
        yield Upload(artifacts.FOLDER, digest([wanted, times, won]), publish)
    paths = [path for event in trial.logged for path in event.artifacts]
    if paths:
        name = "the task's files"
        sent = int(run.files.get(name, 0))
        source = state.trial_folder(trial.name) / "artifacts"
        yield Upload(name, str(len(paths)), partial(artifacts.put_task_files, client, run, source, paths[sent:]))


def _publish(client: Any, run: Run, trial_folder: Store, checkpoints: dict[str, str], upload: str | None) -> None:
    folder = artifacts.local_folder(run.artifact_uri)
    if folder and trial_folder.path and checkpoints:
        with suppress(OSError):  # No search will delete anything in a folder that cannot be written.
            note_links(trial_folder.path, folder / artifacts.FOLDER)
    artifacts.publish(client, run, checkpoints, upload)


def _json(client: Any, run: Run, name: str, data: Any) -> Upload:
    return _text(client, run, name, json.dumps(as_json_data(data), indent=1, ensure_ascii=False))


def _text(client: Any, run: Run, name: str, text: str) -> Upload:
    return Upload(name, digest(text), partial(artifacts.put_text, client, run, name, text))
