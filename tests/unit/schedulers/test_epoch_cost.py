"""Under a time budget, `promote` weighs what an epoch of each trial takes."""

import math
from dataclasses import replace

import numpy as np
import pytest

from latebloom.replay.curves import Curve, Curves
from latebloom.replay.simulation import replay
from latebloom.schedulers.base import Job, NewTrial, RemainingBudget
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.run_to_end import RunToEnd


def timed(seconds, horizon=16):
    """Early results say little, and cost says nothing, about how good a configuration becomes."""
    draw = np.random.default_rng(0)
    epochs = np.arange(1, horizon + 1)
    curves = []
    for each in seconds:
        values = draw.random() + 2 * draw.random() / epochs
        curves.append(Curve(epochs.tolist(), values.tolist(), [None] * horizon, {}, [each] * horizon))
    return Curves(curves, horizon, "val_loss", None, "min")


def at_first_rung(trials):
    scheduler = Promote(8)
    for name, (value, seconds) in trials.items():
        scheduler.spend(name, 1, seconds)
        scheduler.observe(name, 1, value, None)
        scheduler.review(name, 1)
    return scheduler


def test_the_same_seconds_buy_more_trials_and_a_better_result():
    table = timed([1.0, 20.0] * 150)
    weighed, ignored = (replay(table, Promote, 4, repeats=20, shows_seconds=shows) for shows in (True, False))
    assert weighed.regret < 0.8 * ignored.regret
    assert sum(outcome.trials for outcome in weighed.outcomes) > sum(outcome.trials for outcome in ignored.outcomes)


@pytest.mark.parametrize("budget", [None, 1000])
def test_seconds_decide_nothing_for_a_fixed_number_of_trials(budget):
    class Spy(Promote):
        def observe(self, trial, epoch, value, train):
            courses[-1].append((trial, epoch))
            super().observe(trial, epoch, value, train)

    courses = []
    for seed in (0, 1):
        courses.append([])
        replay(timed(np.random.default_rng(seed).lognormal(size=40).tolist()), Spy, budget, repeats=1, trials=30)
    assert courses[0] == courses[1]


def test_a_place_is_multiplied_by_the_time_of_an_epoch_and_status_says_so():
    scheduler = at_first_rung({"slow": (1.0, 2.5), "second": (2.0, 1.0), "third": (3.0, 1.0), "nan": (math.nan, 1e-6)})
    assert scheduler.choose(RemainingBudget(None, 1000, 1)) == Job("second", 2)
    assert scheduler.why_paused("slow").startswith("at epoch 1 it ranked 2 of 4 (counting its time per epoch)")
    assert scheduler.why_paused("nan").startswith("at epoch 1 it ranked 4 of 4")


@pytest.mark.parametrize(("seconds", "chosen"), [(1.0, NewTrial(1)), (100.0, Job("leader", 2))])
def test_more_is_kept_back_for_a_slow_leader(seconds, chosen):
    scheduler = at_first_rung({"leader": (1.0, seconds), "other": (2.0, 1.0)})
    assert scheduler.choose(RemainingBudget(None, 17, 1)) == chosen


@pytest.mark.parametrize(("is_wall_time", "chosen"), [(False, NewTrial(1)), (True, Job("leader", 2))])
def test_the_leader_sets_out_sooner_if_the_limit_is_wall_time(is_wall_time, chosen):
    scheduler = at_first_rung({"leader": (1.0, 1.0), "other": (2.0, 1.0)})
    assert scheduler.choose(RemainingBudget(None, 24, 4, is_wall_time=is_wall_time)) == chosen


@pytest.mark.parametrize("workers", [1, 4])
def test_equal_seconds_replay_as_epochs_do(workers):
    table = timed([0.25] * 50)
    plain = replace(table, curves=[replace(curve, seconds=None) for curve in table.curves])
    assert replay(table, Promote, 5, workers, 3).outcomes == replay(plain, Promote, 5, workers, 3).outcomes


def test_a_replay_sees_no_result_that_the_seconds_did_not_pay_for():
    fast, slow = (
        Curve([1, 2], [4.0, 3.0], [None] * 2, {}, [1.0, 1.0]),
        Curve([1, 2], [2.0, 1.0], [None] * 2, {}, [3.0, 3.0]),
    )
    outcomes = replay(Curves([fast, slow], 2, "val_loss", None, "min"), RunToEnd, 1, repeats=10).outcomes
    # A mean trial takes 4 s. They buy the slow one's first epoch, or all of the fast one and nothing more.
    assert {outcome.best for outcome in outcomes} == {2.0, 3.0}
    assert all(outcome.epochs <= 2 for outcome in outcomes)
