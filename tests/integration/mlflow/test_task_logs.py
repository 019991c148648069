"""What a task logs by its own MLflow calls, and text of any kind, arrive in the trial's run."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from latebloom.storage.events import TaskLogged, TrialEnded, TrialPaused, TrialStarted, WorkerLost
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState
from latebloom.tracking.artifacts import local_folder
from support.checks import mlflow_runs
from support.tracking import evaluated, invent, sync_of, synced

pytestmark = pytest.mark.slow

STARTED = TrialStarted(trial="t0001", until=5000)


def logged(*metrics, **more):
    return TaskLogged(trial="t0001", metrics=metrics, **more)


def follow(dir, events, **keys):
    """Syncs after every event, and then afresh. Returns the run, and a function that gives a metric's history."""
    folder = invent(dir, metrics=(), then=events, **keys).folder
    state, sync = SweepState(folder), sync_of(dir)
    for event in RecordReader(folder).read():
        state.apply(event)
        sync.update(state, live=True)
    assert sync.warnings == synced(dir).warnings == []
    client, _, children = mlflow_runs(dir, "s")

    def history(name):
        entries = client.get_metric_history(children["t0001"].info.run_id, name)
        return [(entry.step, entry.value) for entry in sorted(entries, key=lambda entry: entry.timestamp)]

    return children["t0001"], history


def test_each_value_arrives_once_through_pauses_and_retries(dir):
    def epoch(number, noise=0.0):
        calls = logged(("curve", number + noise, number), ("stepless", number % 2, 0), ("batch", number, 1))
        return [calls, evaluated(number, {"val/loss": 1.0})]

    built = logged(("size", 7, 0))
    lost, paused = WorkerLost(trial="t0001", detail=""), TrialPaused(trial="t0001", detail="")
    events = [built, *epoch(1), *epoch(2), lost, STARTED, built, *epoch(2, noise=0.5), paused, STARTED, built]
    _, history = follow(dir, [*events, *epoch(3), logged(("twice", 1, 0), ("twice", 1, 0), ("twice", 0, 0))])
    assert history("curve") == [(1, 1), (2, 2), (3, 3)]
    assert history("stepless") == [(0, 1), (0, 0), (0, 1)]
    assert history("batch") == [(1, 1), (1, 2), (1, 3)]
    assert history("size") == [(0, 7)] and history("twice") == [(0, 1), (0, 1), (0, 0)]


def test_the_tasks_names_never_displace_ours(dir):
    params = {"lr": "0.5", "flag": "True", "rate": "1", "acc@5": "x"}
    tags = {"role": "mine", "latebloom.key": "x", "mlflow.parentRunId": "x", **{f"tag{n}": "y" for n in range(150)}}
    events = [
        logged(("val/loss", 9, 1), ("val/acc", 9, 1), ("test/acc", 9, 1), ("val/mine", 3, 1), params=params, tags=tags),
        evaluated(1, {"val/loss": 1.0, "val/acc": 0.5}),
        logged(params={"rate": "2"}),
    ]
    run, history = follow(dir, events, params={"lr": 0.1, "flag": True})
    assert run.data.metrics == {
        "val/loss": 1,
        "best/val/loss": 1,
        "val/acc": 0.5,
        "val/mine": 3,
        "task/val/loss": 9,
        "task/val/acc": 9,
        "task/test/acc": 9,
    }
    assert history("val/loss") == [(1, 1)]
    assert {"lr": "0.1", "task.lr": "0.5", "flag": "true", "rate": "1"}.items() < run.data.params.items()
    assert len(run.data.params) == 5
    assert {"role": "trial", "task.role": "mine", "latest.rate": "2", "tag149": "y"}.items() < run.data.tags.items()


def test_the_tasks_files_arrive_beside_ours_and_go_with_the_sweep(dir):
    files = {"plots/a.txt": "a", "config.json": "mine", "checkpoints/mine/b.txt": "b"}
    for name, text in files.items():
        (dir / "s/trials/t0001/artifacts" / name).parent.mkdir(parents=True, exist_ok=True)
        (dir / "s/trials/t0001/artifacts" / name).write_text(text)
    events = [evaluated(1, {"val/loss": 1.0}), *(logged(artifacts=[name]) for name in files)]
    folder = local_folder(follow(dir, events, params={"lr": 0.1})[0].info.artifact_uri)
    assert json.loads((folder / "config.json").read_text())["params"] == {"lr": 0.1}
    arrived = ["plots/a.txt", "task/config.json", "task/checkpoints/mine/b.txt"]
    assert [(folder / name).read_text() for name in arrived] == list(files.values())
    shutil.rmtree(dir / "s")
    sync_of(dir).update(invent(dir, "other"), live=True)
    assert [file.name for file in folder.rglob("*") if file.is_file()] == ["config.json"]


def test_stray_bytes_nul_and_keys_of_any_type_are_tracked(dir):
    one, other = os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"caf\xe8.png")
    names = [one, other, "a\0b", ""]
    ended = TrialEnded(trial="t0001", reason="error", detail=f"no {one}\0", traceback=f"Error: {one}")
    metrics = [{"val/loss": 1.0, **dict.fromkeys(names, 2.0)}]
    state = invent(dir, params=dict.fromkeys(names, one), metrics=metrics, then=[ended])
    odd = [{1: "a", "1": "b", None: b"\xe9", (1, 2): {2.5, 1}}]
    state.trials["t0001"] = replace(state.trials["t0001"], params={**state.trials["t0001"].params, "odd": odd})
    sync = sync_of(dir)
    sync.update(state, live=False)
    run = mlflow_runs(dir, "s")[2]["t0001"]
    assert sync.warnings == [] and run.data.tags["detail"] == r"no caf\udce9.png\0"
    assert json.loads(run.data.params.pop("odd")) == [
        {"1 (int)": "a", "1": "b", "null": r"b'\xe9'", "[1, 2]": [1, 2.5]}
    ]
    assert list(run.data.params.values()) == [r"caf\udce9.png"] * 4
    assert sorted(run.data.metrics.values()) == [1, 1, 2, 2, 2, 2]
    folder = local_folder(run.info.artifact_uri)
    assert json.loads((folder / "config.json").read_text())["params"][other] == one
    assert (folder / "traceback.txt").read_text() == r"Error: caf\udce9.png"
