"""An MLflow client that sends no telemetry, and a database that is whole or absent."""

import os
import sqlite3
import uuid
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from latebloom.storage.store import Store
from latebloom.tracking.location import QUIET, Tracker, cache_folder
from latebloom.tracking.relocation import follow_move

for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient, __version__  # noqa: E402

_EMPTY_DATABASE = f"empty-mlflow-{__version__}.db.z"  # in the cache folder. Compression gives it a checksum.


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
        if content := _cached_database():
            Store(draft.parent).write(draft.name, content, durable=True)
        else:
            MlflowClient(tracker.uri + suffix).search_experiments(max_results=1)
            _cache_database(draft)
        try:
            os.link(draft, database)  # Unlike a rename, this loses to another sweep that got there first.
        except OSError:
            if not database.exists():
                draft.replace(database)
    finally:
        draft.unlink(missing_ok=True)


def _cached_database() -> bytes | None:
    """The migrations take over a second, and come to the same for every database of one version of MLflow."""
    try:
        return zlib.decompress((cache_folder() / _EMPTY_DATABASE).read_bytes())
    except (OSError, RuntimeError, zlib.error):  # RuntimeError: the user has no home.
        return None


def _cache_database(database: Path) -> None:
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        # The default experiment names the working directory. MLflow makes it again when it opens the database.
        connection.execute("DELETE FROM experiments")
        connection.execute("VACUUM")
    with suppress(OSError, RuntimeError):
        Store(cache_folder()).write(_EMPTY_DATABASE, zlib.compress(database.read_bytes()))
