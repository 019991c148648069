"""The record, synced into a real MLflow database, and read back as a user would."""

import json
import math
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.config.sweep import Keep
from latebloom.results.report.page import write_report
from latebloom.search.retention import surplus
from latebloom.storage.journal import Journal
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.client import open_client
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.sync_lock import SyncLock
from support.checks import assert_whole, mlflow_runs
from support.commands import SUPPORT, run
from support.searches import search_locally, sweep_of
from support.tracking import invent, sync_of

pytestmark = pytest.mark.slow


def test_a_search_followed_live_and_then_again_has_one_run_a_trial_and_each_evaluation_once(dir):
    sync, seen = sync_of(dir), set()

    def follow(run, messages):
        sync.update(run.state, live=True)
        seen.add(sync.parent.status)
        return messages

    state = search_locally(
        dir, sweep_of(search={"trials": 4, "confirm": {"top": 1, "seeds": 2}}), intercept=follow
    ).state
    for each in (sync, sync, sync_of(dir)):
        each.update(state, live=False)
        assert_whole(dir, "s", trials=4)
    assert seen == {"RUNNING"}


@pytest.fixture
def through_the_client(monkeypatch):
    """As for a server. test_bulk.py has the crashes of the other way."""
    monkeypatch.setattr("latebloom.tracking.bulk.KNOWN_REVISIONS", ())


@pytest.mark.usefixtures("through_the_client")
@pytest.mark.parametrize("method", ["create_run", "log_batch", "set_terminated"])
def test_a_crash_just_after_a_call_took_effect_repeats_nothing(dir, method, monkeypatch):
    state, sync = search_locally(dir, sweep_of(search={"trials": 3}, epochs=3)).state, sync_of(dir)
    sync.client = open_client(locate_tracker(Store(dir), None))
    real, calls = getattr(sync.client, method), []

    def crashing(*args, **kwargs):
        calls.append(real(*args, **kwargs))
        if len(calls) == 3:
            raise TimeoutError
        return calls[-1]

    monkeypatch.setattr(sync.client, method, crashing)
    with pytest.raises(TimeoutError):
        sync.update(state, live=False)
    sync_of(dir).update(state, live=False)
    assert_whole(dir, "s", trials=3)


@pytest.mark.usefixtures("through_the_client")
def test_a_long_curve_cut_off_between_batches_is_stored_once(dir, monkeypatch):
    state = invent(dir, metrics=[{"val/loss": 1 / epoch} for epoch in range(1, 1001)])
    sync = sync_of(dir)
    sync.client = open_client(locate_tracker(Store(dir), None))
    real = sync.client.log_batch

    def cut_off(run_id, metrics, *args, **kwargs):
        real(run_id, metrics, *args, **kwargs)
        if run_id != sync.parent.id and metrics:
            raise TimeoutError

    monkeypatch.setattr(sync.client, "log_batch", cut_off)
    with pytest.raises(TimeoutError):
        sync.update(state, live=True)
    client, _, children = mlflow_runs(dir, "s")
    run_id = children["t0001"].info.run_id
    assert 0 < len(client.get_metric_history(run_id, "val/loss")) < 1000
    sync_of(dir).update(state, live=True)
    assert sorted(entry.step for entry in client.get_metric_history(run_id, "val/loss")) == list(range(1, 1001))


def test_sync_closes_the_runs_of_a_driver_that_was_killed(dir):
    sync_of(dir).update(invent(dir), live=True)
    assert mlflow_runs(dir, "s")[2]["t0001"].info.status == "RUNNING"
    assert run("sync", "s", "--dir", dir, cwd=dir)[0] == 0
    client, parent, children = mlflow_runs(dir, "s")
    assert parent.info.status == children["t0001"].info.status == "KILLED"
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]


def test_sync_leaves_a_running_sweep_to_its_own_sync_process(dir):
    from latebloom.storage.lease import Lease

    state, begun = invent(dir), time.monotonic()
    with Lease(state.folder), SyncLock(state.folder, locate_tracker(Store(dir), None)) as lock:
        assert lock.try_acquire()
        assert run("sync", "s", "--dir", dir, cwd=dir)[0] == 0
    assert time.monotonic() - begun < 85
    assert open_client(locate_tracker(Store(dir), None)).get_experiment_by_name("s") is None


def test_checkpoints_are_hard_links_that_go_when_the_checkpoints_do(dir):
    state, sync = search_locally(dir, sweep_of(search={"trials": 2, "scheduler": "none"}, epochs=5)).state, sync_of(dir)
    sync.update(state, live=False)
    winner, loser = lb.load("s", dir).trials
    folders = {n: local_folder(r.info.artifact_uri) / "checkpoints" for n, r in mlflow_runs(dir, "s")[2].items()}
    for name, folder in folders.items():
        assert {path.name for path in folder.iterdir()} == {"epoch_1", "epoch_2", "epoch_4", "best", "last"}
        assert (folder / "epoch_4/model.pt").samefile(dir / "s/trials" / name / "epoch_4/model.pt")
    journal = Journal(state.folder)
    for trial, names in surplus(journal.state, Keep(trials=1)).items():
        journal.remove_checkpoints(trial, names)
    journal.close()
    sync.update(journal.state, live=False)
    assert list(folders[loser.name].iterdir()) == []
    assert (folders[winner.name] / "best/model.pt").samefile(Path(winner.checkpoint, "model.pt"))


def test_awkward_names_and_values_neither_fail_nor_collide(dir):
    names = ["acc@5", "acc_5", "acc#5", "a/../b", "a//b", "/a", "größe", "精度", "x" * 300, "x" * 301, "f(1, 2)"]
    values = {name: float(place) for place, name in enumerate(names)}
    params = {**values, "long": "y" * 10_000, **{f"p{n}": n for n in range(150)}}
    odd = {"nan": math.nan, "val/loss": 0.5}
    sync_of(dir).update(invent(dir, "größe 精度", params, [values | odd]), live=False)
    client, _, children = mlflow_runs(dir, "größe 精度")
    data = children["t0001"].data
    assert math.isnan(data.metrics.pop("nan"))
    assert sorted(data.metrics.values()) == sorted([*values.values(), 0.5, 0.5])
    assert (data.metrics["acc_5"], data.metrics["größe"], data.metrics["精度"]) == (1, 6, 7)
    assert len(data.params) == len(params) and data.params["long"].startswith("y" * 5000)
    whole = Path(client.download_artifacts(children["t0001"].info.run_id, "config.json"))
    assert json.loads(whole.read_text())["params"] == params


def test_runs_carry_the_seed_commit_versions_and_configuration_and_the_note_leads_with_the_verdict(dir):
    import torch

    shutil.copy(SUPPORT / "tasks.py", dir / "synced_tasks.py")
    git = ["git", "-C", dir, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "synced_tasks.py"], ["commit", "-qm", "task"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *command], check=True, capture_output=True, text=True).stdout.strip()
    search, task = {"trials": 2, "seed": 7}, f"{dir}/synced_tasks.py:Line"
    state = search_locally(dir, sweep_of(task=task, search=search, task_args={"val_size": 9}, epochs=2)).state
    write_report(state)
    sync_of(dir).update(state, live=False)
    _, parent, children = mlflow_runs(dir, "s")
    for each in (parent, *children.values()):
        tags = each.data.tags
        assert (tags["seed"], tags["mlflow.source.git.commit"]) == ("7", commit)
        assert tags["version.torch"] == torch.__version__
    config = json.loads((local_folder(children["t0001"].info.artifact_uri) / "config.json").read_text())
    assert config["params"]["lr"] == float(children["t0001"].data.params["lr"])
    assert config["task_args"] == {"val_size": 9} and config["loop"]["epochs"] == 2
    assert parent.data.tags["mlflow.note.content"].startswith(lb.load("s", dir).verdict)
    attached = local_folder(parent.info.artifact_uri) / "report.html"
    assert attached.read_bytes() == (dir / "s/report.html").read_bytes()


def test_a_results_path_may_hold_spaces_and_the_marks_of_a_uri(tmp_path):
    import mlflow

    dir = tmp_path / "my runs 100%41 #1? é"
    search_locally(dir, sweep_of(search={"trials": 2}, epochs=2))
    sync = sync_of(dir)
    sync.update(read_state(Store(dir), "s"), live=False)
    assert_whole(dir, "s", trials=2)
    assert list(tmp_path.iterdir()) == [dir] and (dir / "mlflow.db").is_file()
    client, _, children = mlflow_runs(dir, "s")
    fetched = client.download_artifacts(children["t0001"].info.run_id, "checkpoints/epoch_1/model.pt")
    assert Path(fetched).read_bytes() == (dir / "s/trials/t0001/epoch_1/model.pt").read_bytes()
    location = client.get_logged_model(sync.model.removeprefix("models:/")).artifact_location
    (tmp_path / "copy").mkdir()  # MLflow cannot load a model in place from such a path.
    assert sync.warnings == [] and mlflow.pytorch.load_model(location, str(tmp_path / "copy"))[0].in_features == 4
