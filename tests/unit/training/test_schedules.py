"""The rate that each update really uses, against torch's own schedulers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as torchs

from latebloom.config.loop_settings import Segment
from latebloom.training.lr_schedule import multiplier
from support.loop_tasks import Blobs, Scripted, drive, fit, same


class Rated(Blobs):
    """Four steps an epoch. `used` gets the optimizer's settings at every update."""

    def __init__(self, make=None, interval="step"):
        super().__init__()
        self.make, self.scheduler_interval, self.used = make, interval, []

    def optimizer(self, model, hp):
        optimizer = torch.optim.SGD(model.parameters(), lr=hp.lr, momentum=0.9, weight_decay=hp.weight_decay)
        optimizer.register_step_pre_hook(lambda o, *_: self.used.append({**o.param_groups[0], "params": None}))
        return optimizer

    def scheduler(self, optimizer, hp, steps):
        return self.make and self.make(optimizer, steps)

    @property
    def rates(self):
        return [group["lr"] for group in self.used]


def rates_of(make, steps, lr=0.05):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr, momentum=0.9)
    scheduler, rates = make(optimizer, steps), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def warm_then_cosine(optimizer, steps):
    parts = [torchs.LinearLR(optimizer, 0.25, total_iters=3), torchs.CosineAnnealingLR(optimizer, steps - 3)]
    return torchs.SequentialLR(optimizer, parts, [3])


TORCHS = {
    "cosine": lambda o, n: torchs.CosineAnnealingLR(o, n),
    "lambda": lambda o, n: torchs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "milestones": lambda o, n: torchs.MultiStepLR(o, [2, 7]),
    "one cycle": lambda o, n: torchs.OneCycleLR(o, 2 * o.defaults["lr"], total_steps=n),
    "cyclic": lambda o, n: torchs.CyclicLR(o, o.defaults["lr"] / 5, o.defaults["lr"], 2),
    "restarts": lambda o, n: torchs.CosineAnnealingWarmRestarts(o, 3),
    "chained": lambda o, n: torchs.ChainedScheduler([torchs.ExponentialLR(o, 0.9), torchs.StepLR(o, 4)]),
    "sequential": warm_then_cosine,
}


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ([{"kind": "cosine"}], TORCHS["cosine"]),
        ([{"kind": "linear"}], lambda o, n: torchs.LinearLR(o, 1, 0, n)),
        ([{"kind": "exponential", "end": 0.01}], lambda o, n: torchs.ExponentialLR(o, 0.01 ** (1 / n))),
        (
            [{"kind": "constant", "start": 0.5, "steps": 5}, {"kind": "constant", "start": 1}],
            lambda o, n: torchs.ConstantLR(o, 0.5, 5),
        ),
        ([{"kind": "linear", "start": 0.25, "steps": 3}, {"kind": "cosine"}], warm_then_cosine),
        ([{"kind": "linear", "steps": 5}], lambda o, n: torchs.LambdaLR(o, lambda step: min(step / 5, 1))),
        (
            [{"kind": "linear", "steps": 4}, {"kind": "inverse_sqrt"}],
            lambda o, n: torchs.LambdaLR(o, lambda step: min(step / 4, math.sqrt(4 / max(step, 1)))),
        ),
    ],
)
def test_segments_give_the_rates_of_torchs_schedulers(schedule, make):
    task = Rated()
    result = fit(task, epochs=3, schedule=schedule)
    assert task.rates == pytest.approx(rates_of(make, 12))
    assert [row["lr"] for row in result.history] == task.rates[3::4]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(["linear", "cosine", "exponential"]), st.integers(1, 9), st.floats(0.01, 2))))
def test_each_segment_starts_where_the_last_ended_and_stays_between_its_ends(drawn):
    segments = [Segment(kind="constant", steps=1), *(Segment(kind=k, steps=n, end=end) for k, n, end in drawn)]
    level, step = 1.0, 1
    for _, steps, end in drawn:
        values = [multiplier(segments, step + offset, 1000) for offset in range(steps + 1)]
        assert (values[0], values[-1]) == pytest.approx((level, end))
        assert all(min(level, end) - 1e-9 <= value <= max(level, end) + 1e-9 for value in values)
        level, step = end, step + steps


@pytest.mark.parametrize("name", TORCHS)
def test_a_tasks_own_scheduler_survives_a_resume(name):
    task = Rated(TORCHS[name])
    after = drive(task, epochs=3, saved=drive(task, epochs=3, halt=2).saved)
    assert task.rates == rates_of(TORCHS[name], 12)
    assert after.metrics[3]["lr"] == task.rates[-1]


@pytest.mark.parametrize("name", TORCHS)
def test_a_tasks_own_scheduler_takes_up_a_new_rate_and_a_longer_horizon(name):
    task = Rated(TORCHS[name])
    drive(task, {"lr": 0.01}, epochs=5, saved=drive(task, epochs=2).saved)
    assert task.rates[8:] == pytest.approx(rates_of(TORCHS[name], 20, lr=0.01)[8:])


@pytest.mark.parametrize("eval_at_start", [False, True])
@pytest.mark.parametrize(("interval", "ticks", "steps_each"), [("epoch", 6, 4), ("evaluation", 3, 8)])
def test_a_scheduler_is_stepped_at_its_interval(interval, ticks, steps_each, eval_at_start):
    task = Rated(TORCHS["cosine"], interval)
    fit(task, epochs=6, eval_every=2, eval_at_start=eval_at_start)
    assert task.rates == [rate for rate in rates_of(TORCHS["cosine"], ticks) for _ in range(steps_each)]


def test_a_plateau_scheduler_watches_the_metric_across_a_resume():
    class Plateau(Scripted):
        def scheduler(self, optimizer, hp, steps):
            return torchs.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)

    task, options = Plateau([None, 1, 2, 2, 2, 3, 3]), {"epochs": 6, "metric": "val/value", "mode": "max"}
    after = drive(task, {"lr": 0.2}, saved=drive(task, {"lr": 0.1}, until=3, **options).saved, **options)
    assert [metrics["lr"] for metrics in after.metrics.values()] == [0.2, 0.1, 0.1]


def test_segments_drops_and_a_scheduler_multiply():
    task = Rated(TORCHS["lambda"])
    fit(task, epochs=2, schedule=[{"kind": "linear"}], lr_drop={"factor": 0.5, "at_latest": 0})
    assert task.rates == pytest.approx([0.05 / (1 + n) * (1 - n / 8) * (0.5 if n > 3 else 1) for n in range(8)])


def test_stopping_early_leaves_the_horizon_alone():
    task = Rated()
    fit(task, epochs=10, max_steps=6, schedule=[{"kind": "cosine"}])
    assert task.rates == pytest.approx(rates_of(TORCHS["cosine"], 40)[:6])


def test_a_longer_horizon_puts_a_decayed_rate_back_on_the_longer_curve(tmp_path):
    task = Rated()
    for epochs in (2, 4):
        fit(task, epochs=epochs, schedule=[{"kind": "cosine"}], dir=tmp_path)
    assert task.rates == pytest.approx(rates_of(TORCHS["cosine"], 8) + rates_of(TORCHS["cosine"], 16)[8:])


def test_changed_parameters_take_effect_after_loading_and_the_moments_are_kept():
    task, changed = Blobs(train=8), {"lr": 0.002, "weight_decay": 0.7}
    after = drive(task, changed, epochs=3, saved=drive(task, epochs=3, until=2).saved)
    torch.manual_seed(0)
    model, (x, y) = task.model(None), task.splits["train"].tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.01)
    for update in ({}, {}, changed):
        optimizer.param_groups[0].update(update)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(after.weights, model.state_dict())


def test_a_changed_rate_outlasts_the_next_checkpoint():
    task, changed = Rated(), {"lr": 0.002, "weight_decay": 0}
    second = drive(task, changed, epochs=3, until=2, saved=drive(task, epochs=3, until=1).saved)
    third = drive(task, changed, epochs=3, saved=second.saved)
    assert [(group["lr"], group["weight_decay"]) for group in task.used] == [(0.05, 0.01)] * 4 + [(0.002, 0)] * 8
    same(third.weights, drive(task, changed, epochs=3, saved=drive(task, epochs=3, until=1).saved).weights)
