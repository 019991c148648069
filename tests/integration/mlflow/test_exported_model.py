import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import latebloom as lb
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from support.commands import SUPPORT, run
from support.searches import search_locally, sweep_of

FORMATS = {"Branching": "pickle", "Recurrent": "pickle", "Pair": "pickle", "Locked": "pt2", "Importing": "pt2"}
LOAD = """
import json, sys
import mlflow, numpy as np, torch

mlflow.set_tracking_uri(sys.argv[1])
found = {}
for kind, inputs in json.loads(sys.argv[2]).items():
    pyfunc, module = mlflow.pyfunc.load_model(f"models:/{kind}/1"), mlflow.pytorch.load_model(f"models:/{kind}/1")
    found[kind] = []
    for x in (np.array(rows, np.float32) for rows in inputs):
        if kind == "Pair":
            both = pyfunc.predict({"shift": 2 * x, "x": x}), module(torch.tensor(x), torch.tensor(2 * x))
            pair = [output["mean"] for output in both]
        else:
            pair = pyfunc.predict(x), module(torch.tensor(x))
        found[kind].append([each.tolist() for each in pair])
assert not [name for name in sys.modules if name == "latebloom" or name.startswith("odd_")]
open("found.json", "w").write(json.dumps(found))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(SUPPORT / "odd_project", tmp_path / "project")
    monkeypatch.setattr(sys, "path", [str(folder), *(path for path in sys.path if not path.endswith("project"))])
    for name in [name for name in sys.modules if name.startswith("odd_")]:
        monkeypatch.delitem(sys.modules, name)
    yield folder
    for name in [name for name in sys.modules if name.startswith("odd_")]:
        del sys.modules[name]


def odd(project, kind, **tracking):
    task, params = f"{project}/odd_tasks.py:Odd", {"kind": kind, "lr": 0.05, "batch_size": 16}
    sweep = lb.Sweep(name=kind, task=task, params=params, loop={"epochs": 2}, tracking=tracking)
    return search_locally(project.parent / "runs", sweep).state


def synced(state, dir):
    from latebloom.tracking.mlflow_sync import MlflowSync

    sync = MlflowSync(locate_tracker(Store(dir), None))
    sync.update(state, live=False)
    return sync


@pytest.mark.slow
def test_models_load_elsewhere_without_their_code_and_predict_as_their_checkpoints(project, tmp_path):
    dir, inputs, expected = tmp_path / "runs", {}, {}
    for kind, format in FORMATS.items():
        state = odd(project, kind, register_as=kind)
        assert json.loads((dir / kind / "model/MLmodel").read_text())["metadata"]["format"] == format
        assert synced(state, dir).model == f"models:/{kind}/1"
        model = getattr(sys.modules["odd_tasks"], kind)().eval()
        model.load_state_dict(torch.load(Path(lb.load(kind, dir).best.checkpoint, "model.pt")))
        batches = [torch.rand(1, 4), -torch.rand(7, 11 if kind == "Recurrent" else 4)]
        inputs[kind] = [x.tolist() for x in batches]
        expected[kind] = [model(x, 2 * x)["mean"] if kind == "Pair" else model(x) for x in batches]
        shutil.rmtree(dir / kind)
    shutil.rmtree(project)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    arguments = ["-c", LOAD, f"sqlite:///{dir}/mlflow.db", json.dumps(inputs)]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "CUDA_VISIBLE_DEVICES": ""}
    assert run(*arguments, cwd=elsewhere, program=[sys.executable], env=quiet)[0] == 0
    found = json.loads((elsewhere / "found.json").read_text())
    for kind in FORMATS:
        for outputs, wanted in zip(found[kind], expected[kind], strict=True):
            torch.testing.assert_close(torch.tensor(outputs), torch.stack([wanted, wanted]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grokking", "language_model", "transformer", "downscaling"])
def test_the_shipped_models_predict_through_pyfunc(name, tmp_path):
    import mlflow

    (text := tmp_path / "squares.txt").write_text("".join(f"{n}={n * n}\n" for n in range(80)))
    params, args = {
        "grokking": ({"modulus": 11, "width": 16}, {}),
        "language_model": ({"hidden": 8, "window": 8}, {"text": str(text)}),
        "transformer": ({"width": 32, "window": 8, "tied": True}, {"text": str(text)}),
        "downscaling": ({"width": 4, "patch": 4}, {}),
    }[name]
    loop = {"epochs": 1, "steps_per_epoch": 2}
    search_locally(
        tmp_path, lb.Sweep(name="s", task=name, task_args=args, params={**params, "batch_size": 7}, loop=loop)
    )
    model, pyfunc = lb.load("s", tmp_path).best.load_model(), mlflow.pyfunc.load_model(tmp_path / "s/model")
    x = torch.randint(5, (5, 2 if name == "grokking" else 23))  # of other sizes than it was trained on
    if name == "downscaling":
        x = torch.randn(2, len(model.detail), 6, 10)
    torch.testing.assert_close(torch.from_numpy(pyfunc.predict(x.numpy())), model(x))


def test_a_model_that_cannot_be_exported_costs_one_warning(project, capsys):
    for _ in range(2):
        state = odd(project, "Hopeless")
        assert state.status == "finished" and state.model_path(state.trials["t0001"]) is None
    said = capsys.readouterr()
    assert (said.out + said.err).count("Warning: the winner is not exported") == 1
    assert "cannot pickle" in state.last_export.problem and not (state.folder.path / "model").exists()


def test_the_model_can_be_turned_off_and_asked_for_later(project):
    state = odd(project, "Branching", model=False)
    assert not (state.folder.path / "model").exists()
    state = odd(project, "Branching")
    assert Path(state.model_path(state.trials["t0001"]), "MLmodel").exists()


@pytest.mark.slow
def test_each_winner_is_logged_and_registered_once_and_a_bad_name_is_a_warning(tmp_path):
    def search(epochs, name="line"):
        sweep = sweep_of({"lr": 0.01}, epochs, tracking={"register_as": name})
        return synced(search_locally(tmp_path, sweep).state, tmp_path)

    assert [search(epochs).model for epochs in (2, 2, 3)] == ["models:/line/1", "models:/line/1", "models:/line/2"]
    sync = search(3, "a/b")
    assert len(sync.warnings) == 1 and 'registered as "a/b"' in sync.warnings[0]
    models = sync.client.search_logged_models([sync.experiment_id])
    assert [str(model.status) for model in models] == ["READY", "READY"]
    assert sync.client.get_run(sync.parent.id).data.tags["model"] == sync.model == models[0].model_uri
    weights = {Path(model.artifact_location[7:], "data/model.pth").read_bytes() for model in models}
    assert len(weights) == 2
