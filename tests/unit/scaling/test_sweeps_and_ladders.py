"""What `scale transfer` and `scale fit` take for the runs of a sweep or a ladder."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import latebloom as lb
from latebloom.scaling.ladder_runs import ladder_runs
from latebloom.scaling.runs import read_runs
from latebloom.scaling.transfer import fit_transfer
from latebloom.storage.ladder import read_ladder, write_ladder
from latebloom.storage.store import Store
from latebloom.worker.protocol import Closed
from support.own_code import search_function
from support.searches import kill_driver
from support.sized_searches import RATES, best_loss, best_rate, search_ladder, search_sizes

pytestmark = pytest.mark.slow
WIDTHS = [1, 16, 256]


def cells(runs):
    return sorted(set(zip(runs.size.tolist(), runs.data.tolist(), strict=True)))


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """The highest rate diverges before its first evaluation. Every other trial is at its best in epoch 1."""
    dir = tmp_path_factory.mktemp("grid")
    params = {"width": {"grid": WIDTHS}, "lr": {"grid": [0.001, *RATES, 0.9]}, "limit": 0.6}
    search_sizes(dir, params=params, loop={"steps_per_epoch": {"grid": [1, 3]}}, search={"confirm": {"top": 1}})
    return dir


@pytest.fixture(scope="module")
def stored_ladder(tmp_path_factory):
    dir = tmp_path_factory.mktemp("ladder")
    search_ladder(dir)
    return dir


@pytest.fixture
def ladder(stored_ladder, tmp_path):
    shutil.copytree(stored_ladder, tmp_path / "runs")
    return Store(tmp_path / "runs")


def test_a_sweep_needs_no_names_and_keeps_diverged_trials_in_their_cells(grid):
    law = lb.fit_transfer_law("s", dir=grid)
    assert list(law.runs.params) == ["lr"] and len(law.runs.loss) == 42
    assert cells(law.runs) == [(width, samples) for width in WIDTHS for samples in (16, 48)]
    assert np.isnan(law.runs.loss).tolist() == (law.runs.params["lr"] == 0.9).tolist()
    assert law.predict(4096, 48).params["lr"].value == pytest.approx(best_rate(4096), rel=0.15)


@pytest.mark.parametrize("name", ["lr", "params/lr", "params.lr"])
def test_a_parameter_keeps_the_name_that_it_was_given(grid, scale, name):
    status, said = scale("transfer", grid / "s", "--size", "width", "--param", name, "--to", "4096:48", "--json")
    assert status == 0 and list(json.loads(said)["predictions"][0]["params"]) == [name]


def test_a_key_that_sets_the_data_is_refused_as_a_parameter(grid):
    with pytest.raises(lb.InputError, match="steps_per_epoch sets parameters or samples"):
        lb.fit_transfer_law("s", params="steps_per_epoch", dir=grid)


def test_fit_names_best_for_a_sweep_of_several_settings(grid):
    assert any("params/lr" in note and "--best" in note for note in read_runs("s", [None] * 3, [], grid, None).notes)
    assert not any("--best" in note for note in read_runs("s", [None] * 3, ["params/lr=0.008"], grid, None).notes)
    law = lb.fit_scaling_law("s", dir=grid, best=True, where="samples=48")
    assert law.runs == 3 and law.predict(16, 48) == pytest.approx(best_loss(16), rel=0.02)


def test_errors_are_left_out_and_members_are_no_runs(tmp_path):
    params = {
        "width": {"grid": [1, 16]},
        "lr": {"grid": RATES[2:]},
        "fault": {"grid": ["none", "raise"]},
        "fault_at": 2,
    }
    search_sizes(tmp_path, params=params, search={"average_over": {"loop.seed": [0, 1]}})
    runs = lb.fit_transfer_law("s", dir=tmp_path).runs
    assert len(runs.loss) == 6 and np.isfinite(runs.loss).all()
    assert any("left out 6" in note and "error" in note for note in runs.notes)


def test_a_trial_that_lost_only_to_other_sizes_is_not_taken_for_poor(tmp_path):
    search = {"scheduler": "asha"}
    run = search_sizes(tmp_path, params={"width": {"grid": [256, 16, 1]}}, loop={"epochs": 4}, search=search)
    trials = run.state.searched_trials
    finished = {trial.params["width"] for trial in trials if trial.epochs == 4}
    assert finished != set(WIDTHS)
    runs = lb.fit_transfer_law("s", dir=tmp_path).runs
    assert set(runs.size) == finished and set(runs.data) == {32} and np.isnan(runs.loss).any()
    for size, rate in zip(runs.size[np.isnan(runs.loss)], runs.params["lr"][np.isnan(runs.loss)], strict=True):
        assert rate != pytest.approx(best_rate(size))
    assert any("sizes competed" in note for note in runs.notes)


def test_a_function_is_told_what_to_name(tmp_path):
    code = """
    import math
    def train(trial):
        return {"val/loss": 1 + math.log(trial.params.lr * trial.params.width / 0.1) ** 2}
    """
    search_function(tmp_path, code, {"width": {"grid": [1, 10]}, "lr": {"grid": [1e-3, 1e-2, 1e-1, 1]}})
    with pytest.raises(lb.InputError, match=r"--size.*--data loop/epochs.*width"):
        lb.fit_transfer_law("s", dir=tmp_path / "runs")
    law = lb.fit_transfer_law("s", "width", "loop/epochs", dir=tmp_path / "runs")
    assert [cell.params["lr"].best_run for cell in law.cells] == [0.1, 0.01]


def test_the_command_predicts_for_a_ladders_target_as_the_ladder_does(ladder, scale):
    search_sizes(ladder.path, "up-target", {"width": 4096, "lr": 0.5}, search={"trials": 1})
    status, said = scale("transfer", "up", "--json")
    (found,) = json.loads(said)["predictions"]
    runs = ladder_runs(ladder, read_ladder(ladder / "up").steps, ["params.lr"])
    own = fit_transfer(runs).predict(4096, 16).params["params.lr"]
    assert status == 0 and (found["size"], found["data"]) == (4096, 16) and len(json.loads(said)["cells"]) == 3
    assert found["params"]["lr"]["value"] == own.value == pytest.approx(best_rate(4096), rel=0.15)


def test_steps_without_a_recorded_size_take_their_winners(ladder):
    record = read_ladder(ladder / "up")
    steps = [replace(record.steps[0], size=None, data=None), *record.steps[1:], replace(record.target, sweep="later")]
    assert cells(ladder_runs(ladder, steps, ["params.lr"])) == [(width, 16) for width in WIDTHS]
    write_ladder(ladder / "up", replace(record, target=replace(record.target, size=None)))
    assert lb.fit_transfer_law(ladder.path / "up").target is None
    assert lb.fit_transfer_law(ladder.path / "up", size="width").target == (4096, 16)


def test_an_interrupted_step_gives_the_trials_that_finished(ladder):
    def kill_at_the_third(run, messages):
        if len(run.state.trials) == 3 and any(isinstance(message, Closed) for message in messages):
            run.journal.flush()
            kill_driver(run)
        return messages

    search_sizes(ladder.path, "up-target", {"width": 4096}, intercept=kill_at_the_third)
    runs = ladder_runs(ladder, read_ladder(ladder / "up").stages, ["params.lr"])
    assert 1 <= (runs.size == 4096).sum() <= 2 and np.isfinite(runs.loss).all()
    assert any("up-target has not finished" in note for note in runs.notes)


def test_trials_that_a_step_held_back_are_poor_and_a_range_gives_the_scale(tmp_path):
    params = {"lr": {"uniform": [0.01, 0.2]}}
    record = search_ladder(tmp_path, [1], params=params, loop={"epochs": 4}, search={"scheduler": "asha", "trials": 8})
    trials = lb.load("up-step1", tmp_path).trials
    runs = ladder_runs(Store(tmp_path), record.steps, ["params.lr"])
    poor = set(runs.params["params.lr"][np.isnan(runs.loss)])
    assert poor == {trial.params["lr"] for trial in trials if len(trial.history) < 4} != set()
    assert runs.linear == {"params.lr"}


def test_a_ladder_follows_the_kind_that_won_and_a_maximised_metric(tmp_path):
    record = search_ladder(tmp_path, params={"shift": {"grid": [1, 4]}}, metric="val/merit", mode="max")
    law = lb.fit_transfer_law("up", dir=tmp_path)
    own = fit_transfer(ladder_runs(Store(tmp_path), record.steps, ["params.lr"], {"params.shift": 1}))
    predicted = law.predict(4096, 16).params["lr"].value
    assert predicted == own.predict(4096, 16).params["params.lr"].value == pytest.approx(best_rate(4096), rel=0.15)
    forecast = lb.fit_scaling_law("up", dir=tmp_path).forecast(4096)
    assert forecast.loss == pytest.approx(4 - best_loss(4096), rel=0.03)


def test_fit_takes_a_ladders_winners_and_holds_out_its_target(ladder, scale):
    search_sizes(ladder.path, "up-target", {"width": 4096, "lr": best_rate(4096)}, search={"trials": 1})
    status, said = scale("fit", "up", "--json", "--forecast", "65536:16")
    found = json.loads(said)
    assert status == 0 and found["runs"] == 3 and found["held_out_by"] == "target" and found["alpha"] is None
    assert found["held_out"][0]["loss"] == pytest.approx(best_loss(4096))
    low, high = found["forecasts"][0]["intervals"]["loss"]
    assert low < best_loss(65536) < high
    status, said = scale("fit", "up", "--plot", "line.svg")
    assert status == 0 and "only along" in said and "held out" in (ladder.path.parent / "line.svg").read_text()
    status, said = scale("fit", "up", "--budget", "1e9")
    assert status == 2 and "--budget needs" in said
