"""`list`, and what `delete` refuses and spares. tests/integration/mlflow has its work in MLflow."""

import contextlib
import io
import json
import shutil
import sys

import pytest
import typer

from latebloom.cli.housekeeping import delete, list_sweeps
from latebloom.errors import InputError, SearchError
from latebloom.storage.lease import Lease
from latebloom.storage.store import Store
from support.commands import run
from support.searches import search_locally, sweep_of
from support.tracking import invent


def listed(dir, capsys):
    capsys.readouterr()
    list_sweeps(str(dir), as_json=True)
    return {sweep["name"]: sweep for sweep in json.loads(capsys.readouterr().out)["sweeps"]}


def test_list_tells_the_living_from_the_dead_and_the_damaged(tmp_path, capsys):
    for name in ("alive", "dead", "damaged"):
        invent(tmp_path, name, metrics=[{"val/loss": 3.0}, {"val/loss": 2.0}, {"val/loss": 2.5}])
    (tmp_path / "damaged/record/00000001.jsonl").write_text('{"format": 1, "events": 1}\n{"kind": "odd"}\n')
    (tmp_path / "mlartifacts").mkdir()
    (tmp_path / "notes.txt").touch()
    with Lease(Store(tmp_path / "alive")):
        sweeps = listed(tmp_path, capsys)
    states = {name: sweep["status"] for name, sweep in sweeps.items()}
    assert list(states.items()) == [("dead", "interrupted"), ("alive", "running"), ("damaged", "damaged")]
    size = sum(file.stat().st_size for file in tmp_path.glob("dead/record/*"))
    assert [sweeps["dead"][key] for key in ("trials", "best_value", "best_trial", "bytes")] == [1, 2.0, "t0001", size]
    assert "not a valid event" in sweeps["damaged"]["problem"]
    delete("damaged", str(tmp_path), yes=True)
    assert listed(tmp_path, capsys).keys() == {"alive", "dead"}


@pytest.mark.slow
def test_list_and_steering_load_no_heavy_library(tmp_path):
    invent(tmp_path, "a-sweep-whose-name-is-far-longer-than-forty-characters")
    code = (
        "import sys, latebloom.search.steering; from latebloom.cli.main import app; "
        "app(['list', '--dir', '.'], standalone_mode=False); print({'torch', 'ray', 'mlflow'} & sys.modules.keys())"
    )
    output = run("-c", code, cwd=tmp_path, program=[sys.executable])[1]
    assert "forty-characters  interrupted" in output and output.endswith("set()\n")


@pytest.mark.parametrize("name", ["..", ".", "", "mlartifacts", "s/record", "../runs/s", "data", "link"])
def test_delete_refuses_what_is_not_a_sweep_of_that_folder(tmp_path, name):
    runs = tmp_path / "runs"
    invent(runs)
    invent(tmp_path.parent, tmp_path.name)  # so that ".." is a sweep
    for folder in ("mlartifacts", "data/record/2020"):
        (runs / folder).mkdir(parents=True)
    (runs / "link").symlink_to(runs / "s")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=r"no sweep|is a link"):
        delete(name, str(runs), yes=True)
    assert set(tmp_path.rglob("*")) == before


def test_delete_needs_a_yes_and_a_sweep_that_is_not_running(tmp_path, monkeypatch):
    invent(tmp_path)
    with pytest.raises(InputError, match="Add --yes"):
        delete("s", str(tmp_path))
    with Lease(Store(tmp_path / "s")), pytest.raises(InputError, match="latebloom stop s"):
        delete("s", str(tmp_path), yes=True)
    for answer, stays in (("\n", True), ("y\n", False)):
        terminal = io.StringIO(answer)
        terminal.isatty = lambda: True
        monkeypatch.setattr(sys, "stdin", terminal)
        with contextlib.suppress(typer.Abort):
            delete("s", str(tmp_path))
        assert (tmp_path / "s").exists() == stays


def test_delete_follows_no_link_spares_other_files_and_finishes_what_it_began(tmp_path, monkeypatch, capsys):
    invent(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").touch()
    (tmp_path / "s/task.py").touch()
    (tmp_path / "s/model").symlink_to(tmp_path / "data")
    (tmp_path / "s/trials/t0001").mkdir(parents=True)
    (tmp_path / "s/trials/t0001/files").symlink_to(tmp_path / "data")
    rmtree = shutil.rmtree

    def fail_after_the_record(path):
        rmtree(path)
        if path.name == "record":
            raise OSError("cut off")

    with monkeypatch.context() as patch, pytest.raises(SearchError, match="partly deleted"):
        patch.setattr(shutil, "rmtree", fail_after_the_record)
        delete("s", str(tmp_path), yes=True)
    assert listed(tmp_path, capsys)["s"]["status"] == "deleting"
    with pytest.raises(InputError, match="half deleted"):
        search_locally(tmp_path, sweep_of())
    delete("s/", str(tmp_path), yes=True)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == {
        "data",
        "data/rows.csv",
        "s",
        "s/task.py",
    }
