import io
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from latebloom.errors import InputError
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer import fit_transfer

TABLES = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "transfer_tables.py"))
Design, make_table, measure = TABLES["Design"], TABLES["make_table"], TABLES["measure"]
LADDER = [(1e6, 1e8), (4e6, 1e8), (16e6, 1e8)]
GRID = [(size, data) for size in (1e6, 4e6, 16e6) for data in (1e8, 4e8)]
RATES = 0.01 * 2.0 ** np.arange(-4, 5)
TARGET = (64e6, 1e8)


def bowl(x):
    return 2 + 0.05 * x**2


def searched(loss=bowl, best=lambda size, data: 0.01, cells=LADDER, rates=RATES, noise=0.001):
    """`loss` takes the log of a rate over the best one."""
    size, data, lr = np.array([(*cell, rate) for cell in cells for rate in rates]).T
    losses = loss(np.log(lr / best(size, data))) + noise * np.random.default_rng(0).standard_normal(len(lr))
    return SearchedRuns(columns=("size", "data", "loss"), size=size, data=data, loss=losses, params={"lr": lr})


def falling(size, data):
    return 0.01 * (size / 4e6) ** -0.5 * (data / 1e8) ** 0.25


def rate(runs, target=TARGET):
    law = fit_transfer(runs)
    json.dumps(law.as_dict(), allow_nan=False)
    return law.predict(*target).params["lr"]


def rows(runs, which):
    params = {name: values[which] for name, values in runs.params.items()}
    return replace(runs, size=runs.size[which], data=runs.data[which], loss=runs.loss[which], params=params)


def test_a_known_law_is_recovered_and_its_formula_gives_the_prediction():
    law = fit_transfer(searched(best=falling, cells=GRID))
    found, estimate = law.laws["lr"], law.predict(1e8, 2e9).params["lr"]
    assert found.size_exponent.value == pytest.approx(-0.5, abs=0.03)
    assert found.data_exponent.value == pytest.approx(0.25, abs=0.03)
    assert estimate.low < falling(1e8, 2e9) < estimate.high < 3 * estimate.low
    formula = found.coefficient.value * 1e8**found.size_exponent.value * 2e9**found.data_exponent.value
    assert estimate.value == pytest.approx(formula)
    assert law.warnings == []


def test_correlated_optima_are_found_together():
    runs, target, truths = make_table(Design(bowl="kinked", cliff=1.5, noise=0.001), seed=3)
    values = [each.value for each in fit_transfer(runs).predict(*target).params.values()]
    assert values == pytest.approx(truths, rel=0.2)


@pytest.mark.slow
def test_intervals_hold_the_truth_without_being_wide_or_withheld():
    designs = [
        Design(noise=0.02, scatter=0.1),
        Design(bowl="pointed", cliff=1.2, random=20, reach=30),
        Design(bowl="exponential", values=4, step=4),
        Design(params=1, ratios=1, bowl="kinked", stopped=0.4, exponent=0.1, reach=64),
    ]
    found = [measure(design, range(12)) for design in designs]
    assert np.mean([each.coverage for each in found]) >= 0.9
    assert max(each.width for each in found) < 6
    assert max(each.withheld for each in found) <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_changes_nothing(seed):
    runs = make_table(Design(random=10, cliff=1.5), seed)[0]
    random = np.random.default_rng(seed)
    runs = rows(runs, np.tile(np.arange(len(runs.loss)), 3))
    runs = replace(runs, loss=runs.loss + 0.003 * random.standard_normal(len(runs.loss)))
    assert fit_transfer(runs).as_dict() == fit_transfer(rows(runs, random.permutation(len(runs.loss)))).as_dict()


@pytest.mark.parametrize(("factor", "shift"), [(1, -10), (1e-6, 0), (1e6, 0), (-1, 3)])
def test_the_sign_and_unit_of_the_loss_change_nothing(factor, shift):
    runs = searched(best=falling)
    changed = replace(runs, loss=factor * runs.loss + shift, is_maximised=factor < 0)
    assert rate(changed).value == pytest.approx(rate(runs).value, rel=1e-3)


def test_cells_whose_losses_are_of_other_orders_count_alike():
    runs = searched()
    assert rate(replace(runs, loss=runs.loss * (1e6 / runs.size) ** 2)).value == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("diverged", [np.nan, np.inf, -np.inf, 4.0, 11.0, 1e30, 1e300])
def test_a_loss_that_falls_up_to_a_cliff_is_no_edge_and_the_prediction_stays_before_it(diverged):
    law = fit_transfer(searched(lambda x: np.where(x < 1, 2 - 0.05 * x, diverged)))
    assert 0.017 < law.predict(*TARGET).params["lr"].value < 0.028
    assert not any("edge" in warning for warning in law.warnings)
    assert law.cells[0].failed == 3


def test_runs_that_learnt_nothing_do_not_drag_the_optimum():
    runs = searched(lambda x: 2 + 0.05 * np.where(x > 0, np.minimum(4 * x**2, 15), np.log1p(x**2)))
    assert rate(runs).value == pytest.approx(0.01, rel=0.25)


@pytest.mark.parametrize("level", [np.nan, 10.8, 1e9])
def test_a_cell_in_which_all_diverged_is_left_out(level):
    runs = searched(cells=[*LADDER, (32e6, 1e8)])
    law = fit_transfer(replace(runs, loss=np.where(runs.size > 2e7, level, runs.loss)))
    assert len(law.cells) == 3
    assert "No run finished at size=3.2e+07" in law.warnings[0]


@pytest.mark.parametrize("finished", [0.1, 0.8])
def test_stopped_runs_bracket_the_few_that_finished(finished):
    estimate = rate(searched(lambda x: np.where(abs(x) < finished, bowl(x), np.nan)))
    assert estimate.low < 0.01 < estimate.high
    assert estimate.value == pytest.approx(0.01, rel=0.2)


def test_an_optimum_past_the_edge_is_a_bound_and_does_not_bend_the_law():
    runs = searched(best=lambda size, data: 0.01 * 1e6 / size, cells=[(25e4, 1e8), *LADDER[:2], (64e6, 1e8)])
    law = fit_transfer(runs)
    assert law.laws["lr"].size_exponent.value == pytest.approx(-1, abs=0.07)
    assert (law.cells[-1].params["lr"].edge, law.cells[-1].params["lr"].low) == ("low", None)
    assert "lowest value: 0.000625 at size=6.4e+07, data=1e+08. Try lower values" in law.warnings[0]


@pytest.mark.parametrize(
    ("runs", "target", "reason"),
    [
        (searched(cells=LADDER[:1]), TARGET, "only one size"),
        (searched(rates=[0.01]), TARGET, "never varies"),
        (searched(rates=[0.00195, 0.001953]), TARGET, "never varies"),
        (searched(rates=[0.01, 0.02]), TARGET, "two values"),
        (searched(lambda x: 2 + 0 * x), TARGET, "no effect"),
        (searched(lambda x: 2 + 0 * x, noise=0), TARGET, "no effect"),
        (searched(best=lambda size, data: 1.0), TARGET, "edge"),
        (searched(cells=LADDER[:2]), (1e12, 1e8), "only two cells"),
        (searched(best=lambda size, data: np.where(size == 4e6, 0.04, 0.005)), (1e9, 1e8), "too wide"),
        (searched(cells=[(1e6, 1e8), (1.05e6, 1e8)]), TARGET, "hardly vary"),
        (searched(), (64e6, 1e9), "data was about 1e+08"),
        (searched(cells=[(1e6, 1e8), (1e6, 4e8), (1e6, 16e8)]), (1e7, 1e9), "size was about 1e+06"),
        (searched(cells=[(size, 20 * size) for size, _ in LADDER]), (64e6, 1e11), "off their line"),
    ],
)
def test_what_the_runs_cannot_carry_is_withheld_with_the_nearest_best(runs, target, reason):
    estimate = rate(runs, target)
    assert (estimate.value, estimate.low, estimate.high) == (None, None, None)
    assert reason in estimate.withheld
    assert runs.params["lr"].min() <= estimate.nearest <= runs.params["lr"].max()


def test_the_nearest_best_lies_between_the_values_of_a_grid():
    estimate = rate(searched(best=lambda size, data: 0.014, cells=LADDER[:1]))
    assert estimate.nearest == pytest.approx(0.014, rel=0.05)


def test_a_parameter_without_effect_is_withheld_and_spares_the_others():
    runs = searched(rates=np.repeat(RATES, 3))
    runs = replace(runs, params={**runs.params, "decay": np.resize([0.01, 0.1, 1], len(runs.loss))})
    law = fit_transfer(runs)
    params = law.predict(*TARGET).params
    assert "no effect" in params["decay"].withheld
    assert params["lr"].value == pytest.approx(0.01, rel=0.1)
    assert not any("edge" in warning for warning in law.warnings)


def test_parameters_that_move_in_step_are_not_told_apart():
    runs = searched()
    assert (
        "in step with min_lr" in rate(replace(runs, params={**runs.params, "min_lr": runs.params["lr"] / 10})).withheld
    )


def test_a_ladder_whose_data_follows_size_predicts_along_its_line():
    law = fit_transfer(searched(best=falling, cells=[(size, 20 * size) for size, _ in LADDER]))
    assert law.predict(64e6, 128e7).params["lr"].value == pytest.approx(falling(64e6, 128e7), rel=0.15)
    assert law.laws["lr"].size_exponent.value == pytest.approx(-0.25, abs=0.04)
    assert law.laws["lr"].data_exponent is None


def test_a_linear_parameter_moves_by_its_value_and_warns_when_it_leaves_its_range():
    size, dropout = np.array([(size, value) for size, _ in LADDER for value in np.arange(7) / 10]).T
    loss = (dropout - 0.4 + 0.08 * np.log(size / 1e6)) ** 2
    runs = SearchedRuns(
        columns=("size", "data", "loss"),
        size=size,
        data=np.ones(len(size)),
        loss=loss,
        params={"dropout": dropout},
        linear=frozenset({"dropout"}),
    )
    law = fit_transfer(runs)
    assert law.predict(32e6, 1).params["dropout"].value == pytest.approx(0.4 - 0.08 * np.log(32), abs=0.01)
    assert "outside the 0 to 0.6" in law.predict(3e8, 1).warnings[0]


def test_sizes_that_differ_by_rounding_share_a_cell():
    runs = searched()
    law = fit_transfer(replace(runs, data=runs.data * np.resize([1, 1.01], len(runs.data))))
    assert [cell.runs for cell in law.cells] == [9, 9, 9]
    assert "Values of data that differ by up to 1.0%" in law.warnings[0]


def test_the_largest_size_is_held_out_and_scored_by_its_nearest_run():
    held_out = fit_transfer(searched(best=falling, noise=0)).held_out
    assert [(cell.size, cell.best, cell.baseline) for cell in held_out.cells] == [(16e6, {"lr": 0.005}, {"lr": 0.01})]
    assert (held_out.gap, held_out.is_given, held_out.baseline_wins) == (0, False, False)
    assert held_out.baseline_gap == pytest.approx(bowl(np.log(2)) / 2 - 1)


def test_given_runs_are_held_out_and_a_winning_baseline_is_told():
    runs = searched(best=falling, noise=0)
    law = fit_transfer(runs, searched(best=lambda size, data: 0.005, cells=[TARGET], noise=0))
    assert (law.held_out.is_given, law.held_out.baseline_gap, law.held_out.baseline_wins) == (True, 0, True)
    assert "beats the law" in law.warnings[-1]
    assert law.predict(*TARGET).params["lr"] == rate(runs)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (searched(lambda x: x * np.nan), "no run has a finite loss"),
        (rows(searched(), np.zeros(20_001, dtype=int)), "takes 20,000"),
        (replace(searched(), params=dict.fromkeys("abcdefghi", np.ones(27))), "1 to 8 parameters"),
        (replace(searched(), params={"lr": np.zeros(27)}), "above 0"),
        (searched(cells=[(1.1**power, 1) for power in range(201)]), "takes 200"),
    ],
)
def test_runs_that_say_nothing_or_are_too_many_are_refused(runs, message):
    with pytest.raises(InputError, match=message):
        fit_transfer(runs)


@pytest.mark.slow
@pytest.mark.parametrize("cells", [LADDER[:1], LADDER, GRID])
def test_the_plot_shows_the_prediction_and_keeps_its_axis_from_diverged_runs(cells):
    runs = searched(lambda x: np.where(x < 2, bowl(x), 1e9), cells=cells)
    law = fit_transfer(replace(runs, columns=("_size$\\x$", "data", "$\\loss$"), params={"$\\r$": runs.params["lr"]}))
    prediction = law.predict(*TARGET)
    figure = law.figure([prediction])
    figure.savefig(io.StringIO(), format="svg")
    assert figure.axes[0].get_ylim()[1] < 1
    assert figure.legends[0].get_texts()[0].get_text().startswith("_size")
    marked = [line.get_xdata()[0] for line in figure.axes[0].lines if str(line.get_color()) == "crimson"]
    assert marked == [each.value for each in prediction.params.values() if each.value]


@pytest.mark.slow
def test_a_plot_is_written_or_the_reason_is_given(tmp_path):
    law = fit_transfer(searched())
    law.plot(tmp_path / "law.png")
    assert (tmp_path / "law.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="format"):
        law.plot(tmp_path / "law.txt")
    with pytest.raises(InputError, match="cannot write"):
        law.plot(tmp_path / "missing" / "law.svg")
