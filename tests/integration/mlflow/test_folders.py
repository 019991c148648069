"""Sweeps and results folders are copied, moved, restored and deleted, and MLflow follows without harm."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from latebloom.cli.ui import ui
from latebloom.storage.store import Store
from latebloom.tracking import server
from latebloom.tracking.artifacts import local_folder
from support.checks import assert_whole, mlflow_runs
from support.commands import run as run_command
from support.released import unpack
from support.searches import search_locally, sweep_of
from support.tracking import invent, sync_of, synced

pytestmark = pytest.mark.slow

PYTHON = {"program": [sys.executable], "env": {"MLFLOW_DISABLE_TELEMETRY": "true"}}


def search(runs, trials=2, uri=None, name="s", **keys):
    keys.setdefault("tracking", {"model": False})
    sweep = sweep_of(search={"trials": trials, "scheduler": "none"}, epochs=1, **keys)
    search_locally(runs, sweep.model_copy(update={"name": name}))
    return synced(runs, name, uri)


@pytest.fixture
def runs(tmp_path, empty_database):
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_database, tmp_path / "runs")
    return tmp_path / "runs"


@pytest.fixture
def shared(tmp_path, empty_database):
    """A database that belongs to no results folder."""
    (tmp_path / "shared").mkdir()
    return f"sqlite:///{shutil.copy(empty_database, tmp_path / 'shared')}"


@pytest.fixture
def browse(monkeypatch, capsys):
    """Runs `latebloom ui` up to the point where it serves, and returns what it printed."""

    def serve(tracker, listener, ready, report):
        listener.close()
        ready("http://here")

    def browse(runs, name=None):
        capsys.readouterr()
        ui(name, str(runs), port=0)
        return capsys.readouterr().out

    monkeypatch.setattr(server, "serve", serve)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return browse


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def live_runs(sync, name="s"):
    found = sync.client.search_runs([sync.client.get_experiment_by_name(name).experiment_id])
    return {run.info.run_id: (run.info.run_name, run.info.status, run.data.tags, run.data.metrics) for run in found}


def weights(runs):
    return [file for file in (runs / "mlartifacts").rglob("*") if file.suffix in (".pt", ".pth")]


@pytest.mark.parametrize(
    "how", [{}, {"copy_function": os.link}, {"ignore": shutil.ignore_patterns("mlartifacts")}], ids=["a", "al", "part"]
)
def test_retention_in_a_copy_of_the_results_folder_leaves_the_original_alone(runs, how):
    search(runs)
    before = contents(runs)
    copy = shutil.copytree(runs, runs.with_name("copy"), **how)
    (copy / "s/.lease").unlink()
    search(copy, keep={"trials": 1})
    assert contents(runs) == before
    folders = [local_folder(run.info.artifact_uri) for run in mlflow_runs(copy, "s")[2].values()]
    assert all(folder.is_relative_to(copy) for folder in folders)
    assert sorted((folder / "checkpoints/best/model.pt").exists() for folder in folders) == [False, True]


def test_a_copy_that_shares_mlflow_gets_runs_of_its_own_once_it_is_run(runs, shared):
    original = search(runs, uri=shared)
    before, files = live_runs(original), contents(runs)
    copy = shutil.copytree(runs, runs.with_name("copy"))
    assert "is a copy of" in synced(copy, uri=shared).warnings[0] and live_runs(original) == before
    fork = search(copy, uri=shared, keep={"trials": 1})
    after = live_runs(fork)
    assert {key: after[key] for key in before} == before and len(after) == 2 * len(before)
    assert files.items() <= contents(runs).items()
    assert synced(runs, uri=shared).parent.id == original.parent.id != fork.parent.id
    assert synced(copy, uri=shared).parent.id == fork.parent.id


@pytest.mark.parametrize("is_shared", [False, True])
def test_after_a_move_artifacts_and_models_are_found_and_the_old_folder_stays_gone(runs, shared, is_shared):
    uri = shared if is_shared else None
    before = search(runs, uri=uri, tracking={"register_as": "line"})
    moved = runs.rename(runs.with_name("moved é"))
    after = synced(moved, uri=uri)
    assert (after.parent.id, after.model, after.warnings) == (before.parent.id, "models:/line/1", [])
    (logged,) = after.client.search_logged_models([after.experiment_id])
    for location in (logged.artifact_location, after.client.get_model_version_download_uri("line", "1")):
        assert (local_folder(location) / "data/model.pth").samefile(moved / "s/model/data/model.pth")
    search(moved, trials=3, uri=uri, tracking={"register_as": "line"})
    assert_whole(moved, "s", uri, trials=3)
    for name, run in mlflow_runs(moved, "s", uri)[2].items():
        linked = local_folder(run.info.artifact_uri) / "checkpoints/epoch_1/model.pt"
        assert linked.samefile(moved / "s/trials" / name / "epoch_1/model.pt")
    assert not runs.exists()


def test_a_backup_takes_nothing_from_mlflow_beside_the_sweep_or_in_its_place(runs, browse):
    search(runs)
    shutil.copytree(runs / "s", runs / "s.bak")
    sync = search(runs, trials=4)
    before, files = live_runs(sync), contents(runs / "mlartifacts")
    assert "s.bak is a copy of" in browse(runs) and sync.parent.id in browse(runs, "s.bak")
    shutil.rmtree(runs / "s")
    (runs / "s.bak").rename(runs / "s")
    assert "is older than what MLflow holds" in browse(runs)
    assert live_runs(sync) == before and contents(runs / "mlartifacts") == files

    search(runs, trials=3)
    assert sorted(name for name, *_ in live_runs(sync).values()) == ["s", "t0001", "t0002", "t0003", "t0004 (lost)"]
    search(runs, trials=4)
    assert_whole(runs, "s", trials=4)


def test_an_older_copy_changes_nothing_when_the_original_is_out_of_sight(runs, shared):
    search(runs, uri=shared)
    shutil.copytree(runs / "s", runs.with_name("laptop") / "s")
    sync = search(runs, trials=3, uri=shared)
    before = live_runs(sync)
    (runs / "s").rename(runs.with_name("unmounted"))
    assert "is older" in synced(runs.with_name("laptop"), uri=shared).warnings[0]
    assert live_runs(sync) == before and len(weights(runs)) == 3 * 3 * 2


def test_a_renamed_sweep_keeps_its_runs_and_gives_up_its_old_name(runs, browse):
    first = search(runs)
    (runs / "s").rename(runs / "t")
    assert first.parent.id in browse(runs, "t")
    (runs / "t").rename(runs / "u")
    second = search(runs, trials=1)
    assert mlflow_runs(runs, "s")[1].info.run_id == second.parent.id != first.parent.id
    assert search(runs, trials=3, name="u").parent.id == first.parent.id
    assert_whole(runs, "u", trials=3)


@pytest.mark.parametrize("by", ["ui", "another sweep"])
def test_deleting_a_sweep_frees_its_disk_but_for_what_was_registered_or_added(runs, browse, by):
    search(runs, name="kept", tracking={"register_as": "line"})
    sync = search(runs, tracking={})
    added = local_folder(mlflow_runs(runs, "s")[2]["t0001"].info.artifact_uri) / "notes.txt"
    added.write_text("mine")
    before = live_runs(sync)
    for name in ("s", "kept"):
        shutil.rmtree(runs / name)
    if by == "ui":
        browse(runs)
    else:
        sync_of(runs).update(invent(runs, "other"), live=True)
    registered = local_folder(sync.client.get_model_version_download_uri("line", "1"))
    assert weights(runs) == [registered / "data/model.pth"]
    assert live_runs(sync) == before and added.exists()


def test_a_name_that_is_used_again_has_one_parent_run(runs):
    first = search(runs, trials=3)
    shutil.rmtree(runs / "s")
    second = search(runs)
    assert_whole(runs, "s", trials=2)
    assert second.parent.id != first.parent.id and "are deleted" in second.notes[0]
    assert all(file.stat().st_nlink > 1 for file in weights(runs))


def test_the_same_path_on_another_machine_is_another_sweep(runs, shared, monkeypatch):
    theirs = search(runs, uri=shared)
    before = live_runs(theirs)
    shutil.rmtree(runs / "s")
    monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
    after = live_runs(search(runs, uri=shared))
    assert {key: after[key] for key in before} == before


@pytest.mark.parametrize("for_good", [False, True])
def test_children_never_point_at_a_parent_that_was_deleted_in_mlflow(runs, for_good):
    sync = search(runs)
    sync.client.delete_run(sync.parent.id)
    if for_good:
        uri = f"sqlite:///{runs}/mlflow.db"
        command = ["-m", "mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri]
        assert run_command(*command, cwd=runs, **PYTHON)[0] == 0
    synced(runs)
    assert_whole(runs, "s", trials=2)


def test_runs_that_are_deleted_during_a_search_are_back_after_the_next_pass(runs):
    state, sync = invent(runs), sync_of(runs)
    sync.update(state, live=True)
    for run in (sync.parent, sync.run_of(state.trials["t0001"])):
        sync.client.delete_run(run.id)
    sync.update(state, live=False)
    _, parent, children = mlflow_runs(runs, "s")
    assert parent.info.status == children["t0001"].info.status == "KILLED"
    assert children["t0001"].data.metrics["val/loss"] == 1


def test_deleted_artifacts_are_made_again(runs):
    search(runs, tracking={})
    before = contents(runs / "mlartifacts")
    shutil.rmtree(runs / "mlartifacts")
    assert synced(runs).warnings == [] and contents(runs / "mlartifacts") == before


def test_a_released_results_folder_can_be_copied_and_its_sweeps_deleted():
    with unpack() as folder:
        run_ids = {run.info.run_id for run in mlflow_runs("runs", "sweep")[2].values()}
        before = contents(folder / "runs")
        copy = Path(shutil.copytree("runs", folder / "copy"))
        shutil.rmtree(copy / "typed-train")
        assert synced(copy, "sweep").warnings == []
        assert contents(folder / "runs") == before
        assert {run.info.run_id for run in mlflow_runs(copy, "sweep")[2].values()} == run_ids
        for name, is_kept in (("typed-train", False), ("untyped-train", True)):
            location = mlflow_runs(copy, name)[0].get_experiment_by_name(name).artifact_location
            assert local_folder(location).is_relative_to(copy)
            assert bool([*local_folder(location).rglob("model.pt*")]) == is_kept


def test_the_runs_of_a_users_own_tuner_are_no_deleted_sweep():
    with unpack() as folder:
        before = contents(folder / "tuned/mlartifacts")
        shutil.rmtree(folder / "tuned/own")
        sync_of("tuned").update(invent(Store("tuned").path), live=True)
        assert before and before.items() <= contents(folder / "tuned/mlartifacts").items()
