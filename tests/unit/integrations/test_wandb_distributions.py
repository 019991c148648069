"""An imported parameter draws what W&B defines, stated here with SciPy."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from latebloom.samplers.grid import grid_cells
from latebloom.samplers.registry import make_sampler
from support.wandb_files import imported, script_values

# A distribution's settings, and its cumulative distribution function.
CONTINUOUS = {
    "uniform": ({"min": -1, "max": 3}, stats.uniform(-1, 4).cdf),
    "log_uniform": ({"min": -1, "max": 3}, lambda x: stats.uniform(-1, 4).cdf(np.log(x))),
    "log_uniform_values": ({"min": 0.3, "max": 20}, stats.loguniform(0.3, 20).cdf),
    "inv_log_uniform": ({"min": -1, "max": 3}, lambda x: stats.uniform(-1, 4).sf(np.log(1 / x))),
    "inv_log_uniform_values": ({"min": 0.3, "max": 20}, lambda x: stats.loguniform(1 / 20, 1 / 0.3).sf(1 / x)),
    "normal": ({"mu": 2, "sigma": 3}, stats.norm(2, 3).cdf),
    "log_normal": ({"mu": 1, "sigma": 0.5}, stats.lognorm(0.5, scale=math.e).cdf),
    "beta": ({"a": 2, "b": 0.7}, stats.beta(2, 0.7).cdf),
}
QUANTILES = (np.arange(4000) + 0.5) / 4000


def distribution_of(folder, parameter):
    (dimension,) = imported(folder, parameters={"x": parameter})[0].space.dimensions
    return dimension.distribution


def chances(distribution):
    return {value: count / len(QUANTILES) for value, count in Counter(map(distribution.at, QUANTILES)).items()}


@pytest.mark.parametrize("sampler", ["random", "sobol"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_draws_follow_the_continuous_distribution(tmp_path, name, sampler):
    settings, cdf = CONTINUOUS[name]
    sweep, _ = imported(tmp_path, parameters={"x": {"distribution": name, **settings}})
    source = make_sampler(sampler, sweep.space, 0)
    draws = [source.sample(index, {}, [])["params.x"] for index in range(2000)]
    assert {type(draw) for draw in draws} == {float}
    assert stats.kstest(draws, cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("name", "law"), [("normal", stats.norm()), ("log_normal", stats.lognorm(1)), ("beta", stats.uniform())]
)
def test_settings_that_are_left_out_take_wandbs_defaults(tmp_path, name, law):
    assert distribution_of(tmp_path, {"distribution": name}).at(0.9) == pytest.approx(law.ppf(0.9))


@pytest.mark.parametrize("q", [None, 2, 0.3, 1.0])
@pytest.mark.parametrize("name", [name for name in CONTINUOUS if not name.startswith("inv")])
def test_a_q_form_gives_each_multiple_the_chance_of_what_rounds_to_it(tmp_path, name, q):
    settings, cdf = CONTINUOUS[name]
    found = chances(distribution_of(tmp_path, {"distribution": f"q_{name}", **settings, **({"q": q} if q else {})}))
    q = q or 1
    for value, chance in found.items():
        below = value - q / 2 if value or "log" not in name else 1e-300
        assert type(value) is type(q)
        assert value == round(round(value / q) * q, 10)
        assert chance == pytest.approx(cdf(value + q / 2) - cdf(below), abs=1 / len(QUANTILES))


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ({"min": 0, "max": 1}, {0: 0.5, 1: 0.5}),
        ({"distribution": "int_uniform", "min": -1.0, "max": "2"}, dict.fromkeys([-1, 0, 1, 2], 0.25)),
        ({"values": ["a", "b", "a", None]}, {"a": 0.5, "b": 0.25, None: 0.25}),
        ({"values": [1, 2, 3, 4], "probabilities": [0.1, 0, 0.2, 0.7]}, {1: 0.1, 3: 0.2, 4: 0.7}),
        ({"distribution": "q_uniform", "min": 3, "max": 19, "q": 10}, {0: 0.125, 10: 0.625, 20: 0.25}),
    ],
)
def test_listed_values_have_their_chances(tmp_path, parameter, expected):
    found = chances(distribution_of(tmp_path, parameter))
    assert found == pytest.approx(expected)
    assert list(map(type, found)) == list(map(type, expected))


@pytest.mark.parametrize("bounds", [(1, 10, 3), (1, 11, 3), (0, 0.5, 0.1), (1.0, 1.3, 0.1), (1, 2, 5), (0.5, 4, 1)])
def test_a_grid_over_q_uniform_is_numpys_arange(tmp_path, bounds):
    parameter = {"distribution": "q_uniform", **dict(zip(("min", "max", "q"), bounds, strict=True))}
    sweep, _ = imported(tmp_path, method="grid", parameters={"x": parameter})
    found = [sweep.configuration(cell)["params"]["x"] for cell in grid_cells(sweep.enumerated)]
    expected = np.arange(*bounds).tolist()
    assert found == pytest.approx(expected)
    assert list(map(type, found)) == list(map(type, expected))


def test_a_grid_is_walked_in_the_order_of_the_sorted_names(tmp_path):
    sweep, _ = imported(tmp_path, "parameters: {b: {min: 1, max: 2}, a: {values: [y, x]}}", method="grid")
    assert [tuple(cell.values()) for cell in grid_cells(sweep.enumerated)] == [("y", 1), ("y", 2), ("x", 1), ("x", 2)]


def test_equal_bounds_are_a_constant(tmp_path):
    sweep, notes = imported(tmp_path, parameters={"x": {"min": 3, "max": 3}})
    assert script_values(sweep) == {"x": 3}
    assert "it is a constant" in notes
