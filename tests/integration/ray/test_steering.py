"""A sweep on Ray, steered from other processes."""

import pytest

from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store
from support.commands import Command, run, wait_for, write_sweep

pytestmark = pytest.mark.slow


def test_a_trial_is_added_another_is_stopped_in_mid_job_and_then_the_sweep_is(tmp_path):
    params = "lr: {loguniform: [0.001, 0.1]}, sleep: 0.2"
    write_sweep(tmp_path, params, "trials: 1, scheduler: none, concurrency: 1", epochs=10_000)

    def state():
        return fold(RecordReader(Store(tmp_path / "runs/s")))

    def has_trained(name):
        return name in (trials := state().trials) and trials[name].epochs > 1

    with Command("run", "sweep.yaml", cwd=tmp_path) as driver:
        wait_for(lambda: has_trained("t0001"))
        status, output = run("add", "s", "lr=0.02", cwd=tmp_path)
        assert (status, output.split()[0]) == (0, "t0002")
        assert run("stop", "s", "t0001", cwd=tmp_path)[1].startswith("t0001 is stopped at epoch")
        wait_for(lambda: has_trained("t0002"))
        assert run("stop", "s", cwd=tmp_path)[0] == 0
        stopped = state()
        assert driver.finish() == 130
    assert [trial.reason for trial in stopped.trials.values()] == ["stopped", "interrupted"]
    assert stopped.status == "interrupted" and all(trial.best_checkpoint for trial in stopped.trials.values())
