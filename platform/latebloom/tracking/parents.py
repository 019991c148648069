"""The parent runs that a database or some experiments hold, and what can be done to one with all its children."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import ViewType

from latebloom.storage.store import Store
from latebloom.tracking import artifacts
from latebloom.tracking.location import Tracker
from latebloom.tracking.models import remove_unregistered
from latebloom.tracking.names import SWEEP
from latebloom.tracking.runs import Run, pages, search_runs
from latebloom.tracking.sources import Source


@dataclass
class Parent:
    run: Run
    experiment_id: str
    experiment_name: str
    source: Source
    folder: Store

    @property
    def tracked_as(self) -> str:
        """The tag that it shares with its children: the sweep's id, unless a copy of the sweep had that first."""
        return self.run.tags[SWEEP]

    @property
    def freed_mark(self) -> Path | None:
        """A file, as a deleted run takes no tag. None where the artifacts are not on this disk."""
        folder = artifacts.local_folder(self.run.artifact_uri)
        return folder.parent / "freed" if folder else None


def find_parents(client: Any, tracker: Tracker, root: Store, names: Iterable[str]) -> list[Parent]:
    """The live ones first. A server may hold a whole company's experiments, so there only the named are searched."""
    if tracker.is_server:
        experiments = [client.get_experiment_by_name(name) for name in dict.fromkeys(names)]
    else:
        experiments = list(pages(partial(client.search_experiments, ViewType.ALL)))
    named = {experiment.experiment_id: experiment.name for experiment in experiments if experiment}
    parents = []
    for found in search_runs(client, list(named), "role", "sweep") if named else ():
        if SWEEP in found.data.tags and (source := Source.read(found, root, tracker)):
            experiment_id = found.info.experiment_id
            folder = source.location(root, tracker)
            parents.append(Parent(Run.of(found), experiment_id, named[experiment_id], source, folder))
    return sorted(parents, key=lambda parent: parent.run.deleted)


def free(client: Any, parent: Parent) -> None:
    """Let go of the checkpoints and the model, whose hard links would keep their disk in use."""
    mark = parent.freed_mark
    if mark is None or mark.exists():
        return
    runs = _family(client, parent)
    for run in runs:
        artifacts.free(run)
        if run.status == "RUNNING" and not run.deleted:
            client.set_terminated(run.id, "KILLED")
    remove_unregistered(client, parent.experiment_id, {run.id for run in runs})
    with suppress(FileNotFoundError):  # No folder is made for it.
        mark.touch()


def retire(client: Any, parent: Parent) -> None:
    """MLflow can restore the runs. The parent goes last, so that a crash leaves the rest to be found."""
    free(client, parent)
    for run in sorted(_family(client, parent), key=lambda run: run.id == parent.run.id):
        if not run.deleted:
            discard(client, run)
    parent.run.deleted = True


def discard(client: Any, run: Run) -> None:
    if run.status == "RUNNING":
        client.set_terminated(run.id, "KILLED")
    client.delete_run(run.id)
    artifacts.free(run)


def _family(client: Any, parent: Parent) -> list[Run]:
    return [Run.of(found) for found in search_runs(client, [parent.experiment_id], SWEEP, parent.tracked_as)]
