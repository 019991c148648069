import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latebloom.replay.curves import Curve, Curves
from latebloom.replay.simulation import replay
from latebloom.schedulers.base import Job, RemainingBudget
from latebloom.schedulers.pace import forecast
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.run_to_end import RunToEnd
from support.effort import lines_run

EPOCHS = np.arange(1, 33)


def table(values, trains=None):
    trains = [[None] * len(row) for row in values] if trains is None else trains.tolist()
    epochs = list(range(1, values.shape[1] + 1))
    curves = [Curve(epochs, row, train, {}) for row, train in zip(values.tolist(), trains, strict=True)]
    return Curves(curves, len(epochs), "val_loss", None, "min")


def draws(count, seed=0):
    return np.random.default_rng(seed).random((2, count, 1))


def steady(count=200):
    values = draws(count)[0] + 1 / EPOCHS
    return table(values, values - 0.1)


def memorising(count=60, with_train=True):
    """The faster a model memorises, the worse it validates, until the fastest third generalise after epoch 8."""
    speed, luck = draws(count)
    values = 3 + speed * np.log1p(EPOCHS)
    values = np.where((speed > 2 / 3) & (EPOCHS > 8), luck + (values - luck) * (8 / EPOCHS) ** 2, values)
    return table(values, 3 * np.exp(-speed * EPOCHS) if with_train else None)


def cost(result):
    return np.mean([outcome.epochs for outcome in result.outcomes])


def kept(curves, **options):
    made = []
    replay(curves, lambda horizon: made.append(Promote(horizon)) or made[-1], repeats=1, **options)
    return made[0]


def test_steady_curves_give_the_same_winner_for_under_three_tenths_of_the_work():
    pruned, full = (replay(steady(), kind, None, repeats=5, trials=80) for kind in (Promote, RunToEnd))
    assert pruned.regrets == full.regrets
    assert cost(pruned) < 0.3 * cost(full)


@pytest.mark.parametrize("workers", [1, 4])
def test_late_bloomers_that_validate_worst_early_on_are_found(workers):
    pruned, full = (replay(memorising(), kind, 8, workers, repeats=20) for kind in (Promote, RunToEnd))
    assert pruned.regret < full.regret


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_rung_at_which_all_trials_tie_cuts_none(restarts, workers):
    def make(horizon):
        scheduler = Promote(horizon)
        scheduler.restarts = restarts
        return scheduler

    values = np.where(EPOCHS > 1, draws(40)[0] + 1 / EPOCHS, 5.0)[:, :8]
    assert replay(table(values), make, None, workers, repeats=5, trials=40).regret == 0


def test_disagreement_with_training_is_reported():
    assert "Training and validation disagreed" in kept(memorising(), budget=8).findings()
    assert "Most trials got worse" in kept(memorising(with_train=False), budget=8).findings()
    assert re.fullmatch(
        r"Early results: the order at epoch 1 held to epoch \d+ \((\d+) of \1 pairs of trials\)\. "
        r"\d+, which later had the best value, ranked 1 of \d+ at epoch 1\.",
        kept(steady(), budget=8).findings(),
    )


def test_more_trials_go_on_once_the_leaders_prove_to_come_from_far_back():
    early, late = draws(300)
    unrelated = np.where(EPOCHS < 3, early + 1, late) + 1 / EPOCHS
    curves = [table(unrelated, unrelated), steady(300)]
    misleading, reliable = (np.mean([o.trials for o in replay(c, Promote, 20, repeats=5).outcomes]) for c in curves)
    assert misleading < 0.9 * reliable  # the same budget, spent on fewer trials


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    horizon=st.integers(1, 70),
    budget=st.floats(1, 8),
    workers=st.integers(1, 8),
    trials=st.none() | st.integers(1, 40),
    seed=st.integers(0, 99),
)
def test_a_budget_is_never_overspent_and_some_trial_finishes(horizon, budget, workers, trials, seed):
    budget += 2 * workers / horizon  # every worker starts a trial before there is a leader to save for
    noise = np.random.default_rng(seed).random((2, 30, horizon))
    [outcome] = replay(table(*noise), Promote, budget, workers, 1, seed=seed, trials=trials).outcomes
    assert outcome.epochs <= round(budget * horizon)
    assert outcome.finished >= 1


def test_four_workers_are_kept_busy():
    [outcome] = replay(steady(), Promote, 20, workers=4, repeats=1).outcomes
    assert outcome.epochs == 20 * 32
    assert outcome.epochs / 4 > 0.85 * outcome.duration


def test_an_ample_budget_does_not_undo_the_saving_on_a_fixed_number_of_trials():
    ample, unlimited = (replay(steady(), Promote, budget, repeats=3, trials=30) for budget in (1000, None))
    assert ample.outcomes == unlimited.outcomes


def test_trials_that_stop_early_by_themselves_do_not_pass_their_places_down_the_ranking():
    values = draws(80)[0] + np.abs(EPOCHS[:14] - 10) / 100
    curves = replace(table(values, values), horizon=32)
    pruned, full = (replay(curves, kind, None, repeats=3, trials=80) for kind in (Promote, RunToEnd))
    assert pruned.regrets == full.regrets
    assert cost(pruned) < cost(full) / 2


def paused_at_first_rung(values, horizon=2):
    scheduler = Promote(horizon)
    for trial, value in values.items():
        scheduler.observe(trial, 1, value, None)
        scheduler.review(trial, 1)
    return scheduler


def test_a_paused_trial_is_told_its_rank():
    scheduler = paused_at_first_rung({"a": 4.0, "b": 1.0, "c": float("nan"), "d": 2.0})
    assert [scheduler.choose(RemainingBudget(0, None, 1)) for _ in range(3)] == [Job("b", 2), Job("d", 2), None]
    assert scheduler.why_paused("a") == "at epoch 1 it ranked 3 of 4, and 2 trained further"
    assert "at epoch 1 it ranked 4 of 4 (its value was not finite)" in scheduler.why_paused("c")


def test_the_place_of_a_trial_that_fails_goes_to_the_next():
    scheduler = paused_at_first_rung({"a": 1.0, "b": 2.0})
    assert scheduler.choose(RemainingBudget(0, None, 1)) == Job("a", 2)
    scheduler.end("a")
    assert scheduler.choose(RemainingBudget(0, None, 1)) == Job("b", 2)


def test_the_first_pause_scales_with_the_horizon():
    firsts = [Promote(horizon).choose(RemainingBudget(5, None, 1)).until for horizon in (1, 50, 100, 1000, 100_000)]
    assert firsts == [1, 1, 1, 8, 1024]


def test_a_fall_from_a_huge_loss_does_not_outrank_a_low_one():
    assert forecast(50, 100) < forecast(150, 400)
    assert forecast(-0.6, -0.5) == pytest.approx(-0.7)


@pytest.mark.parametrize("curves", [steady, memorising])
@pytest.mark.slow
def test_the_work_for_each_trial_hardly_grows_with_ten_times_the_trials(curves):
    def per_trial(trials):
        def search_and_explain():
            scheduler = kept(recorded, budget=None, trials=trials)
            assert all(scheduler.why_paused(str(trial)) for trial in range(trials))

        return lines_run(search_and_explain) / trials

    recorded = curves()
    assert per_trial(1000) < 2 * per_trial(100)
