"""A new database is a copy of the first that this version of MLflow made."""

import sqlite3
from contextlib import closing

import pytest

from latebloom.storage.store import Store
from latebloom.tracking import client as client_module
from latebloom.tracking.location import locate_tracker
from support.commands import run
from support.searches import search_locally, sweep_of

pytestmark = pytest.mark.slow


def opened(dir):
    return client_module.open_client(locate_tracker(Store(dir), None))


def schema(dir):
    with closing(sqlite3.connect(dir / "mlflow.db")) as connection:
        return connection.execute("SELECT * FROM sqlite_master").fetchall()


def test_a_damaged_cache_is_made_again_and_its_copies_hold_nothing_of_the_first_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Store(tmp_path / "latebloom").write(client_module._EMPTY_DATABASE, b"cut short")
    first = tmp_path / "first"
    second = tmp_path / "second"
    first.mkdir()
    monkeypatch.chdir(first)
    opened(first).create_experiment("private")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("alembic.command.upgrade", None)
    (experiment,) = opened(second).search_experiments()
    assert experiment.name == "Default" and str(first) not in experiment.artifact_location
    assert str(first).encode() not in (second / "mlflow.db").read_bytes()
    assert schema(second) == schema(first)


def test_the_command_fills_a_new_database_and_registers_the_model_where_no_cache_can_be_kept(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    search = {"trials": 2, "confirm": {"top": 2, "seeds": 2}}  # Its intervals need scipy, which MLflow does without.
    search_locally(tmp_path, sweep_of(search=search, epochs=1, tracking={"register_as": "line"}))
    status, output = run("sync", "s", "--dir", tmp_path, cwd=tmp_path)
    assert status == 0 and "Warning" not in output and "models:/line/1" in output
    client = opened(tmp_path)
    (parent,) = client.search_runs([client.get_experiment_by_name("s").experiment_id], "tags.role = 'sweep'")
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]
