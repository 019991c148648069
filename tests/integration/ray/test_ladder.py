"""A ladder on Ray, from the command line."""

import json

import pytest

import latebloom as lb
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store
from support.commands import Command, run, wait_for, write_sweep
from support.tasks import started_epochs

pytestmark = pytest.mark.slow

LADDER = """\
ladder:
  steps: [{loop.steps_per_epoch: 2}, {loop.steps_per_epoch: 4, sleep: 0.3, resources.cpus: 2}]
  target: {loop.steps_per_epoch: 16}
tracking: {model: false}
"""


def test_a_ladder_is_stopped_in_its_second_step_and_resumes_to_its_target(tmp_path):
    write_sweep(tmp_path, "lr: {loguniform: [0.003, 1]}", "trials: 4, scheduler: none", epochs=3, more=LADDER)

    def second_step():
        return fold(RecordReader(Store(tmp_path / "runs/s-step2")))

    with Command("run", "sweep.yaml", cwd=tmp_path) as driver:
        wait_for(lambda: second_step().trials)
        assert "s has stopped" in run("stop", "s", cwd=tmp_path)[1]
        assert driver.finish() == 130
    assert json.loads(run("status", "s", "--json", cwd=tmp_path)[1])["target"]["status"] == "waiting"
    status, output = run("run", "sweep.yaml", cwd=tmp_path)
    assert status == 0
    assert "Running s-step2, up to 1 at a time" in output and "Running s-step1" not in output
    result = lb.load("s", dir=tmp_path / "runs")
    assert result.verdict in output
    assert (result.best.params["lr"], result.best.loop["steps_per_epoch"]) == (result.predicted["lr"], 16)
    assert len(started_epochs(tmp_path)) <= 9 * 3 + 1  # The stop may have cut one epoch in two.

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id], "tags.role = 'sweep'")
    notes = {each.info.run_name: each.data.tags["mlflow.note.content"] for each in runs}
    assert notes.keys() == {"s-step1", "s-step2", "s-target"}
    assert notes["s-target"].startswith("The target reached val/loss")
