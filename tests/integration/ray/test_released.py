"""What commit 2573fcb left unfinished goes on, on a real Ray and in the same MLflow runs."""

import pickle
import runpy
import sys

import pytest
import torch

import latebloom as lb
from support.checks import assert_whole, mlflow_runs
from support.released import EXPECTED, JUST_THE_STORED, assert_sweep_goes_on, needs_the_samples_python, unpack

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def run_ids(dir, name):
    _, parent, children = mlflow_runs(dir, name)
    return {run.info.run_name: run.info.run_id for run in [parent, *children.values()]}


def test_an_interrupted_sweep_resumes_in_its_own_mlflow_runs():
    with unpack():
        before = run_ids("runs", "sweep")
        lb.search("sweep.yaml", JUST_THE_STORED)
        assert_sweep_goes_on()
        assert_whole("runs", "sweep", trials=13)
        assert len(before) == 14 and run_ids("runs", "sweep").items() > before.items()
        client, parent, _ = mlflow_runs("runs", "sweep")
        report = client.download_artifacts(parent.info.run_id, "report.html")
        with open(report) as file:
            assert "over 2 fresh seeds" in file.read()


@needs_the_samples_python
@pytest.mark.parametrize("kind", ["typed", "untyped"])
def test_an_exported_winner_loads_through_mlflow(kind):
    import mlflow

    with unpack():
        client, parent, _ = mlflow_runs("runs", f"{kind}-train")
        logged = client.get_logged_model(parent.data.tags["model"].removeprefix("models:/"))
        predicted = mlflow.pyfunc.load_model(logged.artifact_location).predict(torch.tensor(EXPECTED["input"]).numpy())
    torch.testing.assert_close(torch.from_numpy(predicted), torch.tensor(EXPECTED[kind]))


@needs_the_samples_python
def test_an_interrupted_tuner_is_restored_and_goes_on_in_its_own_mlflow_runs():
    with unpack() as folder:
        before = run_ids("tuned", "own")
        sys.path.append(str(folder))
        runpy.run_path("tuner.py")
        client, _, children = mlflow_runs("tuned", "own")
        assert run_ids("tuned", "own").items() >= before.items() and len(children) == 3
        for run in children.values():
            history = client.get_metric_history(run.info.run_id, "val/loss")
            assert run.info.status == "FINISHED"
            expected = dict(EXPECTED["tuner"][run.data.params["lr"]])
            assert {entry.step: entry.value for entry in history} == pytest.approx(expected, rel=1e-4)


@needs_the_samples_python
def test_a_pickled_trainable_trains_as_it_did():
    from ray import tune

    with unpack() as folder:
        trainable = pickle.loads((folder / "trainable.pkl").read_bytes())
        config = {"lr": 0.01, "gain": 1.0, "batch_size": 8}
        run_config = tune.RunConfig(storage_path=str(folder / "again"), verbose=0)
        (result,) = tune.Tuner(trainable, param_space=config, run_config=run_config).fit()
    assert result.metrics["val/loss"] == pytest.approx(dict(EXPECTED["tuner"]["0.01"])[4], rel=1e-4)
