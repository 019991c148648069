"""`latebloom delete` takes all of a sweep, from the disk and from MLflow, and nothing else."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from latebloom.cli.housekeeping import delete
from latebloom.errors import SearchError
from support.checks import assert_whole
from support.searches import search_locally, sweep_of
from support.tracking import invent, synced, web_server

pytestmark = pytest.mark.slow


def search(dir, name="s", **tracking):
    sweep = sweep_of(search={"trials": 2, "scheduler": "none"}, epochs=1, tracking=tracking)
    search_locally(dir, sweep.model_copy(update={"name": name}))
    return synced(dir, name)


def files(dir):
    return {path for path in dir.rglob("*") if path.is_file() and not path.name.startswith("mlflow.db")}


def test_nothing_is_left_even_after_a_crash_and_the_name_can_be_used_again(dir, monkeypatch):
    client = search(dir).client
    delete_run = MlflowClient.delete_run

    def fail_at_the_parent(self, run_id):
        if self.get_run(run_id).info.run_name == "s":
            raise ConnectionError("cut off")
        delete_run(self, run_id)

    with monkeypatch.context() as patch, pytest.raises(SearchError, match="cut off"):
        patch.setattr(MlflowClient, "delete_run", fail_at_the_parent)
        delete("s", str(dir), yes=True)
    delete("s", str(dir), yes=True)
    ids = [experiment.experiment_id for experiment in client.search_experiments(ViewType.ALL)]
    assert (files(dir), client.search_runs(ids), client.search_logged_models(ids)) == (set(), [], [])
    assert client.get_experiment_by_name("s") is None and not (dir / "s").exists()
    sync = search(dir, model=False)
    assert_whole(dir, "s", trials=2)
    assert sync.notes == sync.warnings == []


def test_other_sweeps_copies_and_registered_models_stay(dir, capsys):
    import mlflow.artifacts

    search(dir, "other", experiment="shared", model=False)
    others = files(dir)
    sync = search(dir, experiment="shared", register_as="best")
    client = sync.client
    shutil.copytree(dir / "s", dir / "copy")
    delete("copy", str(dir), yes=True)
    assert len(client.search_runs([sync.experiment_id])) == 6
    (dir / "s").rename(dir / "renamed")
    delete("renamed", str(dir), yes=True)
    assert "models:/best/1 stays" in capsys.readouterr().out
    assert sorted(run.info.run_name for run in client.search_runs([sync.experiment_id])) == ["other", "t0001", "t0002"]
    model = Path(mlflow.artifacts.download_artifacts(client.get_model_version("best", "1").source))
    assert (model / "MLmodel").exists() and files(dir) == others | files(model)


def test_with_mlflow_out_of_reach_nothing_is_deleted_until_the_user_says_so(tmp_path):
    invent(tmp_path)
    before = files(tmp_path)
    with web_server(lambda *_: (403, b"{}")) as address:
        with pytest.raises(SearchError, match="--keep-mlflow"):
            delete("s", str(tmp_path), address, yes=True)
        assert files(tmp_path) >= before
        delete("s", str(tmp_path), address, yes=True, keep_mlflow=True)
    assert list(tmp_path.iterdir()) == []
