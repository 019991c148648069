"""What `latebloom ui` needs of MLflow: that it is up to date, and which experiments it holds."""

from collections.abc import Sequence
from typing import Any

from latebloom.storage.state import SweepState
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.mlflow_sync import MlflowSync
from latebloom.tracking.sync_lock import SyncLock


def catch_up(tracker: Tracker, states: Sequence[SweepState]) -> list[str]:
    """Returns warnings. A sweep that another process is syncing is left to it."""
    warnings = []
    for state in states:
        with SyncLock(state.folder, tracker) as lock:
            if lock.try_acquire():
                sync = MlflowSync(tracker)
                sync.update(state, live=state.status == "running")
                warnings += sync.warnings
    return warnings


def experiments(tracker: Tracker, name: str | None) -> tuple[Any, list[Any]]:
    """A client, and the experiment of that name or else all of them, the newest first."""
    client = open_client(tracker)
    found = [client.get_experiment_by_name(name)] if name else client.search_experiments(max_results=200)
    active = [each for each in found if each and each.lifecycle_stage == "active"]
    listed = [each for each in active if name or each.experiment_id != "0"]  # MLflow's own, and empty
    return client, sorted(listed, key=lambda each: -(each.creation_time or 0))
