"""An artifact store or a server that fails or is slow holds up nothing else, and the user is told."""

import logging
import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from latebloom.errors import InputError
from latebloom.storage.events import TaskLogged
from latebloom.storage.store import Store
from latebloom.tracking import sync_process
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker, locate_tracker
from latebloom.tracking.sync_process import SyncProcess
from support.checks import assert_whole, mlflow_runs
from support.commands import wait_for
from support.searches import search_locally, sweep_of
from support.tracking import invent, sync_of, synced, web_server

pytestmark = pytest.mark.slow


def keep_artifacts_at(address, dir):
    client = open_client(locate_tracker(Store(dir), None))
    client.create_experiment("s", f"{address}/api/2.0/mlflow-artifacts/artifacts/s")


def test_a_failed_upload_blocks_nothing_and_is_made_up_for_once(dir):
    refused, arrived = ["config.json", "model.pth"], []

    def store(method, path, body):
        if method != "PUT" or path.endswith(tuple(refused)):
            return 403 if method == "PUT" else 404, b"{}"
        arrived.append(path)
        return 200, b"{}"

    search_locally(dir, sweep_of(search={"trials": 2}, epochs=2))
    with web_server(store) as address:
        keep_artifacts_at(address, dir)
        sync = synced(dir)
        assert_whole(dir, "s", trials=2)
        assert "model could not be logged" in sync.warnings[0] and "did not take config.json" in sync.warnings[1]
        assert sum(path.endswith("checkpoints/best/model.pt") for path in arrived) == 1
        refused.clear()
        arrived.clear()
        sync = synced(dir)
        assert sync.warnings == [] and mlflow_runs(dir, "s")[1].data.tags["model"] == sync.model != ""
        assert [path.rpartition("/")[2] for path in arrived if "/models/" not in path] == ["config.json"] * 2
        arrived.clear()
        synced(dir)
        assert arrived == []


def test_a_slow_upload_holds_up_no_metric_or_status_and_finishes(dir):
    released, arrived = threading.Event(), {}

    def store(method, path, body):
        if method == "PUT" and released.wait(60):
            arrived[path.rpartition("/artifacts/")[2]] = body
        return 200, b"{}"

    Store(dir).write("s/trials/t0001/artifacts/plots/a.txt", b"a")
    state = invent(dir, params={"lr": 1}, then=[TaskLogged(trial="t0001", artifacts=["plots/a.txt"])])
    with web_server(store) as address, ThreadPoolExecutor(1) as pool:
        keep_artifacts_at(address, dir)
        sync = sync_of(dir)
        sync.update(state, live=True)
        assert mlflow_runs(dir, "s")[2]["t0001"].data.metrics["val/loss"] == 1
        last_pass = pool.submit(sync.update, state, live=False)
        wait_for(lambda: sync.is_uploading, 60)
        _, parent, children = mlflow_runs(dir, "s")
        assert parent.info.status == children["t0001"].info.status == "KILLED" and not arrived
        released.set()
        last_pass.result(60)
    assert arrived.keys() == {"sweep.json", "config.json", "checkpoints/manifest.json", "plots/a.txt"}
    assert arrived["plots/a.txt"] == b"a" and sync.warnings == []


def test_the_driver_waits_for_an_upload_for_longer_than_for_silence(dir, monkeypatch):
    begun, released = threading.Event(), threading.Event()

    def store(method, path, body):
        if method == "PUT":
            begun.set()
            released.wait(60)
        return 200, b"{}"

    state = invent(dir)
    monkeypatch.setattr(sync_process, "_SILENT_SECONDS", 3)
    with web_server(store) as address, SyncProcess(state.folder, locate_tracker(Store(dir), None)) as process:
        keep_artifacts_at(address, dir)
        process.start()
        process.finish()
        assert begun.wait(200)
        threading.Timer(4, released.set).start()
        assert process.wait() == [] and process.caught_up and released.is_set()


def test_a_refusal_and_a_crash_are_told_during_the_search_without_the_password(dir, caplog, capsys):
    caplog.set_level(logging.DEBUG, "latebloom")  # as under --verbose
    said = queue.SimpleQueue()
    with web_server(lambda *_: (401, b"hunter2 is wrong")) as address:
        tracker = locate_tracker(Store(dir), address.replace("//", "//me:hunter2@"))
        with SyncProcess(invent(dir).folder, tracker) as process:
            process.start(said.put)
            refusal = said.get(timeout=200)
            (child,) = [each for each in psutil.Process().children() if "sync_main" in " ".join(each.cmdline())]
            child.kill()
            crash = said.get(timeout=60)
            (at_the_end,) = process.wait()
    assert f"MLflow at {address} " in refusal and "Check MLFLOW_TRACKING_TOKEN" in refusal
    assert "ended with status -9" in crash and "MlflowException" in crash and not process.caught_up
    logs = capsys.readouterr().err
    assert "Traceback" in logs and "hunter2" not in refusal + crash + at_the_end + logs


def test_a_dead_server_is_explained_by_its_cause(dir, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with web_server(None) as address:
        tracker = locate_tracker(Store(dir), address)
    with pytest.raises(Exception, match="API request") as raised:
        sync_of(dir, address).update(invent(dir), live=True)
    assert tracker.explain(raised.value).endswith("Connection refused")


def test_sweeps_can_share_a_named_experiment_and_move_to_another(dir):
    for name in ("a", "b"):
        sweep = sweep_of(search={"trials": 1}, epochs=1, tracking={"experiment": "/team/x", "model": False})
        search_locally(dir, sweep.model_copy(update={"name": name}))
        client = synced(dir, name).client
    search_locally(dir, sweep_of(search={"trials": 1}, epochs=1).model_copy(update={"name": "a"}))
    synced(dir, "a")
    assert_whole(dir, "a", trials=1)
    assert mlflow_runs(dir, "/team/x")[1].info.run_name == "b" and client.get_experiment_by_name("b") is None


def test_databricks_without_an_experiments_path_is_reported_before_any_call(dir, monkeypatch):
    from latebloom.tracking import mlflow_sync

    monkeypatch.setattr(mlflow_sync, "open_client", lambda tracker: pytest.fail("it tried to connect"))
    with pytest.raises(InputError, match=r"tracking\.experiment"):
        mlflow_sync.MlflowSync(Tracker("databricks", None)).update(invent(dir), live=True)


def test_the_winner_is_registered_where_the_environment_says(dir, empty_database, monkeypatch):
    from mlflow import MlflowClient

    own, registry = f"sqlite:///{dir}/mlflow.db", f"sqlite:///{shutil.copy(empty_database, dir / 'registry.db')}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    search_locally(dir, sweep_of(search={"trials": 1}, epochs=1, tracking={"register_as": "line"}))
    assert synced(dir).model == synced(dir).model == "models:/line/1"
    assert [len(MlflowClient(own, uri).search_registered_models()) for uri in (own, registry)] == [0, 1]
