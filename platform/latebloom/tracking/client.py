"""An MLflow client that sends no telemetry, and a database that is whole or absent."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from latebloom.tracking.location import QUIET, Tracker
from latebloom.tracking.relocation import follow_move

for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402


def open_client(tracker: Tracker) -> MlflowClient:
    database = tracker.database
    if database and not database.exists():
        _create(database, tracker)
    follow_move(tracker)
    return MlflowClient(tracker.uri)  # It takes MLFLOW_REGISTRY_URI for its registry, or else the same place.


class WatchedClient:
    """A client that calls `answered` after each call, so that a slow MLflow can be told from one that hangs."""

    def __init__(self, client: MlflowClient, answered: Callable[[], None]) -> None:
        self._client = client
        self._answered = answered

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            answer = getattr(self._client, name)(*arguments, **keywords)
            self._answered()
            return answer

        return call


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
