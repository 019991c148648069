"""Writes many runs into a SQLite database in one transaction, leaving the rows that MLflow's client would.

The client spends dozens of statements and several commits on each call, and an object on each value. What it stores can
change with MLflow's schema, so this serves only the revisions that tests/integration/mlflow/test_bulk.py has compared.
"""

import math
import sqlite3
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from mlflow.entities import Experiment, Metric, Param, Run, RunData, RunInfo, RunTag
from mlflow.exceptions import MlflowException

KNOWN_REVISIONS = ("f4a9b2c7d1e6",)
_ROWS_AT_ONCE = 20_000  # Others cannot write the database during a transaction, so each takes well under a second.
_BUSY_SECONDS = 20  # as MLflow waits
_RUN_NAME = "mlflow.runName"
_USER = "unknown"


def _insert(model: Any, columns: str) -> str:
    names = [model.__table__.columns[name].name for name in columns.split()]
    return f"INSERT INTO {model.__tablename__} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"


def _statements() -> dict[str, str]:
    """By the kind of row that each takes, in the order in which they must run."""
    # Not at the top: an MLflow with another schema may lack these.
    from mlflow.store.tracking.dbmodels.models import SqlLatestMetric, SqlMetric, SqlParam, SqlRun, SqlTag

    run = (
        "run_uuid name experiment_id start_time artifact_uri user_id status lifecycle_stage "
        "source_type source_name source_version entry_point_name"
    )
    text = "key value run_uuid"
    metric = "step timestamp value is_nan key run_uuid"
    return {
        "run": _insert(SqlRun, run),
        "status": f"UPDATE {SqlRun.__tablename__} SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?",
        "name": f"UPDATE {SqlRun.__tablename__} SET name = ? WHERE run_uuid = ?",
        "param": f"{_insert(SqlParam, text)} ON CONFLICT DO NOTHING",
        "tag": f"{_insert(SqlTag, text)} ON CONFLICT (key, run_uuid) DO UPDATE SET value = excluded.value",
        "metric": f"{_insert(SqlMetric, metric)} ON CONFLICT DO NOTHING",
        "latest": (
            f"{_insert(SqlLatestMetric, metric)} ON CONFLICT (key, run_uuid) DO UPDATE SET "
            "step = excluded.step, timestamp = excluded.timestamp, value = excluded.value, is_nan = excluded.is_nan "
            "WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"
        ),
    }


class BulkWriter:
    """Has the client's calls that write a run. They take effect together, at `flush`.

    Keys and texts are not checked, so they must come from `safe_key` and `safe_value`.
    """

    def __init__(self, database: Path, experiment: Experiment) -> None:
        self._database = database
        self._experiment = experiment
        self._statements = _statements()
        self._rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._run_ids: set[str] = set()

    @classmethod
    def open(cls, database: Path, experiment: Experiment) -> Self | None:
        """None if the database has another schema."""
        with closing(_connect(database)) as connection:
            (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
        return cls(database, experiment) if revision in KNOWN_REVISIONS else None

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._rows.values())) >= _ROWS_AT_ONCE

    def create_run(self, experiment_id: str, start_time: int, tags: dict[str, str], run_name: str) -> Run:
        from mlflow.utils.uri import append_to_uri_path

        run_id = uuid.uuid4().hex
        start_time = start_time or _now()
        uri = append_to_uri_path(self._experiment.artifact_location, run_id, "artifacts")
        as_created = (_USER, "RUNNING", "active", "UNKNOWN", "", "", "")
        self._rows["run"].append((run_id, run_name, int(experiment_id), start_time, uri, *as_created))
        listed = [RunTag(key, value) for key, value in {**tags, _RUN_NAME: run_name}.items()]
        self._rows["tag"] += [(tag.key, tag.value, run_id) for tag in listed]
        self._run_ids.add(run_id)
        info = RunInfo(run_id, experiment_id, _USER, "RUNNING", start_time, None, "active", uri, run_name)
        return Run(info, RunData(tags=listed))

    def update_run(self, run_id: str, status: str) -> None:
        self._rows["status"].append((status, None, run_id))
        self._run_ids.add(run_id)

    def set_terminated(self, run_id: str, status: str, end_time: int) -> None:
        self._rows["status"].append((status, end_time or _now(), run_id))
        self._run_ids.add(run_id)

    def log_batch(
        self,
        run_id: str,
        metrics: Sequence[Metric] = (),
        params: Sequence[Param] = (),
        tags: Sequence[RunTag] = (),
        synchronous: bool = True,
    ) -> None:
        self._rows["param"] += [(param.key, param.value, run_id) for param in params]
        self._rows["tag"] += [(tag.key, tag.value, run_id) for tag in tags]
        self._rows["name"] += [(tag.value, run_id) for tag in tags if tag.key == _RUN_NAME and tag.value]
        self._add_metrics(run_id, metrics)
        self._run_ids.add(run_id)

    def _add_metrics(self, run_id: str, metrics: Iterable[Metric]) -> None:
        history = self._rows["metric"]
        latest: dict[str, tuple[Any, ...]] = {}
        for metric in metrics:
            key = metric.key
            value = float(metric.value)
            is_nan = 0  # SQLite's driver takes much longer over a bool.
            if math.isnan(value):
                value = 0.0
                is_nan = 1
            elif math.isinf(value):
                value = math.copysign(sys.float_info.max, value)
            row = (metric.step, metric.timestamp, value, is_nan, key, run_id)
            history.append(row)
            if key not in latest or row[:3] > latest[key][:3]:
                latest[key] = row
        self._rows["latest"] += latest.values()

    def flush(self) -> None:
        """All or nothing. Like the client, it refuses a run or an experiment that has been deleted."""
        rows = self._rows
        run_ids = self._run_ids
        self._rows = defaultdict(list)
        self._run_ids = set()
        if not run_ids:
            return
        with closing(_connect(self._database)) as connection, connection:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA cache_size = -65536")  # in KiB. Pages that spill would lock out readers.
            connection.execute("BEGIN IMMEDIATE")
            _require_active(connection, "experiments", "experiment_id", [self._experiment.experiment_id])
            _require_active(connection, "runs", "run_uuid", run_ids - {row[0] for row in rows["run"]})
            for kind, statement in self._statements.items():
                connection.executemany(statement, rows[kind])


def _connect(database: Path) -> sqlite3.Connection:
    """A database that has gone is an error, where SQLite would leave an empty file in its place."""
    address = f"{database.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)


def _require_active(connection: sqlite3.Connection, table: str, column: str, ids: Iterable[str]) -> None:
    query = f"SELECT lifecycle_stage FROM {table} WHERE {column} = ?"
    for each in ids:
        if connection.execute(query, (each,)).fetchone() != ("active",):
            raise MlflowException.invalid_parameter_value(f"{each} has been deleted from MLflow's {table}.")


def _now() -> int:
    return int(time.time() * 1000)
