import math
import random

import optuna
import pytest

from latebloom.config.loop_settings import Goal
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.results.importance import importances
from latebloom.storage.events import Evaluated, TrialEnded
from latebloom.storage.trial_state import TrialState
from support.effort import lines_run

pytestmark = pytest.mark.filterwarnings("error")

DIMENSIONS = (
    Dimension("lr", Range(1e-4, 1, log=True)),
    Dimension("noise", Range(0, 1)),
    Dimension("shape", Choice(([1], {"a": 2}, None))),
    Dimension("layers", Range(1, 4, integer=True)),
    Dimension("width", Range(8, 1024, log=True, integer=True)),
    Dimension("dropout", Range(0, 0.55, step=0.1)),
)


def ranking(count, value, dimensions=DIMENSIONS, sign=1):
    """Trials at random points, the best first. One whose `value(point)` is None has failed."""
    draw = random.Random(0)
    trials = []
    for number in range(count):
        point = Space(dimensions).point(lambda dimension: dimension.distribution.at(draw.random()))
        trial = TrialState(f"t{number}", point, {}, {}, "sampler", None, created=0, updated=0)
        result = value(point)
        if result is None:
            trial.apply(TrialEnded(time=0, trial=trial.name, reason="error", detail=""))
        else:
            metrics = {"score": result}
            evaluation = Evaluated(time=0, trial=trial.name, epoch=1, step=1, samples=1, seconds=1, metrics=metrics)
            trial.add_evaluation(evaluation, Goal(metric="score", mode="min" if sign > 0 else "max"))
        trials.append(trial)
    return sorted(trials, key=lambda trial: sign * trial.best_value if trial.usable else math.inf)


def bowl(point):
    return (math.log10(point["lr"]) + 2) ** 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", bowl),
        ("noise", lambda point: point["noise"]),
        ("shape", lambda point: float(point["shape"] != {"a": 2})),
        ("layers", lambda point: -point["layers"]),
        ("width", lambda point: abs(math.log(point["width"] / 64))),
        ("dropout", lambda point: abs(point["dropout"] - 0.3)),
    ],
)
def test_the_one_value_that_matters_comes_first(key, value):
    found = importances(ranking(200, value), DIMENSIONS)
    assert found[key] > 0.8
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert sum(found.values()) == pytest.approx(1)
    assert len(found) == len(DIMENSIONS)


def test_a_deciding_choice_shows_in_a_small_search_wherever_it_is_listed():
    dimensions = (*DIMENSIONS, Dimension("kind", Choice(tuple("abcdef"))))
    trials = ranking(24, lambda point: float(point["kind"] not in "af"), dimensions)
    assert next(iter(importances(trials, dimensions))) == "kind"


def test_a_strong_effect_comes_before_a_weak_one_and_that_before_none():
    found = importances(ranking(600, lambda point: bowl(point) + 1.5 * point["noise"]), DIMENSIONS)
    assert list(found)[:2] == ["lr", "noise"]
    assert found["lr"] + found["noise"] > 0.9


@pytest.mark.parametrize(("sign", "key"), [(1, "lr"), (-1, "noise")])
def test_only_the_best_quarter_counts_whichever_way_is_better(sign, key):
    def lowest_by_lr_and_highest_by_noise(point):
        if point["lr"] < 1.5e-3:
            return -1
        return point["noise"]

    found = importances(ranking(300, lowest_by_lr_and_highest_by_noise, sign=sign), DIMENSIONS)
    assert next(iter(found)) == key


def test_too_little_to_compare_gives_nothing():
    assert importances(ranking(8, bowl), DIMENSIONS)
    assert importances(ranking(7, bowl), DIMENSIONS) == {}
    assert importances(ranking(20, bowl), DIMENSIONS[:1]) == {}
    assert importances(ranking(20, lambda _: 1.0), DIMENSIONS) == {}
    assert importances(ranking(20, lambda _: None), DIMENSIONS) == {}


def test_the_order_of_tied_trials_is_no_effect():
    trials = ranking(200, lambda point: float(point["shape"] is None))
    trials.sort(key=lambda trial: (trial.best_value, trial.point["noise"]))
    found = importances(trials, DIMENSIONS)
    assert found["shape"] > 0.8 and found["noise"] < 0.05


@pytest.mark.parametrize("surviving", [0.1, 0.5])
def test_failed_trials_are_not_in_the_top(surviving):
    trials = ranking(200, lambda point: 1.0 if point["noise"] < surviving else None)
    assert importances(trials, DIMENSIONS)["noise"] > 0.7


def test_a_conditional_value_counts_as_far_as_the_best_trials_use_it():
    dimensions = (
        Dimension("optimizer", Choice(("sgd", "adam"))),
        Dimension("momentum", Range(0, 1), when={"optimizer": ["sgd"]}),
        Dimension("beta", Range(0, 1), when={"optimizer": ["adam"]}),
        Dimension("noise", Range(0, 1)),
    )
    trials = ranking(200, lambda point: point["momentum"] if "momentum" in point else 2 + point["beta"], dimensions)
    found = importances(trials, dimensions)
    assert set(found) == {"optimizer", "momentum", "noise"}
    assert min(found["optimizer"], found["momentum"]) > 0.2 and found["noise"] < 0.05


def test_values_may_lie_on_or_beyond_an_edge_or_between_steps():
    trials = ranking(40, bowl)
    trials[0].point |= {"lr": 1e-4, "noise": 0, "layers": 1, "width": 8, "dropout": 0.55}
    trials[1].point |= {"lr": 1, "noise": 1, "layers": 4, "width": 1024, "dropout": 0.123}
    trials[2].point |= {"lr": 5, "noise": -1, "layers": 9, "width": 1, "dropout": 2}
    assert sum(importances(trials, DIMENSIONS).values()) == pytest.approx(1)


def test_values_that_cannot_vary_have_no_importance():
    fixed = (Dimension("only", Choice((1,))), Dimension("narrow", Range(2, 2)))
    results = iter(range(20))
    assert importances(ranking(20, lambda _: next(results), fixed), fixed) == {}


def test_optuna_says_nothing_and_keeps_its_verbosity(caplog):
    trials = ranking(8, bowl)
    for trial in trials[1:]:
        del trial.point["noise"]  # Optuna warns of a value that only one trial has.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.enable_propagation()
    try:
        assert importances(trials, DIMENSIONS)
    finally:
        optuna.logging.disable_propagation()
    assert caplog.records == []
    assert optuna.logging.get_verbosity() == verbosity


@pytest.mark.slow
def test_work_levels_off_beyond_2000_trials():
    many = ranking(2000, bowl, DIMENSIONS[:2])
    more = ranking(8000, bowl, DIMENSIONS[:2])
    assert importances(more, DIMENSIONS[:2])["lr"] > 0.9
    work = [lines_run(lambda trials=trials: importances(trials, DIMENSIONS[:2])) for trials in (many, more)]
    assert work[1] < 1.5 * work[0]
