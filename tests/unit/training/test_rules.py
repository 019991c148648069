"""Stopping and dropping the rate, on curves worked out by hand."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.loop_tasks import Scripted, drive, fit

NAN = math.nan


def rules_outcome(values, mode="min", **loop):
    """(evaluation it ended at, reason, best evaluation, evaluations after which the rate dropped)"""
    sign, stop = (1 if mode == "min" else -1), dict(loop.pop("stop", {}))
    if "target" in stop:
        stop["target"] *= sign
    stop["give_up_beyond"] = [sign * level for level in stop.get("give_up_beyond", [])]
    options = {"epochs": len(values) - 1, "eval_at_start": True, "full_train": False, "stop": stop} | loop
    result = fit(Scripted([sign * value for value in values]), metric="val/value", mode=mode, **options)
    rates = [row["lr"] for row in result.history]
    assert any(character.isdigit() for character in result.detail)
    drops = [t for t in range(len(rates) - 1) if rates[t + 1] < rates[t]]
    return result.epochs, result.reason, result.best_epoch, drops


CASES = {
    "all off by default": ([3, 4, 5, 6], {}, (3, "max_epochs", 0, [])),
    "zero, null and empty are off": (
        [3, 4, 5, 6],
        {"stop": {"patience": None, "patience_ramp": 0, "min_rate": 0}, "lr_drop": {"after": None}},
        (3, "max_epochs", 0, []),
    ),
    "NaN": ([3, 2, NAN, 1], {}, (2, "diverged", 1, [])),
    "an infinitely good value": ([3, -math.inf, 1], {"stop": {"target": 0}}, (1, "diverged", 0, [])),
    "NaN at the start": ([NAN, 1], {}, (0, "diverged", None, [])),
    "NaN before the horizon": ([3, NAN], {}, (1, "diverged", 0, [])),
    "target met exactly": ([3, 2, 1, 0], {"stop": {"target": 2}}, (1, "target_reached", 1, [])),
    "target before the horizon": ([3, 2], {"stop": {"target": 2}}, (1, "target_reached", 1, [])),
    "a tie is no improvement": ([3, 2, 2, 2, 2, 1, 1], {"stop": {"patience": 2}}, (4, "no_improvement", 1, [])),
    "the horizon before patience": ([3, 2, 2, 2, 2], {"stop": {"patience": 2}}, (4, "max_epochs", 1, [])),
    "a ramp is impatient early": (
        [3, 4, 4, 1, 1, 1],
        {"stop": {"patience": 4, "patience_ramp": 8}},
        (2, "no_improvement", 0, []),
    ),
    "and patient late": (
        [9, 8, 7, 6, 5, 6, 6, 6, 6, 6, 6],
        {"stop": {"patience": 3, "patience_ramp": 4}},
        (8, "no_improvement", 4, []),
    ),
    "too slow": ([9, 7, 6, 5, 4.5, 4, 3], {"stop": {"patience": 2, "min_rate": 1}}, (4, "too_slow", 4, [])),
    "no pace before a whole window": (
        [9, 9, 9, 9, 9, 9],
        {"stop": {"patience": 3, "min_rate": 1}},
        (3, "too_slow", 0, []),
    ),
    "projected short of the level": (
        [9, 8, 7, 6.5, 6, 5, 4],
        {"stop": {"patience": 2, "give_up_beyond": [3]}},
        (3, "cannot_reach_target", 3, []),
    ),
    "the level follows the drops": (
        [9, 8, 7, 6, 5, 4, 3],
        {"stop": {"patience": 1, "give_up_beyond": [3, 2]}, "lr_drop": {"at_latest": 3}},
        (4, "cannot_reach_target", 4, [3]),
    ),
    "the last level stays": (
        [1, 2, 2, 2, 2, 2, 2],
        {"stop": {"patience": 5, "give_up_beyond": [9, 0]}, "lr_drop": {"after": 1}},
        (5, "cannot_reach_target", 0, [2, 4]),
    ),
    "drops count from the best or the last drop": (
        [3, 4, 4, 2, 4, 4, 4, 4, 4],
        {"lr_drop": {"after": 1, "at_latest": 3}},
        (8, "max_epochs", 3, [2, 5, 7]),
    ),
}


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("name", CASES)
def test_each_rule(name, mode):
    values, loop, expected = CASES[name]
    assert rules_outcome(values, mode, **loop) == expected


def test_the_projected_best_counts_scheduled_evaluations():
    task = Scripted([10 - epoch / 2 for epoch in range(13)])
    rows = fit(task, epochs=12, eval_every=3, metric="val/value", stop={"patience": 2}).history
    assert {row["epoch"]: row["projected_best"] for row in rows if "projected_best" in row} == {9: 4, 12: 4}


def test_extra_evaluations_advance_no_rule():
    values = [5, NAN, 0, 4, 0, 9, 4, 9, 0, 4, 9, 9, 4, 9]
    options = {"eval_every": 3, "stop": {"patience": 2, "target": 1}, "lr_drop": {"at_latest": 2}}
    outcome = drive(Scripted(values), epochs=13, eval_at_start=True, metric="val/value", **options)
    assert (max(outcome.metrics), outcome.ending.reason) == (12, "no_improvement")
    assert [epoch for epoch, metrics in outcome.metrics.items() if metrics["lr"] < 0.05] == [8, 9, 12]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 6), min_size=8, max_size=8), st.integers(1, 3), st.integers(1, 6), st.booleans())
@pytest.mark.slow
def test_a_pause_or_a_shorter_first_horizon_changes_no_decision(values, patience, epoch, extended):
    task = Scripted(values)
    options = {"metric": "val/value", "eval_at_start": True, "full_train": False, "stop": {"patience": patience}}
    options |= {"lr_drop": {"after": 1}, "average": {"after": 1}}
    whole = drive(task, epochs=7, **options)
    first = drive(task, epochs=epoch if extended else 7, until=epoch, **options)
    second = drive(task, epochs=7, saved=first.saved, **options)
    assert (second.ending, second.step) == (whole.ending, whole.step)
    assert second.metrics.items() <= whole.metrics.items()
