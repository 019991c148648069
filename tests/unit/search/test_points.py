"""No configuration is tried twice, and no grid cell is skipped, whatever changes between runs."""

import itertools
import random

import pytest

import latebloom as lb
from latebloom.samplers.base import TrialHistory
from latebloom.search.advice import opening_notes
from latebloom.search.points import PointSource, trial_limit
from support.searches import search_locally, sweep_of
from support.tasks import Line


def sweep_with(params, **search):
    return lb.Sweep(name="s", task="t.py:T", params=params, loop={"epochs": 1}, search=search)


def draw(sweep, earlier=()):
    """The points of a whole search, after those of earlier runs."""
    source, tried = PointSource(sweep), list(earlier)
    for point, origin in tried:
        source.register(point, origin)
    while source.left:
        history = [TrialHistory(point, [1], [place % 5]) for place, (point, _) in enumerate(tried)]
        if sampled := source.next(history):
            source.register(*sampled)
            tried.append(sampled)
    return tried


def values(tried, *names):
    return [tuple(point.get(f"params.{name}") for name in names) for point, _ in tried]


@pytest.mark.parametrize("sampler", ["random", "sobol", "tpe"])
def test_a_finite_space_is_tried_once_and_then_the_search_ends(sampler):
    sweep = sweep_with({"a": {"choice": [1, 2, 3, 4]}, "b": {"int": [1, 4]}}, trials=40, sampler=sampler)
    assert sorted(values(draw(sweep), "a", "b")) == list(itertools.product([1, 2, 3, 4], repeat=2))
    assert "holds only 16 configurations" in opening_notes(sweep)[0]


def test_the_last_few_of_many_configurations_are_found_too():
    sweep = sweep_with({"a": {"choice": list(range(300))}}, budget={"time": 60})
    assert trial_limit(sweep) == 300
    assert sorted(values(draw(sweep), "a")) == [(a,) for a in range(300)]


def test_an_option_with_nothing_searched_under_it_is_tried_once():
    for kind in ("choice", "grid"):
        params = {"kind": {kind: ["adam", "sgd"]}, "momentum": {"uniform": [0, 1], "when": {"kind": "sgd"}}}
        kinds = values(draw(sweep_with(params, trials=12)), "kind")
        assert (kinds.count(("adam",)), len(kinds)) == (1, 12)


def test_a_value_or_first_configuration_that_is_listed_twice_is_tried_once():
    sweep = sweep_with({"a": {"grid": [1, 2, 2, 3]}}, first=[{"a": 3}, {"a": 3}])
    assert values(draw(sweep), "a") == [(3,), (1,), (2,)]


@pytest.mark.parametrize("seed", range(20))
def test_a_resumed_grid_has_each_cell_once_whatever_its_order_and_firsts(seed):
    chance = random.Random(seed)
    grid = {"a": [1, 2, 3], "b": ["x", "y"], "c": [True, None]}
    tried, first = [], []
    for trials in (chance.randint(1, 5), chance.randint(5, 11), None):
        params = {key: {"grid": grid[key]} for key in chance.sample(list(grid), 3)}
        first.append({key: chance.choice(grid[key]) for key in chance.sample(list(grid), chance.randint(1, 3))})
        tried = draw(sweep_with(params, trials=trials, first=first), tried)
    assert sorted(values(tried, "a", "b", "c"), key=str) == sorted(itertools.product(*grid.values()), key=str)


def test_a_grid_beside_a_range_gives_each_cell_its_share_over_a_resume():
    params = {"a": {"grid": [1, 2, 3]}, "b": {"grid": [1, 2]}, "lr": {"uniform": [0, 1]}}
    earlier = draw(sweep_with(params, trials=4))
    tried = draw(sweep_with(dict(reversed(params.items())), trials=12), earlier)
    assert sorted(values(tried, "a", "b")) == sorted(2 * list(itertools.product([1, 2, 3], [1, 2])))


def test_the_finalists_of_a_small_space_are_different_configurations(tmp_path):
    params = {"lr": {"choice": [0.003, 0.01, 0.03, 0.1]}, "batch_size": {"choice": [16, 32, 48]}}
    search = {"trials": 24, "sampler": "tpe", "confirm": {"top": 3, "seeds": 2}}
    search_locally(tmp_path, sweep_of(params, epochs=1, task=Line, search=search))
    result = lb.load("s", tmp_path)
    configurations = {trial.name: (trial.params["lr"], trial.params["batch_size"]) for trial in result.trials}
    assert len(configurations) == len(set(configurations.values())) == 12
    assert len({configurations[finalist.trial] for finalist in result.finalists}) == 3
