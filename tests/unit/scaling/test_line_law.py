import numpy as np
import pytest

import latebloom as lb
from latebloom.scaling.line_law import fit_line_law, forecast_metric

SIZE = [1e4, 4e4, 16e4, 64e4, 256e4]
DATA = [20 * size for size in SIZE]


def formula(size, data):
    return 1.5 + 60 / (np.array(size) * data) ** 0.15


@pytest.mark.parametrize(("sign", "shift"), [(1, 0), (1, -10), (-1, 0), (-1, 1000)])
def test_exact_runs_give_back_their_law_in_either_direction_and_sign(sign, shift):
    law = fit_line_law(SIZE, DATA, shift + sign * formula(SIZE, DATA), is_maximised=sign < 0)
    truth = shift + sign * formula(4e7, 8e8)
    value, low, high, warnings = law.forecast(4e7, 8e8)
    assert law.gamma == pytest.approx(0.15, rel=0.05) and value == pytest.approx(truth, abs=0.02)
    assert low < truth < high and not warnings and not law.warnings


@pytest.mark.slow
@pytest.mark.parametrize("steps", [3, 5])
def test_ranges_hold_the_outcome_of_noisy_ladders_of_another_form(steps):
    random = np.random.default_rng(steps)
    held = []
    for _ in range(40):
        powers = np.array([*range(steps), steps + 1], float)
        size, data = 4**powers, random.choice([1, 2, 4]) ** powers
        floor, a, b = random.uniform(0.5, 2, 3)
        loss = floor + a / size ** random.uniform(0.15, 0.6) + b / data ** random.uniform(0.15, 0.6)
        loss *= np.exp(random.normal(0, 0.01, steps + 1))
        _, low, high, _ = fit_line_law(size[:-1], data[:-1], loss[:-1]).forecast(size[-1], data[-1])
        held.append(low < loss[-1] < high and high - low < loss[0] - loss[-1])
    assert np.mean(held) >= 0.85


def test_a_loss_stays_above_0_and_an_accuracy_below_1():
    loss = forecast_metric([1, 4, 16], [1, 1, 1], [3, 2, 1], False, 1e9, 1)
    accuracy = forecast_metric([1, 4, 16], [1, 1, 1], [0.5, 0.7, 0.9], True, 1e9, 1)
    assert 0 <= loss.low <= loss.value < 1 and 0.9 < accuracy.value <= accuracy.high <= 1
    assert any("no value is above 1" in text for text in accuracy.warnings)


def test_a_target_off_the_line_gets_a_warning_and_a_wider_range():
    law = fit_line_law(SIZE, DATA, formula(SIZE, DATA))
    on, off = law.forecast(1e7, 2e8), law.forecast(1e8, 2e7)
    assert "off the line" in off.warnings[0] and off.high - off.low > on.high - on.low


@pytest.mark.parametrize(
    ("size", "values", "message"),
    [
        ([1, 2], [2, 1], "at least 3 runs"),
        ([1, 2, 2.01], [3, 2, 1], "there are 2"),
        ([1, 2, 4], [1, 2, 3], "does not fall"),
        ([1, 2, 4], [1, 1, 1], "does not fall"),
        ([1, 2, 4], [3, np.nan, 1], "no finite value"),
        ([0, 2, 4], [3, 2, 1], "above 0"),
    ],
)
def test_runs_that_determine_no_law_are_refused(size, values, message):
    with pytest.raises(lb.InputError, match=message):
        fit_line_law(size, [1] * len(size), values)


@pytest.mark.slow
def test_a_grid_is_forecast_with_a_term_each():
    size, data = (axis.ravel() for axis in np.meshgrid([1e3, 1e4, 1e5], [1e4, 1e5, 1e6]))
    found = forecast_metric(size, data, 1 + 30 / size**0.5 + 5 / data**0.2, False, 1e7, 1e4)
    assert found.value == pytest.approx(1 + 30 / 1e7**0.5 + 5 / 1e4**0.2, rel=1e-3)


def with_worse_settings(size, data, loss):
    worse = [0.3, 0, 1, np.nan]
    return [{"n": n, "d": d, "l": each + more} for n, d, each in zip(size, data, loss, strict=True) for more in worse]


@pytest.mark.slow
def test_best_fits_the_best_run_of_each_cell_as_if_it_were_alone():
    size, data = (axis.ravel() for axis in np.meshgrid([1e3, 1e4, 1e5, 1e6], [1e4, 1e5, 1e6]))
    loss = 1 + 30 / size**0.5 + 5 / data**0.2
    law = lb.fit_scaling_law(with_worse_settings(size, data, loss), "n", "d", "l", best=True, where="n<1e6")
    assert (law.runs, law.alpha, law.beta) == pytest.approx((9, 0.5, 0.2), rel=1e-3)
    assert sorted(run.loss for run in law.held_out) == sorted(loss[size == 1e6])


def test_only_best_turns_to_the_line_where_the_two_terms_are_refused():
    runs = with_worse_settings(SIZE, DATA, formula(SIZE, DATA))
    with pytest.raises(lb.InputError, match="at least 6 runs"):
        lb.fit_scaling_law(runs, "n", "d", "l")
    law = lb.fit_scaling_law(runs, "n", "d", "l", best=True)
    assert "only along the line" in law.warnings[0] and law.held_out[0].size == SIZE[-1]
    forecast = law.forecast(1e7)
    assert (forecast.data, forecast.loss) == pytest.approx((2e8, formula(1e7, 2e8)), rel=0.01)
