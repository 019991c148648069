import json
import math
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import optimize, special

import latebloom as lb
from latebloom.cli.main import main

TRUTH = {"E": 1.7, "A": 400.0, "B": 410.0, "alpha": 0.34, "beta": 0.28}


def formula(n, d, E, A, B, alpha, beta):
    return E + A / n**alpha + B / d**beta


def grid(noise=0.0, sizes=5, amounts=5, truth=TRUTH, seed=0):
    n, d = (axis.ravel() for axis in np.meshgrid(np.geomspace(1e6, 1e9, sizes), np.geomspace(1e8, 1e11, amounts)))
    return {"n": n, "d": d, "l": formula(n, d, **truth) * np.exp(np.random.default_rng(seed).normal(0, noise, n.size))}


def fit(table, **options):
    return lb.fit_scaling_law(table, "n", "d", "l", **options)


def coefficients(law):
    return {name: getattr(law, name) for name in TRUTH}


@pytest.fixture(scope="module")
def noisy():
    return fit(grid(0.01))


@pytest.mark.parametrize("truth", [TRUTH, {"E": 0.002, "A": 3000.0, "B": 0.2, "alpha": 0.9, "beta": 0.12}])
def test_exact_runs_give_back_their_law(truth):
    law = fit(grid(truth=truth))
    assert coefficients(law) == pytest.approx(truth, rel=1e-4)
    assert [run.error for run in law.held_out] == pytest.approx([0] * 5, abs=1e-6)


def test_the_objective_is_summed_huber_on_log_loss_and_scipy_finds_none_lower(noisy):
    runs = grid(0.01)

    def residuals(x):
        return np.log(formula(runs["n"], runs["d"], *np.exp(x[:3]), *x[3:]) / runs["l"])

    found = [*np.log([noisy.E, noisy.A, noisy.B]), noisy.alpha, noisy.beta]
    assert noisy.objective == pytest.approx(special.huber(1e-3, residuals(found)).sum(), rel=1e-9)
    start = [*np.log([1.7, 400, 410]), 0.34, 0.28]
    other = optimize.least_squares(residuals, start, loss="huber", f_scale=1e-3, ftol=1e-13, x_scale="jac")
    assert noisy.objective <= other.cost * (1 + 1e-7)


def test_intervals_hold_the_truth_and_shrink_with_the_noise(noisy):
    quiet = fit(grid(0.001))
    for name, value in TRUTH.items():
        assert noisy.intervals[name][0] < value < noisy.intervals[name][1]
        assert 3 < np.ptp(noisy.intervals[name]) / np.ptp(quiet.intervals[name]) < 40


def test_one_wild_run_is_named_and_hardly_moves_the_law():
    runs = grid()
    runs["l"][12] *= 3
    law = fit(runs)
    assert (law.alpha, law.beta) == pytest.approx((0.34, 0.28), abs=0.003)
    assert any(f"{runs['l'][12]:g}" in warning for warning in law.warnings)


def test_the_best_split_is_what_a_numerical_search_finds(noisy):
    def loss(log_size):
        return formula(math.exp(log_size), 1e21 / 8 / math.exp(log_size), **coefficients(noisy))

    searched = optimize.minimize_scalar(loss, bounds=(5, 40), method="bounded", options={"xatol": 1e-9})
    split = noisy.best_split(1e21, cost=8)
    assert (split.size, split.loss) == pytest.approx((math.exp(searched.x), searched.fun), rel=1e-5)
    assert 8 * split.size * split.data == pytest.approx(1e21)
    assert split.intervals["size"][0] < split.size < split.intervals["size"][1]
    assert noisy.forecast(split.size).data == pytest.approx(split.data)


def test_a_forecast_is_less_sure_far_from_the_runs(noisy):
    near, far = noisy.forecast(1e8, 1e10), noisy.forecast(1e12, 1e14)
    assert far.loss == pytest.approx(formula(1e12, 1e14, **coefficients(noisy)))
    assert np.ptp(far.intervals["loss"]) > 3 * np.ptp(near.intervals["loss"])
    with pytest.raises(lb.InputError, match="size must be a finite number above 0"):
        noisy.forecast(-1)


@pytest.mark.parametrize(("where", "how", "fitted"), [([], "refit", 25), (["n<9e8"], "where", 20)])
def test_held_out_runs_never_inform_their_own_prediction(where, how, fitted):
    runs = grid()
    runs["l"] = runs["l"] * np.where(runs["n"] > 9e8, 1.25, 1)
    law = fit(runs, where=where)
    assert (law.held_out_by, law.runs) == (how, fitted)
    assert [run.error for run in law.held_out] == pytest.approx([-0.2] * 5, abs=1e-5)


def test_three_sizes_are_fitted_with_a_warning_that_nothing_is_held_out():
    law = fit(grid(sizes=3, amounts=3))
    assert law.alpha == pytest.approx(0.34, rel=1e-4) and not law.held_out
    assert "only 9 different runs" in law.warnings[0] and "no runs could be held out" in law.warnings[-1]


def test_mixed_settings_are_pointed_out():
    one, other = grid(), grid(truth={**TRUTH, "E": 2.0})
    law = fit({name: np.r_[one[name], other[name]] for name in one})
    assert any("same size and data differ" in warning for warning in law.warnings)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({name: values[::6] for name, values in grid().items()}, "at least 6 runs .* there are 5"),
        ({name: np.tile(values[::6], 4) for name, values in grid().items()}, "there are 5"),
        (grid(sizes=1, amounts=8), "n takes only 1 value,"),
        (grid(amounts=2), "d takes only 2 values"),
        ({**grid(sizes=8, amounts=1), "d": 20 * np.geomspace(1e6, 1e9, 8)}, "d follows from n"),
        ({**grid(), "l": np.full(25, 2.0)}, "l does not fall as n grows"),
        ({**grid(), "l": 1 / grid()["l"]}, "l does not fall"),
        (grid(truth={**TRUTH, "B": 0}), "l does not fall as d grows"),
        ({**grid(), "l": np.r_[0, grid()["l"][1:]]}, "row 1: l is 0"),
        (grid(sizes=45, amounts=45), "the limit is 2,000"),
        ({"n": [1, 2], "d": [1]}, "cannot read a dict as a table"),
    ],
)
def test_runs_that_cannot_determine_a_law_are_refused(runs, message):
    with pytest.raises(lb.InputError, match=message):
        fit(runs)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    runs = grid()
    pq.write_table(pa.table({**runs, "l": runs["l"] * np.where(runs["n"] > 9e8, 1.02, 1)}), tmp_path / "runs.parquet")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = [
            "latebloom",
            "scale",
            "fit",
            "runs.parquet",
            "--size",
            "n",
            "--data",
            "d",
            "--loss",
            "l",
            "--where",
            "n<9e8",
        ]
        monkeypatch.setattr(sys, "argv", [*words, *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_the_command_prints_json(command):
    status, said = command("--json", "--forecast", "1e10:1e12", "--budget", "6e20")
    found = json.loads(said)
    assert status == 0 and found["objective"] < 1e-15
    assert {name: found[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-4)
    assert found["forecasts"][0]["loss"] == pytest.approx(formula(1e10, 1e12, **TRUTH))
    assert found["best_split"]["size"] * found["best_split"]["data"] == pytest.approx(1e20)


@pytest.mark.slow
def test_the_command_says_which_way_it_misses_and_draws_the_fit(command, tmp_path):
    status, said = command("--plot", "fit.svg", "--forecast", "1e10", "--budget", "1e21")
    assert status == 0 and "the worst 2.0% too low" in said and "All are too low" in said
    assert "held out" in (tmp_path / "fit.svg").read_text()


def test_the_command_refuses_a_forecast_it_cannot_read(command):
    status, said = command("--forecast", "7B")
    assert status == 2 and "such as 7e9" in said
