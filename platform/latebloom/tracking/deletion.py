"""Takes a sweep out of MLflow: its runs, their artifacts, its logged models and an experiment of its own."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from latebloom.storage.state import SweepState
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import SWEEP, storable

# isort: split
# These import MLflow, so they come after .client has switched its telemetry off.

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.parents import Parent, find_parents
from latebloom.tracking.runs import Run, pages, search_runs
from latebloom.tracking.sources import holds, is_same, root_of
from latebloom.tracking.tidying import tidy

_DELETED = "deleted"  # the role of a parent run that nothing is to look for any more
_REGISTERED = "latebloom.registered"  # a tag of a logged model
_IDS_AT_ONCE = 100


@dataclass
class Cleared:
    runs: int = 0
    notes: list[str] = field(default_factory=list)  # on what stays


def clear_sweep(tracker: Tracker, state: SweepState) -> Cleared:
    """Doing it again finishes what a crash left. `state` is empty where the record cannot be read."""
    client = open_client(tracker)
    root = root_of(state.folder)
    own_names = {storable(name) for name in (state.folder.name, state.sweep.get("name")) if name}
    shared = state.sweep.get("tracking", {}).get("experiment")
    names = [storable(shared)] if shared else []
    if not tracker.is_databricks:
        names += sorted(own_names)
    parents = find_parents(client, tracker, root, names)
    tidy(client, tracker, root, parents)  # A sweep that was renamed has its runs under the old name until now.
    clearing = _Clearing(client, tracker)
    for parent in parents:
        if _is_its_own(parent, state):
            clearing.clear_family(parent)
    for name in names:
        clearing.close_experiment(name, is_its_own=name != shared)
    return clearing.cleared


def _is_its_own(parent: Parent, state: SweepState) -> bool:
    source = parent.source
    is_kin = source.sweep_id == state.id
    if not is_same(parent.folder, state.folder):  # It has moved here, unless this is a copy.
        return is_kin and source.is_on_this_host and not holds(parent.folder, state.id) and source.leads_to(state)
    if source.is_on_this_host or source.sweep_id in state.retired:
        return True
    return is_kin and (source.leads_to(state) or source.is_newer_than(state))


class _Clearing:
    def __init__(self, client: Any, tracker: Tracker) -> None:
        self.cleared = Cleared()
        self._client = client
        self._tracker = tracker
        self._has_told_of_files = False

    def clear_family(self, parent: Parent) -> None:
        """The parent goes last, so that a crash leaves the rest to be found."""
        client = self._client
        runs = [Run.of(found) for found in search_runs(client, [parent.experiment_id], SWEEP, parent.tracked_as)]
        versions = list(self._registered_versions(runs))
        for version in versions:
            self.cleared.notes.append(f"The registered model models:/{version.name}/{version.version} stays.")
        self._clear_models(parent, runs, versions)
        for run in sorted(runs, key=lambda run: run.id == parent.run.id):
            if not any(version.source.startswith((run.artifact_uri, f"runs:/{run.id}")) for version in versions):
                self._remove_files(run.artifact_uri, run.id)
            if run.deleted:
                continue
            if run.status == "RUNNING":
                client.set_terminated(run.id, "KILLED")
            if run.id == parent.run.id:
                client.set_tag(run.id, "role", _DELETED)
            client.delete_run(run.id)
            self.cleared.runs += 1

    def close_experiment(self, name: str, is_its_own: bool) -> None:
        """MLflow keeps a deleted experiment's name taken, so it is renamed first."""
        client = self._client
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            return
        ids = [experiment.experiment_id]
        parents = [Run.of(found) for found in search_runs(client, ids, "role", _DELETED)]
        for parent in parents:
            if not parent.deleted:
                client.delete_run(parent.id)
        if not (is_its_own and parents) or client.search_runs(ids, max_results=1) or client.search_logged_models(ids):
            return
        client.rename_experiment(experiment.experiment_id, f"{name} (deleted {uuid.uuid4().hex[:8]})")
        client.delete_experiment(experiment.experiment_id)
        if not self._tracker.is_server and (folder := local_folder(experiment.artifact_location)):
            for empty in (folder / "models", folder):
                with suppress(OSError):
                    empty.rmdir()

    def _registered_versions(self, runs: list[Run]) -> Iterator[Any]:
        for start in range(0, len(runs), _IDS_AT_ONCE):
            ids = ", ".join(f"'{run.id}'" for run in runs[start : start + _IDS_AT_ONCE])
            yield from pages(partial(self._client.search_model_versions, f"run_id IN ({ids})"))

    def _clear_models(self, parent: Parent, runs: list[Run], versions: list[Any]) -> None:
        run_ids = {run.id for run in runs}
        for model in list(pages(partial(self._client.search_logged_models, [parent.experiment_id]))):
            if model.source_run_id not in run_ids or any(model.model_id in version.source for version in versions):
                continue
            if _REGISTERED in model.tags:
                self.cleared.notes.append(
                    f"{model.model_uri} stays, as it was registered, perhaps in another registry."
                )
            else:
                self._remove_files(model.artifact_location, model.model_id)
                self._client.delete_logged_model(model.model_id)

    def _remove_files(self, location: str, owner: str) -> None:
        """MLflow keeps them in OWNER/artifacts. Any other place may be shared."""
        if location.rstrip("/").split("/")[-2:] != [owner, "artifacts"]:
            return
        try:
            if folder := local_folder(location):
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder.parent)
            else:
                get_artifact_repository(location, self._tracker.uri).delete_artifacts()
        except Exception as error:  # Many a store lets its users write and not delete.
            if not self._has_told_of_files:
                self._has_told_of_files = True
                self.cleared.notes.append(
                    f"Some artifacts stay, such as {location}: {self._tracker.explain(error)}. "
                    "`mlflow gc` removes those of deleted runs."
                )
