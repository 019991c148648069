"""Normal, beta, rounded and weighted distributions work wherever a plain range or choice does."""

import math
import statistics

import pytest

import latebloom as lb
from latebloom.results.edges import _AT_EDGE, _edge
from latebloom.samplers.base import TrialHistory
from latebloom.search.points import PointSource, trial_limit
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from support.searches import search_locally, sweep_of

RANGES = [
    {"normal": [5, 2]},
    {"lognormal": [1, 1]},
    {"uniform": [1, 9], "beta": [2, 2]},
    {"normal": [5, 2], "round": 0.01},
    {"lognormal": [6, 1], "round": 1},
    {"loguniform": [0.001, 50], "round": 0.01},
    {"uniform": [1, 9], "beta": [0.5, 2], "round": 0.01},
]


def sweep_with(x, **search):
    return lb.Sweep(name="s", task="t.py:T", params={"x": x}, loop={"epochs": 1}, search=search)


def searched(sweep, loss=abs):
    source, history = PointSource(sweep), []
    while source.left:
        if sampled := source.next(history):
            source.register(*sampled)
            history.append(TrialHistory(sampled[0], [1], [loss(sampled[0]["params.x"])]))
    return [trial.point["params.x"] for trial in history]


@pytest.mark.parametrize("x", RANGES, ids=str)
def test_quantile_undoes_at_and_the_ends_are_finite(x):
    distribution = sweep_with(x).space.dimensions[0].distribution
    for unit in (0, 1e-15, 0.1, 0.5, 0.9, 1):
        value = distribution.at(unit)
        assert math.isfinite(value) and distribution.holds(value)
        assert distribution.at(distribution.quantile(value)) == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("x", RANGES, ids=str)
def test_tpe_closes_in_on_the_best_value(x):
    sweep = sweep_with(x, sampler="tpe", trials=40)
    distribution = sweep.space.dimensions[0].distribution
    values = searched(sweep, lambda value: abs(distribution.quantile(value) - 0.85))
    misses = [abs(distribution.quantile(value) - 0.85) for value in values[20:]]
    assert statistics.median(misses) < 0.2  # For random points it is 0.35.


@pytest.mark.parametrize("sampler", ["random", "sobol", "grid", "tpe"])
@pytest.mark.parametrize(
    ("x", "values"),
    [
        ({"uniform": [3, 19], "round": 10}, [0, 10, 20]),
        ({"uniform": [0.05, 0.35], "round": 0.1}, [0.1, 0.2, 0.3]),
        ({"loguniform": [1, 20], "round": 8}, [0, 8, 16]),
        ({"uniform": [0, 1], "round": 5}, [0]),
        ({"choice": [1, 2, 3], "weights": [1e6, 1, 1]}, [1, 2, 3]),
    ],
    ids=str,
)
def test_a_finite_space_is_counted_and_tried_once(x, values, sampler):
    sweep = sweep_with(x, sampler=sampler, trials=20)
    assert trial_limit(sweep) == len(values)
    assert sorted(searched(sweep)) == values


def test_a_search_over_a_rounded_normal_ends_before_its_far_tails():
    values = searched(sweep_with({"normal": [0, 1], "round": 1}, trials=50))
    assert {-1, 0, 1} <= set(values) <= set(range(-4, 5))
    assert len(values) == len(set(values))


def test_a_whole_search_over_a_rounded_lognormal_finishes_and_is_recorded(tmp_path):
    sweep = sweep_of({"lr": {"lognormal": [-4, 0.2], "round": 0.01}}, epochs=2, search={"trials": 20})
    assert search_locally(tmp_path, sweep).error is None
    state = read_state(Store(tmp_path), "s")
    rates = {trial.point["params.lr"] for trial in state.trials.values()}
    assert {0.01, 0.02} <= rates <= {0.01, 0.02, 0.03, 0.04}
    assert (state.status, len(state.trials)) == ("finished", len(rates))


def test_a_first_value_is_tried_first_or_refused():
    assert searched(sweep_with({"lognormal": [0, 1]}, first=[{"x": 2}], trials=2))[0] == 2
    with pytest.raises(lb.InputError, match=r"outside what params\.x searches"):
        sweep_with({"lognormal": [0, 1]}, first=[{"x": -1}])


@pytest.mark.parametrize(
    ("x", "value", "edge"),
    [
        ({"normal": [5, 1]}, 7, "upper"),
        ({"normal": [5, 1]}, 4, None),
        ({"lognormal": [0, 1]}, 0.1, "lower"),
        ({"uniform": [6, 31], "round": 10}, 10, "lower"),
        ({"loguniform": [1, 20], "round": 8}, 0, None),
        ({"uniform": [4, 6], "round": 5}, 5, None),
    ],
)
def test_a_winner_in_a_tail_or_at_an_end_is_at_the_edge(x, value, edge):
    assert _edge(sweep_with(x).space.dimensions[0], value, _AT_EDGE) == edge


@pytest.mark.parametrize(
    ("x", "said"),
    [
        ({"normal": [0, 1], "step": 1}, "does not go with normal"),
        ({"normal": [0, 1], "round": 1}, "grid cannot list"),
        ({"uniform": [0, 1], "round": 0.1, "step": 0.1}, "does not go with step"),
        ({"uniform": [0, 1], "round": 0}, "needs a number above 0"),
        ({"uniform": [0, 1], "round": 1e-305}, "the limit"),
        ({"uniform": [0, 1], "beta": [0, 1]}, "needs two numbers above 0"),
        ({"choice": [1, 2], "weights": [1, 0]}, "above 0 for each of 2 values"),
        ({"grid": [1, 2], "weights": [1, 2]}, "does not go with grid"),
        ({"grid": {"int": [1, 2]}}, "grid needs a list"),
    ],
)
def test_what_cannot_work_is_refused(x, said):
    with pytest.raises(lb.InputError, match=said):
        sweep_with(x, sampler="grid")


@pytest.mark.parametrize("x", [{"beta": [0.9, 0.99]}, {"normal": True}, {"normal": [0, 1], "k": 2}, {"round": 2}])
def test_a_constant_with_one_of_these_words_stays_a_constant(x):
    assert sweep_with(x).configuration({})["params"] == {"x": x}
