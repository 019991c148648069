"""The starters of a function and a script, as a Ray job and under a driver that is killed."""

import signal

import pytest

import latebloom as lb
from support.checks import assert_whole, curves
from support.commands import Command, run, wait_for
from support.nodes import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.faults, pytest.mark.timeout(1200)]
RUN = ("run", "sweep.yaml", "search.sampler=random", "search.trials=8", "search.confirm=null", "loop.epochs=64")


@pytest.mark.parametrize("kind", ["loop", "script"])
def test_a_killed_driver_leaves_no_process_and_its_curves_are_those_of_a_job_run_straight(tmp_path, kind):
    folder = tmp_path / "my project"
    assert run("init", folder, "--kind", kind, cwd=tmp_path)[0] == 0
    with Cluster() as cluster:
        cluster.add_node()
        job = cluster.submit("job", folder, "latebloom", *RUN, "search.scheduler=none", "--dir", tmp_path / "job")
        assert job.wait() == 0, job.output
        cluster.assert_no_leaks()
    assert_whole(tmp_path / "job", "starter", trials=8)
    straight = curves(tmp_path / "job", "starter")

    def has_trained():
        record = folder / "runs/starter/record/00000001.jsonl"
        return record.exists() and sum(trial.epochs for trial in lb.load("starter", folder / "runs").trials) > 20

    with Command(*RUN, cwd=folder) as killed:
        wait_for(has_trained)
        killed.process.kill()
        assert killed.finish() == -signal.SIGKILL
    status, output = run(*RUN, cwd=folder)
    assert status == 0 and "Resuming starter" in output and "Pausing: by" in output
    assert_whole(folder / "runs", "starter", trials=8)
    for trial, curve in curves(folder / "runs", "starter").items():
        assert curve == straight[trial][: len(curve)]
