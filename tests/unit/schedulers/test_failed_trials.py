"""A trial that has failed cannot win, so nothing is kept for it and nothing calls it the best."""

import math

import pytest

from latebloom.replay.curves import Curve, Curves
from latebloom.replay.simulation import replay
from latebloom.schedulers.base import Job, RemainingBudget
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.registry import make_scheduler

CLOSING = RemainingBudget(0, None, 1)


def trained(horizon, curves):
    """Each curve has a value for epochs 1, 2, 4 and so on, and pauses where it stops."""
    scheduler = Promote(horizon)
    for trial, values in curves.items():
        for power, value in enumerate(values):
            scheduler.observe(trial, 2**power, value, None)
        scheduler.review(trial, 2 ** (len(values) - 1))
    return scheduler


def crash(scheduler, *trials):
    for trial in trials:
        scheduler.fail(trial)
        scheduler.end(trial)


def test_the_findings_never_call_a_failed_trial_the_best():
    scheduler = trained(8, {"a": [2.0, 1.0], "b": [3.0, 2.0], "c": [4.0, 3.0]})
    assert "a, which later had the best value, ranked 1 of 3" in scheduler.findings()
    crash(scheduler, "a")
    assert "b, which later had the best value, ranked 2 of 3" in scheduler.findings()
    crash(scheduler, "b", "c")
    assert scheduler.findings().endswith("the order at epoch 1 held to epoch 2 (3 of 3 pairs of trials).")


@pytest.mark.parametrize("last", [0.5, math.nan])
def test_the_reserve_is_kept_for_a_trial_that_can_win(last):
    curves = {"a": [4.0, 2.0, 1.0, last], "b": [5.0, 4.0, 3.0]} | {f"poor{n}": [9.0 + n] for n in range(12)}
    scheduler = trained(8, curves)
    crash(scheduler, "a")
    assert scheduler.choose(RemainingBudget(None, 4, 1)) == Job("b", 8)


def test_crashes_after_a_peak_do_not_pass_for_a_stopping_rule():
    scheduler = trained(64, {"a": [1.0, 1.1], "b": [1.0, 1.2], "c": [1.0, 1.3], "sound": [3.0, 2.0]})
    crash(scheduler, "a", "b", "c")
    scheduler.observe("running", 1, 1.5, None)
    assert scheduler.choose(RemainingBudget(None, 63, 2)) is None  # all that is left is kept for "running"


@pytest.mark.parametrize("seen", [[], [(3, 9.0)], [(4, math.nan)]], ids=["at once", "past its peak", "on arrival"])
def test_a_closing_place_goes_to_the_next_however_the_trial_fails(seen):
    scheduler = trained(4, {name: [value + 1, value] for value, name in enumerate("abcd", 1)})
    assert [scheduler.choose(CLOSING) for _ in range(3)] == [Job("a", 4), Job("b", 4), None]
    for epoch, value in seen:
        scheduler.observe("a", epoch, value, None)
    crash(scheduler, "a")
    assert [scheduler.choose(CLOSING) for _ in range(2)] == [Job("c", 4), None]
    assert scheduler.why_paused("d") == "at epoch 2 it ranked 3 of 4 (counting its trend), and 2 trained further"


def test_a_replay_finishes_a_sound_trial_when_the_best_diverges_at_the_horizon():
    failures = []

    class Spy(Promote):
        def fail(self, trial):
            failures.append(trial)
            super().fail(trial)

    curves = [Curve([1, 2], values, [None, None], {}) for values in ([1.0, math.nan], [3.0, 0.5], [4.0, 4.0])]
    table = Curves(curves, 2, "val_loss", None, "min")
    result = replay(table, Spy, None, repeats=6, trials=3)
    assert len(failures) == 6 and result.regret == 0


def test_the_median_rule_takes_further_results_of_a_trial_that_it_has_stopped():
    """A record made under another scheduler has them."""
    scheduler = make_scheduler("median", 8)
    for trial, value in enumerate([1.0, 1.0, 1.0, 9.0]):
        scheduler.observe(str(trial), 1, value, None)
    assert "ranked 4 of 4" in scheduler.review("3", 1).why
    scheduler.observe("3", 2, 0.5, None)
    assert scheduler.review("3", 2) == Job("3", 3)
