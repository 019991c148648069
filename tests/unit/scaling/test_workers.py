import json
import os
import subprocess
import sys

import pytest

from latebloom.scaling.workers import advise, worker_counts

MEASURED = {1: 100.0, 2: 180.0, 4: 300.0, 8: 310.0}


def test_counts_double_and_end_at_the_most():
    assert [worker_counts(most) for most in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_many_trials_get_one_worker_each():
    advice = advise(MEASURED, capacity=8, trials=64)
    assert (advice.for_search, advice.for_one_trial) == (1, 4)
    assert [layout.efficiency for layout in advice.layouts] == pytest.approx([1, 0.9, 0.75, 0.3875])
    assert advice.layouts[1].search_time == pytest.approx((16 / 180) / (8 / 100))
    assert advice.text.startswith("Run more trials at once: resources.workers=1, 8 at a time.")


@pytest.mark.parametrize(("trials", "concurrency", "workers"), [(2, None, 4), (4, None, 2), (64, 2, 4), (1, None, 4)])
def test_workers_that_would_idle_join_the_trials(trials, concurrency, workers):
    advice = advise(MEASURED, 8, trials, concurrency)
    assert advice.for_search == workers and advice.text.startswith("Give each trial more workers")


def test_efficiency_starts_from_the_fewest_workers_that_ran():
    advice = advise({2: 100.0, 4: 150.0}, capacity=4, trials=10)
    assert advice.for_search == 2 and [layout.efficiency for layout in advice.layouts] == [1, 0.75]


SLEEPER = """
import time
import torch
import latebloom as lb

class Sleepy(torch.nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        time.sleep(1 if self.calls == 1 or not self.training else 0.01 * len(inputs))
        return super().forward(inputs)

class Sleeper(lb.Task):
    def model(self, hp):
        print("building")
        return Sleepy(1, 1)

    def data(self, split, hp):
        return torch.utils.data.TensorDataset(torch.ones(200, 1))

    def losses(self, output, batch):
        return {"loss": lb.mean(output**2)}
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs room for two workers")
def test_a_task_that_sleeps_per_sample_is_timed_without_warm_up_or_evaluation(tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    (tmp_path / "sleep.yaml").write_text(
        "{task: 'sleeper.py:Sleeper', params: {lr: 0.01, batch_size: 40}, loop: {epochs: 1, max_steps: 1}}"
    )
    command = [sys.executable, "-m", "latebloom", "scale", "workers", "sleep.yaml", "--max-workers=2", "--seconds=4"]
    done = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True, timeout=840)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    one, two = found["measured"]
    assert 55 < one["slowest"] <= one["samples_per_second"] <= 100  # A worker sleeps 10 ms for each sample.
    assert 120 < two["samples_per_second"] <= 200
    assert two["efficiency"] == pytest.approx(two["samples_per_second"] / one["samples_per_second"] / 2)
    assert (found["trials"], found["for_search"]) == (1, 2)
    assert not (tmp_path / "runs").exists()
