"""What must hold of every finished sweep, read from its Parquet tables and from MLflow as a user would."""

import math
from collections import Counter

import pyarrow.parquet as pq

from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker


def table(dir, name, which):
    import pyarrow as pa

    return pq.read_table(pa.BufferReader(Store(dir).read(f"{name}/{which}.parquet"))).to_pylist()


def curves(dir, name, metric="val/loss"):
    found = {}
    for row in table(dir, name, "metrics"):
        found.setdefault(row["trial"], []).append((row["epoch"], row[metric]))
    return found


def mlflow_runs(dir, name, tracking_uri=None):
    """The client, the parent run, and the child runs by name, which must be unique."""
    from mlflow import MlflowClient

    client = MlflowClient(locate_tracker(Store(dir), tracking_uri).uri)
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], max_results=5000)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run is not parent]
    assert {run.data.tags["mlflow.parentRunId"] for run in children} <= {parent.info.run_id}
    assert max(Counter(run.info.run_name for run in children).values(), default=1) == 1
    return client, parent, {run.info.run_name: run for run in children}


def assert_whole(dir, name, tracking_uri=None, trials=None, metric="val/loss"):
    """Every trial is there, each evaluation once in Parquet and in MLflow, one run per trial, none RUNNING."""
    rows, recorded = table(dir, name, "trials"), curves(dir, name, metric)
    assert len({row["trial"] for row in rows}) == len(rows) > 0
    assert trials in (None, sum(not row["confirms"] for row in rows))
    assert not [row for row in rows if row["state"] == "running" or row["reason"] == "interrupted"]
    client, parent, children = mlflow_runs(dir, name, tracking_uri)
    assert children.keys() == {row["trial"] for row in rows}
    assert "RUNNING" not in {run.info.status for run in [parent, *children.values()]}
    for row in rows:
        curve = recorded.get(row["trial"], [])
        assert [epoch for epoch, _ in curve] == list(range(1, row["epochs"] + 1))
        history = client.get_metric_history(children[row["trial"]].info.run_id, metric)
        tracked = sorted((entry.step, entry.value) for entry in history)
        assert [step for step, _ in tracked] == [epoch for epoch, _ in curve]
        assert all(a == b or not math.isfinite(b) for (_, a), (_, b) in zip(tracked, curve, strict=True))
    return rows
