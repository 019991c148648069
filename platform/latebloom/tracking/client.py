"""An MLflow client that sends no telemetry, and a database that is whole or absent."""

import os
import uuid
from pathlib import Path

from latebloom.tracking.location import QUIET, Tracker

for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402


def open_client(tracker: Tracker) -> MlflowClient:
    database = tracker.database
    if database and not database.exists():
        _create(database, tracker)
    return MlflowClient(tracker.uri, tracker.uri)


def _create(database: Path, tracker: Tracker) -> None:
    """MLflow builds its tables by a long series of migrations, and cannot open a file left halfway through them."""
    database.parent.mkdir(parents=True, exist_ok=True)
    suffix = f".{uuid.uuid4().hex}.part"
    draft = database.with_name(database.name + suffix)
    try:
        MlflowClient(tracker.uri + suffix).search_experiments(max_results=1)
        try:
            os.link(draft, database)  # Unlike a rename, this loses to another sweep that got there first.
        except OSError:
            if not database.exists():
                draft.replace(database)
    finally:
        draft.unlink(missing_ok=True)
