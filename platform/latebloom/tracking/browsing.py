"""What `latebloom ui` needs of MLflow: that it is up to date, and which experiments it holds."""

import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.mlflow_sync import MlflowSync
from latebloom.tracking.sync_lock import SyncLock
from latebloom.tracking.view import latest_parent

# isort: split
# These import MLflow, so they come after .client has switched its telemetry off.

from latebloom.tracking.parents import find_parents
from latebloom.tracking.placement import experiment_name
from latebloom.tracking.sources import Source, is_same, present_name
from latebloom.tracking.tidying import tidy

_PATIENCE_SECONDS = 60


class Listing(NamedTuple):
    experiment: Any
    parent: Any  # the run to open it on, or None
    sweep: str | None  # the name of its folder, if that is in the results folder


def catch_up(tracker: Tracker, root: Store, states: Sequence[SweepState]) -> list[str]:
    """Returns lines to show. A sweep that another process is syncing is left to it."""
    warnings = []
    notes = []
    if not states:  # Syncing any sweep does this too.
        client = open_client(tracker)
        warnings += tidy(client, tracker, root, find_parents(client, tracker, root, []))
    for state in sorted(states, key=lambda state: present_name(state) != state.name):  # originals before their copies
        with SyncLock(state.folder, tracker) as lock:
            if lock.try_acquire():
                sync = MlflowSync(tracker)
                sync.update(state, live=state.status == "running")
                warnings += sync.warnings
                notes += sync.notes
    return [*notes, *(f"Warning: {warning}" for warning in dict.fromkeys(warnings))]


def await_new_sweeps(tracker: Tracker, root: Store, states: Sequence[SweepState]) -> None:
    """A search that has just begun is being added to MLflow by its own sync process."""
    for state in states:
        deadline = min(state.opened, time.time()) + _PATIENCE_SECONDS
        while state.status == "running" and time.time() < deadline and not sweep_listing(tracker, root, state):
            time.sleep(0.5)


def sweep_listing(tracker: Tracker, root: Store, state: SweepState) -> list[Listing]:
    """Its own runs, or those of the sweep that it is a copy of. Empty if it has none yet."""
    client = open_client(tracker)
    name = experiment_name(tracker, state, recorded=True)
    parents = find_parents(client, tracker, root, [name, state.name])
    kin = [parent for parent in parents if parent.source.sweep_id == state.id and not parent.run.deleted]
    kin.sort(key=lambda parent: not is_same(parent.folder, state.folder))
    return [
        Listing(client.get_experiment(each.experiment_id), client.get_run(each.run.id), state.folder.name)
        for each in kin[:1]
    ]


def experiments(tracker: Tracker, root: Store, name: str | None, most: int) -> list[Listing]:
    """The experiment of that name or else all of them, the newest first. The first `most` have their parents."""
    client = open_client(tracker)
    found = [client.get_experiment_by_name(name)] if name else client.search_experiments(max_results=200)
    active = [each for each in found if each and each.lifecycle_stage == "active"]
    listed = [each for each in active if name or each.experiment_id != "0"]  # MLflow's own, and empty
    listed.sort(key=lambda each: -(each.creation_time or 0))
    parents = [latest_parent(client, each.experiment_id) for each in listed[:most]]
    return [Listing(each, parent, _sweep_of(parent, root, tracker)) for each, parent in zip_longest(listed, parents)]


def _sweep_of(parent: Any, root: Store, tracker: Tracker) -> str | None:
    source = Source.read(parent, root, tracker) if parent else None
    if source is None:
        return None
    folder = source.location(root, tracker)
    return folder.name if is_same(root / folder.name, folder) and folder.names() else None
