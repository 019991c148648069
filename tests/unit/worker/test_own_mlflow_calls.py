"""A task's own MLflow calls become events of its trial, and reach no database."""

import json
import subprocess
import sys
import threading

import pytest

from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Advance, Failed, Goal, Open, TaskLogged
from latebloom.worker.task_loading import locate_task
from latebloom.worker.worker import Worker
from support.file_searches import plane_sweep, search_with_sources, write_task

pytestmark = pytest.mark.slow  # The first to run imports MLflow.

LOGGING = """
import pathlib, tempfile

import mlflow
import numpy as np
from matplotlib.figure import Figure
from mlflow import log_metrics, start_run

mlflow.set_experiment("ported")

class Logs(Plane):
    def __init__(self):
        mlflow.log_param("data", "plane")

    def model(self, hp):
        mlflow.log_params({"rate": hp.lr})
        mlflow.log_metric("size", torch.tensor(4))
        mlflow.MlflowClient().set_tag(mlflow.active_run().info.run_id, "kind", "linear")
        if hp.lr > 1:
            raise ValueError("too high")
        return super().model(hp)

    def evaluate(self, model, split, evaluator):
        with start_run(tags={"by": "me"}), start_run(nested=True):
            if split != "train":
                log_metrics({"mine": 10 * evaluator.epoch}, step=evaluator.epoch)
        return evaluator.score(split)

class Files(Plane):
    def model(self, hp):
        mlflow.log_text("words", "notes/a.txt")
        mlflow.log_dict({"lr": hp.lr}, "b.json")
        mlflow.log_figure(Figure((1, 1)), "c.svg")
        mlflow.log_image(np.zeros((2, 2), np.uint8), key="seen", step=1)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "d.txt").write_text("d")
            mlflow.log_artifact(f"{folder}/d.txt")
            mlflow.log_artifacts(folder, "all")
        mlflow.log_table({"a": [1]}, "table.json")
        mlflow.pytorch.log_model(nn.Linear(1, 1), name="model")
        return super().model(hp)
"""


def metrics_of(events):
    return [tuple(metric) for event in events for metric in event.metrics]


def merged(events, field):
    return {name: value for event in events for name, value in getattr(event, field).items()}


@pytest.fixture(autouse=True)
def no_database(project):
    write_task(project, LOGGING)
    yield
    assert not [*project.rglob("mlflow.db"), *project.rglob("mlruns")]


def test_each_trial_gets_its_own_calls_once_though_it_pauses(project):
    for epochs in (1, 2):
        result = search_with_sources(project, plane_sweep("task.py:Logs", [0.01, 0.02], epochs))
    for trial in result._state.trials.values():
        assert trial.reason == "max_epochs"
        assert merged(trial.logged, "params") == {"data": "plane", "rate": str(trial.params["lr"])}
        assert merged(trial.logged, "tags") == {"kind": "linear", "by": "me"}
        trained = [metric for metric in metrics_of(trial.logged) if not metric[0].startswith("test/")]
        assert trained == [("size", 4, 0), ("mine", 10, 1), ("mine", 20, 2)]
    assert metrics_of(result.best._trial.logged)[-1] == ("test/mine", 20, 2)
    assert all(trial.load_model() for trial in result.trials)


def test_files_go_into_the_trials_folder_and_what_cannot_is_named(project):
    result = search_with_sources(project, plane_sweep("task.py:Files"))
    folder = project / "runs/s/trials/t0001/artifacts"
    names = {name for event in result.best._trial.logged for name in event.artifacts}
    assert names == {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert {name.partition("+")[0] for name in names} == {
        *("notes/a.txt", "b.json", "c.svg", "d.txt", "all/d.txt", "images/seen")
    }
    assert (folder / "notes/a.txt").read_text() == "words"
    assert json.loads((folder / "b.json").read_text()) == {"lr": 0.01}
    assert "log_table" in str(result.warnings) and "log_model" in str(result.warnings)


def messages_of(project, rank=0, lr=0.01, **opening):
    messages = []
    context = DistributedContext()
    context.rank = rank
    worker = Worker(locate_task("task.py:Logs", {}, project), context, messages.append, threading.Event())
    worker.prepare(1)
    worker.handle(Open(trial="t", params={"lr": lr}, loop={"epochs": 3}, goal=Goal(), **opening))
    if not rank:
        worker.handle(Advance(3))
    worker.close()
    return [message for message in messages if isinstance(message, TaskLogged | Failed)]


def test_a_retry_does_not_repeat_what_the_record_has(project):
    assert metrics_of(messages_of(project, last_recorded=(2, 2))) == [("mine", 30, 3)]


def test_a_trial_that_cannot_be_built_keeps_what_it_logged(project):
    logged, failed = messages_of(project, lr=2)
    assert logged.params == {"rate": "2.0"} and "too high" in failed.detail


def test_only_the_first_rank_logs(project):
    assert [type(message) for message in messages_of(project, rank=1, lr=2)] == [Failed]


def test_a_worker_imports_mlflow_only_with_the_task_and_leaves_it_usable(project, tmp_path_factory):
    script = f"""
import sys
import latebloom.worker.worker
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.task_log import TaskLog

log = TaskLog()
with capture_mlflow(log):
    assert "mlflow" not in sys.modules
    from mlflow import log_param, start_run
    with start_run():
        log_param("a", 1)
assert log.take("t").params == {{"a": "1"}}

import mlflow
mlflow.set_tracking_uri("{tmp_path_factory.mktemp("elsewhere").as_uri()}/store")
with start_run() as run:
    log_param("b", 2)
with capture_mlflow(log):
    assert mlflow.MlflowClient().get_run(run.info.run_id).data.params == {{"b": "2"}}
"""
    command = ["env", "MLFLOW_ALLOW_FILE_STORE=true", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
