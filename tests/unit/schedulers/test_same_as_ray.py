"""`asha` and `median` against Ray's own classes, on interleaved trials with ties, gaps and extreme values."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from latebloom.schedulers.base import Prune
from latebloom.schedulers.registry import make_scheduler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")]

CONTROLLER = SimpleNamespace(get_live_trials=list)
VALUES = [
    lambda draw: draw.gauss(0, 1),
    lambda draw: draw.randrange(1, 5) / 10,  # ties, and means that round
    lambda draw: draw.choice([1e308, -1e308, 1.7e308, 0.0, 1.0]),
]


@dataclass(frozen=True)
class Trial:
    trial_id: str


def decision_epochs(scheduler):
    epochs = [scheduler.review("unseen", 0).until]
    while epochs[-1] < scheduler.epochs:
        epochs.append(scheduler.review("unseen", epochs[-1]).until)
    return epochs[:-1]


def compare(ours, rays, draw):
    """Returns each decision, as whether the trial was stopped."""
    value = draw.choice(VALUES)
    ahead = {Trial(str(n)): [e for e in decision_epochs(ours) if draw.random() < 0.85] for n in range(30)}
    for trial in ahead:
        rays.on_trial_add(CONTROLLER, trial)
    decisions = []
    while running := [trial for trial, epochs in ahead.items() if epochs][:6]:
        trial = draw.choice(running)
        result = {"epoch": ahead[trial].pop(0), "value": value(draw)}
        ours.observe(trial.trial_id, result["epoch"], result["value"], None)
        stopped = isinstance(ours.review(trial.trial_id, result["epoch"]), Prune)
        assert stopped == (rays.on_trial_result(CONTROLLER, trial, result) == "STOP")
        decisions.append(stopped)
        if stopped:
            ahead[trial] = []
    return decisions


def test_median_decides_as_rays_rule_does():
    from ray.tune.schedulers import MedianStoppingRule

    decisions = []
    for seed in range(40):
        draw = random.Random(seed)
        horizon, grace = draw.choice([3, 12, 60]), draw.choice([1, 1, 2, 5])
        rays = MedianStoppingRule("epoch", "value", "min", grace_period=grace)
        decisions += compare(make_scheduler("median", horizon, grace), rays, draw)
    assert min(decisions.count(True), decisions.count(False)) > 200


def test_asha_decides_as_rays_rule_does():
    from ray.tune.schedulers import ASHAScheduler

    decisions = []
    for seed in range(80):
        draw = random.Random(seed)
        horizon, grace = draw.choice([5, 50, 243, 1000]), draw.choice([1, 1, 2, 3])
        factor = draw.choice([1.1, 1.5, math.sqrt(2), 2, 3, 4, 10])
        rays = ASHAScheduler("epoch", "value", "min", max_t=horizon, grace_period=grace, reduction_factor=factor)
        decisions += compare(make_scheduler("asha", horizon, grace, factor), rays, draw)
    assert min(decisions.count(True), decisions.count(False)) > 500
