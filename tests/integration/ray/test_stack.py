"""Stacks on Ray, from the command line."""

import shutil

import psutil
import pytest

import latebloom as lb
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store
from support import stack_tasks
from support.commands import Command, run, wait_for

pytestmark = pytest.mark.slow

SWEEP = """\
name: s
task: task.py:Noted
params: {lr: {loguniform: [1e-4, 1e-3]}, weight_decay: {loguniform: [0.01, 1]}, batch_size: 8}
loop: {epochs: 8, steps_per_epoch: 40, clip_norm: 0.5}
search: {trials: 32, stack: 8, concurrency: 1}
tracking: {model: false}
"""
TASK = """\
import os
from pathlib import Path

from support.stack_tasks import Blobs


class Noted(Blobs):
    def __init__(self):
        super().__init__()
        Path("pid").write_text(str(os.getpid()))
"""


def test_a_stacked_search_survives_a_sigkill_of_its_worker_and_then_of_its_driver(tmp_path):
    (tmp_path / "sweep.yaml").write_text(SWEEP)
    (tmp_path / "task.py").write_text(TASK)
    shutil.copytree(stack_tasks.__file__.rpartition("/")[0], tmp_path / "support")

    def state():
        return fold(RecordReader(Store(tmp_path / "runs/s")))

    def evaluations():
        return sum(len(trial.evaluations) for trial in state().trials.values())

    with Command("run", "sweep.yaml", cwd=tmp_path) as driver:
        wait_for(evaluations)
        psutil.Process(int((tmp_path / "pid").read_text())).kill()
        wait_for(lambda: "lost their worker" in driver.output)
        before = evaluations()
        wait_for(lambda: evaluations() > before + 8)
        driver.process.kill()
    assert state().status == "running"
    assert run("run", "sweep.yaml", cwd=tmp_path)[0] == 0
    finished = state()
    assert len(finished.trials) == len(lb.load("s", dir=tmp_path / "runs").trials) == 32
    assert {trial.reason for trial in finished.trials.values()} == {None, "max_epochs"}
    stack_tasks.assert_curves_as_alone(finished, stack_tasks.Blobs, list(finished.trials.values())[:12])
