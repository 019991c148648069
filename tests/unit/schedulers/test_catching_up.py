"""A slow trial goes on while it is on course to pass the leader."""

import math
from functools import partial

import numpy as np
import pytest

from latebloom.replay.curves import Curve, Curves
from latebloom.replay.simulation import replay
from latebloom.schedulers.base import Job, NewTrial, RemainingBudget
from latebloom.schedulers.pace import Streak
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.registry import make_scheduler

BY_TIME = RemainingBudget(None, 10_000, 1)


def fine_tuning(count=60, horizon=32):
    """A low rate starts worst, and gets furthest before it overfits."""
    draw = np.random.default_rng(0)
    epochs = np.arange(1, horizon + 1)
    curves = []
    for peak in np.exp(draw.uniform(math.log(2), math.log(16), count)):
        floor = 2.4 - 0.08 * math.log(peak) + 0.05 * draw.random()
        values = floor + np.where(epochs < peak, 1 - (epochs / peak) ** 2, 0.2 * np.log(epochs / peak))
        curves.append(Curve(epochs.tolist(), values.tolist(), [None] * horizon, {}))
    return Curves(curves, horizon, "val_loss", None, "min")


def pace(values, horizon=16):
    streak = Streak()
    for epoch, value in enumerate(values, 1):
        streak.add(epoch, value, is_at_rung=epoch in (1, 2, 4, 8))
    return streak.pace(horizon)


def paused(curves, horizon=32):
    scheduler = Promote(horizon)
    for trial, values in curves.items():
        for epoch, value in enumerate(values, 1):
            scheduler.observe(trial, epoch, value, None)
        if len(values) < horizon:
            scheduler.review(trial, len(values))
    return scheduler


@pytest.mark.parametrize("workers", [1, 4])
def test_low_rates_that_start_worst_and_win_are_found_within_a_budget(workers):
    promote, asha, none = (
        replay(fine_tuning(), partial(make_scheduler, name), 12, workers, repeats=8).regret
        for name in ("promote", "asha", "none")
    )
    assert promote <= none < asha / 2


def test_a_fixed_number_of_trials_gives_the_winner_of_no_pruning_for_less():
    pruned, full = (
        replay(fine_tuning(), partial(make_scheduler, name), None, repeats=5, trials=16) for name in ("promote", "none")
    )
    assert pruned.regrets == full.regrets
    assert max(outcome.epochs for outcome in pruned.outcomes) < 0.7 * 16 * 32


def test_small_models_that_start_best_do_not_hide_the_large_ones():
    """Two in five are small, so they alone fill the first rung's usual fraction, and lead."""
    draw = np.random.default_rng(0)
    epochs = np.arange(1, 25)
    curves = []
    for start, floor in [(5.0, 3.2), (5.0, 3.2), (6.0, 2.8), (6.0, 2.8), (6.0, 2.8)] * 8:
        values = floor + 0.02 * draw.random() + (start - floor) * np.exp(-((epochs / draw.uniform(6, 16)) ** 2))
        curves.append(Curve(epochs.tolist(), values.tolist(), [None] * 24, {}))
    outcomes = replay(Curves(curves, 24, "val_loss", None, "min"), Promote, 10, repeats=10).outcomes
    assert all(outcome.best < 3 for outcome in outcomes)


def test_trials_that_took_a_rungs_places_do_not_keep_its_best_waiting():
    earlier = {f"poor{n}": [3.0 + n, 9.0] for n in range(5)}
    scheduler = paused(earlier | {"best": [1.0]}, horizon=2)
    assert scheduler.choose(BY_TIME) == Job("best", 2)


def test_a_loss_keeps_its_ratio_and_a_score_its_step():
    assert pace([8.0, 4.0], horizon=4).at_horizon == pytest.approx(1.0)
    assert pace([-0.1, -0.2], horizon=4).at_horizon == pytest.approx(-0.4)


def test_the_slower_of_the_latest_paces_counts():
    steady, fading, gaining = (pace([-1.0, -2.0, third, -4.5]) for third in (-3.25, -4.4, -2.1))
    assert [each.at_horizon for each in (steady, fading, gaining)] == pytest.approx([-19.5, -5.7, -19.5])
    assert [each.is_slowing for each in (steady, fading, gaining)] == [False, True, False]


@pytest.mark.parametrize(
    "values", [[3.0], [3.0, 3.0], [3.0, 2.0, 2.5, 1.0], [math.inf, 2.0], [3.0, 2.0, math.inf, 1.0]]
)
def test_only_steady_improvement_has_a_pace(values):
    assert pace(values) is None


STILL_IMPROVING = [2 + 1 / epoch for epoch in range(1, 33)]
PEAKED = [3.0, 2.0, *[2.5] * 30]


@pytest.mark.parametrize(
    ("leader", "slow", "goes_on"),
    [
        (STILL_IMPROVING, [4.0, 3.9, 3.8, 3.7], True),
        (STILL_IMPROVING, [4.0, 3.99, 3.98, 3.97], False),  # It would not arrive in time.
        (STILL_IMPROVING, [4.2, 3.9, 3.8, 3.7], False),
        (PEAKED, [4.2, 3.9, 3.8, 3.7], True),
        (PEAKED, [4.0, 3.99, 3.97, 3.94], True),
        (PEAKED, [4.2, 3.99, 3.98, 3.97], False),
    ],
    ids=["on course", "too slow", "slowing", "peaked: slowing", "peaked: too slow", "peaked: both"],
)
def test_the_last_of_a_rung_goes_on_only_if_it_is_catching_up(leader, slow, goes_on):
    scheduler = paused({"a": leader, "b": leader, "c": leader, "slow": slow})
    assert ("is catching up" in scheduler.why_paused("slow")) == goes_on
    assert (scheduler.rivals_ahead("slow") == 0) == goes_on
    assert scheduler.choose(BY_TIME) == (Job("slow", 8) if goes_on else NewTrial(1))


def test_code_that_cannot_save_is_not_stopped_while_it_is_catching_up():
    scheduler = paused(dict.fromkeys("abc", STILL_IMPROVING))
    scheduler.restarts = True
    for epoch, value in enumerate([4.0, 3.9, 3.8, 3.7], 1):
        scheduler.observe("slow", epoch, value, None)
    assert scheduler.review("slow", 4) == Job("slow", 8)
