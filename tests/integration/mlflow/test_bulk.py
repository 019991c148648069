"""The bulk writer leaves in a SQLite database what MLflow's own client does."""

import math
import random
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from latebloom.storage.store import Store
from latebloom.tracking import bulk
from latebloom.tracking.client import open_client
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.runs import Run
from support.checks import assert_whole, mlflow_runs
from support.searches import search_locally, sweep_of
from support.tracking import invent, sync_of

pytestmark = pytest.mark.slow

NAMES = ["val/loss", "Val/Loss", "acc@5", "größe", "精度", "a/../b", "it's", "x" * 300]
VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1.5, 5e-324, sys.float_info.max, 0.1]
TEXTS = ["", "007", "1e3", "a'b\"c", "nul\0", "\udcff", "y" * 10_000, None, True, [1, 2]]


def contents(client, experiment_id):
    """As text, in which NaN equals itself. The runs' random ids give way to their names."""
    runs = client.search_runs([experiment_id])
    shown = []
    for run in runs:
        stored = client.get_run(run.info.run_id).to_dictionary()
        data = {kind: sorted(entries.items()) for kind, entries in stored.pop("data").items()}
        histories = [
            [(key, each.step, each.timestamp, each.value) for each in client.get_metric_history(run.info.run_id, key)]
            for key in sorted(run.data.metrics)
        ]
        shown.append(repr([stored, data, histories]))
    return sorted(without_ids(text, runs) for text in shown)


def rows(database, runs):
    """Also the columns that the client does not show."""
    with closing(sqlite3.connect(database)) as connection:
        tables = ("runs", "params", "tags", "metrics", "latest_metrics")
        found = [(table, row) for table in tables for row in connection.execute(f"SELECT * FROM {table}")]
    return sorted(without_ids(repr(each), runs) for each in found)


def without_ids(text, runs):
    for run in runs:
        text = text.replace(run.info.run_id, run.info.run_name)
    return text


def write_at_random(writer, experiment_id, seed, flush):
    from mlflow.entities import Metric

    from latebloom.tracking.names import safe_key

    draws = random.Random(seed)
    runs = [Run.of(writer.create_run(experiment_id, 5 + n, {"role": "trial"}, f"run {n}")) for n in range(3)]
    for turn in range(24):
        run = draws.choice(runs)
        metrics = [
            Metric(safe_key(draws.choice(NAMES)), draws.choice(VALUES), draws.randint(1, 2), draws.randint(-1, 1))
            for _ in range(draws.choice([0, 3, 12]))
        ]
        tags = {draws.choice(NAMES): draws.choice(TEXTS), **({"mlflow.runName": "renamed"} if turn == 9 else {})}
        run.set_status(writer, draws.choice(["RUNNING", "FINISHED", "KILLED", "FAILED"]), 100 + turn)
        run.write(writer, metrics, {draws.choice(NAMES): draws.choice(TEXTS)}, tags)
        if draws.random() < 0.4:
            flush()
    flush()


@pytest.mark.parametrize("seed", range(2))
def test_the_same_calls_leave_the_same_rows_as_the_clients(tmp_path, empty_database, seed):
    left = []
    for way in ("client", "bulk"):
        (tmp_path / way).mkdir()
        database = shutil.copy(empty_database, tmp_path / way / "mlflow.db")
        client = open_client(locate_tracker(Store(tmp_path / way), None))
        experiment = client.get_experiment(client.create_experiment("e", (tmp_path / "50% #1?").as_uri()))
        if way == "bulk":
            writer = bulk.BulkWriter.open(database, experiment)
            assert writer, "MLflow has a new schema. Add it to KNOWN_REVISIONS, which these tests then check."
            write_at_random(writer, experiment.experiment_id, seed, writer.flush)
        else:
            write_at_random(client, experiment.experiment_id, seed, lambda: None)
        runs = client.search_runs([experiment.experiment_id])
        assert len(runs) == 3
        left.append((contents(client, experiment.experiment_id), rows(database, runs)))
    assert left[0] == left[1]


def test_a_search_followed_live_is_the_same_under_an_unknown_schema(tmp_path, empty_database, monkeypatch):
    syncs = [sync_of(tmp_path, f"sqlite:///{shutil.copy(empty_database, tmp_path / name)}") for name in "ab"]

    def update(state, live):
        syncs[0].update(state, live)
        with monkeypatch.context() as patch:
            patch.setattr(bulk, "KNOWN_REVISIONS", ())
            patch.setattr(bulk.BulkWriter, "__init__", None)
            syncs[1].update(state, live)

    def follow(run, messages):
        update(run.state, live=True)
        return messages

    sweep = sweep_of(search={"trials": 3}, epochs=4, tracking={"model": False})
    update(search_locally(tmp_path, sweep, intercept=follow).state, live=False)
    left = []
    for sync in syncs:
        for run in sync.client.search_runs([sync.experiment_id]):
            sync.client.delete_tag(run.info.run_id, "latebloom.digest")  # It covers the parent's random id.
        left.append(contents(sync.client, sync.experiment_id))
    assert left[0] == left[1] and len(left[0]) == 4


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_crash_at_a_transaction_loses_and_repeats_nothing(dir, monkeypatch, took_effect):
    state = search_locally(dir, sweep_of(search={"trials": 3}, epochs=3)).state
    sync = sync_of(dir)
    real = bulk.BulkWriter.flush
    calls = []

    def crashing(writer):
        calls.append(writer)
        if len(calls) != 3 or took_effect:
            real(writer)
        if len(calls) == 3:
            raise TimeoutError

    monkeypatch.setattr(bulk, "_ROWS_AT_ONCE", 1)
    monkeypatch.setattr(bulk.BulkWriter, "flush", crashing)
    with pytest.raises(TimeoutError):
        sync.update(state, live=False)
    assert len(mlflow_runs(dir, "s")[2]) == 1 + took_effect
    sync.update(state, live=False)
    assert_whole(dir, "s", trials=3)
    before = rows(dir / "mlflow.db", runs=[])
    sync_of(dir).update(state, live=False)
    assert rows(dir / "mlflow.db", runs=[]) == before


def test_a_run_that_is_deleted_meanwhile_is_left_as_it_was_and_made_again(dir):
    state = invent(dir)
    sync = sync_of(dir)
    sync.update(state, live=True)
    deleted = sync.run_of(state.trials["t0001"]).id
    sync.client.delete_run(deleted)
    sync.update(state, live=False)
    assert sync.client.get_run(deleted).info.status == "RUNNING"
    again = mlflow_runs(dir, "s")[2]["t0001"]
    assert again.info.run_id != deleted and again.info.status == "KILLED" and again.data.metrics["val/loss"] == 1
