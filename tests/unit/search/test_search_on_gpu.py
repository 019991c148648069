"""Whole searches on the local backend's own worker, with `resources.gpus=1`."""

import sys
from contextlib import closing

import pytest
import torch

import latebloom as lb
from latebloom.backends.local import LocalBackend
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.storage.events import TrialPaused
from latebloom.worker.task_loading import locate_task
from support.commands import SUPPORT, run
from support.searches import curve, sweep_of
from support.tasks import Line

pytestmark = pytest.mark.cuda


class Faulty(Line):
    def forward(self, model, batch):
        assert batch[0].is_cuda
        if self.hp.fault == "memory":
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        if self.hp.fault == "index":
            batch[0][torch.tensor([10**6], device="cuda")].sum().item()
        return model(batch[0])


def search_on_gpu(dir, *arguments, **keys):
    sweep = sweep_of(*arguments, resources={"gpus": 1}, **keys)
    reference = locate_task(sweep.task, {}, dir)
    with SearchRun(sweep, reference, {}, RunOptions(dir=dir, quiet=True), Signals()) as search:
        with closing(LocalBackend(reference, sweep.resources)) as backend:
            search.execute(backend)
        return search.state, search.finish()


def test_paused_trials_match_straight_runs_and_the_winner_is_exported_for_a_cpu(tmp_path):
    state, error = search_on_gpu(tmp_path, {"dropout": 0.2}, search={"trials": 10})
    assert error is None
    assert any(isinstance(event, TrialPaused) for trial in state.trials.values() for event in trial.log[:-1])
    for trial in state.trials.values():
        rows = lb.fit(Line(), trial.params, epochs=8, callbacks=[lb.Statistics()], device="cuda").history
        assert curve(trial) == [(row["epoch"], row["val/loss"]) for row in rows][: trial.epochs]
    best, (x, y) = lb.load("s", tmp_path).best, Line().splits["val"].tensors
    for model in (best.load_model(), torch.load(tmp_path / "s/model/data/model.pth", weights_only=False)):
        assert torch.nn.functional.mse_loss(model(x)[:, 0], y).item() == pytest.approx(best.best_value, rel=1e-3)


def test_a_trial_that_exhausts_the_gpus_memory_ends_alone(tmp_path):
    state, error = search_on_gpu(tmp_path, {"lr": 0.01, "fault": {"grid": ["memory", None]}}, task=Faulty)
    assert error is None and [trial.reason for trial in state.trials.values()] == ["error", "max_epochs"]
    assert state.trials["t0001"].detail.startswith("out of memory")


@pytest.mark.slow
def test_a_device_side_assert_fails_its_trial_and_gives_up_the_worker(tmp_path):
    """In a process of its own, which can use the GPU no more afterwards."""
    program = (
        "import test_search_on_gpu as t; "
        "state, error = t.search_on_gpu('.', {'lr': 0.01, 'fault': {'grid': ['index', None]}}, task=t.Faulty); "
        "print([trial.reason for trial in state.trials.values()], error)"
    )
    paths = f"{SUPPORT.parent}:{SUPPORT.parent / 'unit/search'}"
    _, output = run("-c", program, cwd=tmp_path, program=[sys.executable], env={"PYTHONPATH": paths})
    assert "['error'] the worker hung or died" in output
