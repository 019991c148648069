import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from latebloom.config.loop_settings import Goal
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.results.importance import importances
from latebloom.storage.events import Evaluated, TrialEnded
from latebloom.storage.trial_state import TrialState

pytestmark = pytest.mark.filterwarnings("error")

DIMENSIONS = (
    Dimension("lr", Range(1e-4, 1, log=True)),
    Dimension("noise", Range(0, 1)),
    Dimension("shape", Choice(([1], {"a": 2}, None))),
    Dimension("layers", Range(1, 4, integer=True)),
    Dimension("width", Range(8, 1024, log=True, integer=True)),
    Dimension("dropout", Range(0, 0.55, step=0.1)),
)


def ranking(count, value, dimensions=DIMENSIONS, sign=1, seed=0):
    """Trials at random points, the best first. One whose `value(point)` is None has failed."""
    draw = random.Random(seed)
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


def mattering(trials, dimensions=DIMENSIONS):
    return [key for key, each in importances(trials, dimensions).items() if each.matters]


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
def test_the_one_value_that_matters_is_named_and_explains_nearly_all(key, value):
    found = importances(ranking(100, value), DIMENSIONS)
    assert next(iter(found)) == key and found[key].matters and 0.85 < found[key].share <= 1 + 1e-9
    assert len(found) == len(DIMENSIONS) and all(each.share < 0.02 for other, each in found.items() if other != key)


def test_where_nothing_matters_one_search_in_twenty_names_a_value_and_no_kind_of_value_is_favoured():
    dimensions = (*DIMENSIONS[:3], Dimension("kind", Choice(tuple("abcdef"))))
    noise = random.Random(0)
    results = [importances(ranking(24, lambda _: noise.random(), dimensions, seed=n), dimensions) for n in range(200)]
    assert sum(any(each.matters for each in found.values()) for found in results) <= 18
    firsts = Counter(next(iter(found)) for found in results)
    assert all(30 <= firsts[dimension.key] <= 70 for dimension in dimensions)


def test_a_choices_chance_is_that_of_scipys_permutation_test():
    dimensions = [Dimension("kind", Choice(("a", "b")))]
    noise = random.Random(3)
    trials = ranking(20, lambda point: noise.gauss(0.6 * (point["kind"] == "a"), 1), dimensions)
    scores = stats.norm.ppf(np.arange(1, 21) / 21)
    is_a = np.array([trial.point["kind"] == "a" for trial in trials])

    def gap(a, b, axis):
        return abs(a.mean(axis) - b.mean(axis))

    expected = stats.permutation_test((scores[is_a], scores[~is_a]), gap, alternative="greater", rng=0).pvalue
    assert 0.01 < expected < 0.9
    assert importances(trials, dimensions)["kind"].chance == pytest.approx(expected, abs=0.04)


def test_a_value_that_only_moves_with_one_that_matters_is_not_named():
    """As when a sampler settles on both."""
    noise = random.Random(0)
    trials = ranking(80, lambda point: point["noise"] + noise.gauss(0, 0.05))
    for trial in trials:
        trial.point["lr"] = 10 ** (-4 * abs(trial.point["noise"] + noise.gauss(0, 0.15)))
    assert mattering(trials) == ["noise"]
    assert mattering(trials, DIMENSIONS[:1]) == ["lr"]


def test_a_deciding_choice_shows_in_a_small_search():
    dimensions = (*DIMENSIONS, Dimension("kind", Choice(tuple("abcdef"))))
    assert mattering(ranking(24, lambda point: float(point["kind"] not in "af"), dimensions), dimensions) == ["kind"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_strong_effect_comes_before_a_weak_one_whichever_way_is_better(sign):
    assert mattering(ranking(200, lambda point: bowl(point) + 1.5 * point["noise"], sign=sign))[:2] == ["lr", "noise"]


def test_too_little_to_compare_is_not_tested():
    assert importances(ranking(8, bowl), DIMENSIONS)["lr"].chance is not None
    for trials in ([], ranking(7, bowl), ranking(20, lambda _: 1.0), ranking(20, lambda _: None)):
        assert {each.chance for each in importances(trials, DIMENSIONS).values()} == {None}


def test_the_order_of_tied_trials_is_no_effect():
    trials = ranking(200, lambda point: float(point["shape"] is None))
    trials.sort(key=lambda trial: (trial.best_value, trial.point["noise"]))
    assert mattering(trials) == ["shape"]


def test_errors_are_traced_to_their_cause_and_hide_no_effect_on_the_metric():
    found = importances(ranking(30, lambda point: bowl(point) if point["noise"] < 0.6 else None), DIMENSIONS)
    assert [key for key, each in found.items() if each.matters] == ["lr"]
    assert [key for key, each in found.items() if each.causes_failures] == ["noise"]


def test_a_conditional_value_is_judged_among_the_trials_that_have_it():
    dimensions = (
        Dimension("optimizer", Choice(("sgd", "adam"))),
        Dimension("momentum", Range(0, 1), when={"optimizer": ["sgd"]}),
        Dimension("beta", Range(0, 1), when={"optimizer": ["adam"]}),
    )
    noise = random.Random(0)
    trials = ranking(100, lambda point: point.get("momentum", 2 + noise.random()), dimensions)
    assert mattering(trials, dimensions) == ["optimizer", "momentum"]
    assert importances(trials, dimensions)["beta"].trials == sum("beta" in trial.point for trial in trials)


def test_values_may_lie_on_or_beyond_an_edge_or_be_no_numbers():
    trials = ranking(40, bowl)
    trials[0].point |= {"noise": 0, "layers": 1, "width": 0, "dropout": None}
    trials[1].point |= {"noise": -1e308, "layers": 9, "width": 10**30, "dropout": 0.123, "shape": "other"}
    assert mattering(trials) == ["lr"]


def test_values_that_cannot_vary_are_not_tested():
    fixed = (Dimension("only", Choice((1,))), Dimension("narrow", Range(2, 2)))
    results = iter(range(20))
    assert {each.chance for each in importances(ranking(20, lambda _: next(results), fixed), fixed).values()} == {None}


def test_a_large_search_is_sampled_and_gives_the_same_answer():
    found = importances(ranking(5000, bowl, DIMENSIONS[:2]), DIMENSIONS[:2])
    assert found["lr"].share > 0.9 and found["lr"].trials == 5000


def test_shares_are_those_of_an_analysis_of_variance_and_never_pass_the_whole():
    dimensions = [Dimension("a", Choice((True, False))), Dimension("b", Choice(tuple("xyz")))]
    cells = iter([{"a": a, "b": b} for a in (True, False) for b in "xyz"] * 3)

    def additive(point):
        point |= next(cells)
        return 10 * point["a"] + "xyz".index(point["b"])

    found = importances(ranking(18, additive, dimensions), dimensions)
    scores = stats.norm.ppf((3 * np.arange(6) + 2) / 19)
    assert found["a"].share == pytest.approx(scores[3:].mean() ** 2 / scores.var(), abs=0.01)
    assert 0.95 < found["a"].share + found["b"].share <= 1
    assert (found["a"].best_value, found["b"].best_value) == (False, "x")
