"""The coordinate check's rule, on sizes that follow known powers of the width."""

import math
import random

import pytest

from latebloom.scaling.coord_verdict import COUNT, FACTOR, MODEL_OUTPUT, Reading, is_close_call, judge

WIDTHS = [32, 64, 128, 256, 512]


def seed(width, size=0.0, change=0.0, level=0.1, name="a", factor=0.0):
    ratio = width / WIDTHS[0]
    return {
        Reading(name, "size", 1): ratio**size,
        Reading(name, "change", 1): level * ratio**change,
        Reading(name, "size", 0, FACTOR): ratio**factor,
    }


def verdict_of(**powers):
    return judge(WIDTHS, [[seed(width, **powers)] for width in WIDTHS])


def test_the_slope_is_the_power_whatever_the_level():
    generator = random.Random(0)
    for _ in range(50):
        power = generator.uniform(-1.5, 2)
        (layer,) = verdict_of(change=power, level=10 ** generator.uniform(-2, 2)).layers
        assert layer.trends["change"].slope == pytest.approx(power)


@pytest.mark.parametrize(
    ("size", "change", "fault"),
    [(0, 0, None), (-0.5, -0.5, None), (-1, 0, None), (0.5, 0, "grows"), (0, 0.5, "grows"), (0, -1, "vanishes")],
)
def test_only_what_mup_allows_passes(size, change, fault):
    verdict = verdict_of(size=size, change=change)
    assert (verdict.layers[0].fault, verdict.passed) == (fault, fault is None)


def test_a_change_that_sinks_into_rounding_error_vanishes():
    runs = [[{Reading("a", "size", 1): 1.0, Reading("a", "change", 1): value}] for value in (1e-4, 1e-6, 0, 0, 0)]
    assert judge(WIDTHS, runs).layers[0].fault == "vanishes"


@pytest.mark.parametrize("level", [0, 1e-7])
def test_it_never_passes_if_nothing_moved(level):
    verdict = verdict_of(level=level)
    assert not verdict.passed
    assert not verdict.failed


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_seed_that_diverges_at_one_width_fails(value):
    runs = [[seed(width), seed(width)] for width in WIDTHS]
    runs[1][0][Reading("a", "change", 1)] = value
    assert judge(WIDTHS, runs).layers[0].fault == "diverges"
    assert not is_close_call(WIDTHS, runs)


def test_a_factor_excuses_a_layer_but_never_the_models_output():
    assert verdict_of(size=1, change=1, factor=-1).passed
    assert not verdict_of(size=1, change=2, factor=-1).passed
    assert not verdict_of(size=1, change=1, factor=-1, name=MODEL_OUTPUT).passed


@pytest.mark.parametrize(
    ("powers", "is_close"), [((0, 0), False), ((1, 1), False), ((-1, -1), False), ((0.3, 0.3), True), ((0, 1), True)]
)
def test_a_call_is_close_near_a_threshold_or_where_seeds_disagree(powers, is_close):
    assert is_close_call(WIDTHS, [[seed(width, change=power) for power in powers] for width in WIDTHS]) == is_close


def test_a_hidden_layer_may_shrink_at_the_start_only_after_a_readout():
    def run(width, order):
        counts = {"hidden": width, "readout": 10}
        sizes = {Reading(name, "size", 0): width**-0.5 for name in order}
        return [sizes | {Reading(name, "size", 0, COUNT): counts[name] for name in order}]

    for order, faults in ((["hidden", "readout"], ["vanishes", None]), (["readout", "hidden"], [None, None])):
        assert [layer.fault for layer in judge(WIDTHS, [run(width, order) for width in WIDTHS]).layers] == faults
