"""Points a database at its artifacts again after their results folder was moved or copied.

MLflow stores absolute paths and has no call that changes one, so this is the one place that writes its tables itself.
"""

import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import sqlalchemy

from latebloom.storage.record_files import FOLDER as RECORD
from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.location import ARTIFACTS, Tracker
from latebloom.tracking.names import SOURCE

logger = logging.getLogger(__name__)

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def follow_move(tracker: Tracker) -> None:
    """Call it before MLflow opens the database, whose file it may replace."""
    if tracker.is_server:
        return
    engine = sqlalchemy.create_engine(tracker.uri, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        if not sqlalchemy.inspect(connection).has_table("experiments"):
            return
        experiments = connection.execute(sqlalchemy.text("SELECT * FROM experiments")).all()
        moves = {each.artifact_location: new for each in experiments if (new := _moved_to(connection, tracker, each))}
    if not moves:
        return
    if tracker.database:
        _unshare(tracker.database)
    with engine.begin() as connection:
        for old, new in moves.items():
            logger.info("MLflow's artifacts have moved from %s to %s.", old, new)
            for table, column in _PATH_COLUMNS:
                changed = f"REPLACE({column}, :old, :new)"
                statement = sqlalchemy.text(f"UPDATE {table} SET {column} = {changed} WHERE {column} <> {changed}")
                connection.execute(statement, {"old": old, "new": new.as_uri()})


def _moved_to(connection: Any, tracker: Tracker, experiment: Any) -> Path | None:
    old = local_folder(experiment.artifact_location or "")
    if old is None or old.parent.name != ARTIFACTS:
        return None
    if tracker.database:  # A database in the results folder came along with it, also if the original is still there.
        new = tracker.database.parent / ARTIFACTS / old.name
        if new.resolve() == old.resolve():
            return None
        if _holds_runs(connection, experiment, new) or _is_at_home(connection, experiment, tracker.database, old):
            return new
    ours = local_folder(str(tracker.artifacts))
    if ours and not os.path.exists(old) and _holds_runs(connection, experiment, ours / old.name):
        return ours / old.name
    return None


def _holds_runs(connection: Any, experiment: Any, folder: Path) -> bool:
    query = sqlalchemy.text("SELECT run_uuid FROM runs WHERE experiment_id = :id")
    run_ids = connection.execute(query, {"id": experiment.experiment_id}).scalars().all()
    return any((folder / run_id).exists() for run_id in run_ids)


def _is_at_home(connection: Any, experiment: Any, database: Path, old: Path) -> bool:
    """For a copy that left out the artifacts: whether the experiment's sweeps lie beside the database."""
    query = sqlalchemy.text(
        "SELECT value FROM tags JOIN runs USING (run_uuid) WHERE experiment_id = :id AND key = :key"
    )
    sources = connection.execute(query, {"id": experiment.experiment_id, "key": SOURCE}).scalars().all()
    if not sources:
        return os.path.isdir(database.parent / experiment.name / RECORD)
    beside = ["/" not in source for source in sources]  # Only a folder elsewhere is named by its path.
    return all(beside) or (any(beside) and os.path.exists(old.parents[1] / database.name))


def _unshare(database: Path) -> None:
    """After `cp -al`, the copy's database is the original's very file."""
    if database.stat().st_nlink > 1:
        draft = database.with_name(f"{database.name}.{uuid.uuid4().hex}.part")
        shutil.copy(database, draft)
        draft.replace(database)
