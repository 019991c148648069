import json
import math
import shutil
import signal
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import Interrupted, SearchError
from latebloom.ladder.plan import survey
from latebloom.search.run import SearchRun
from latebloom.search.signals import Signals
from latebloom.storage.ladder import read_ladder
from latebloom.storage.store import Store
from support.ladders import NeedsRealWeights, Wide, best_loss, best_rate, bowl_ladder, climb, wide_ladder
from support.searches import kill_driver, search_locally, sweep_of
from support.tasks import straight

pytestmark = pytest.mark.slow


def is_near(value, wanted, factor):
    return abs(math.log(value / wanted)) < math.log(factor)


def outcome(result):
    sweeps = [*result.steps, result.target]
    return [sorted((trial.params["lr"], trial.best_value) for trial in sweep.trials) for sweep in sweeps]


def test_the_target_gets_the_rate_that_no_step_found_best_and_meets_its_forecast(tmp_path):
    result = climb(tmp_path, bowl_ladder())
    (trial,) = result.target.trials
    assert result.best is trial
    assert (trial.params["width"], trial.params["steps"]) == (512, 5120)
    assert trial.params["lr"] == result.predicted["lr"]
    assert is_near(trial.params["lr"], best_rate(512), 1.5)  # The largest step's best is eight times too high.
    assert result.forecast.low < best_loss(512, 5120) < result.forecast.high
    assert f"{trial.best_value:.5g}, against a forecast of {result.forecast.value:.5g}" in result.verdict
    assert [{trial.params["width"] for trial in step.trials} for step in result.steps] == [{16}, {32}, {64}]
    assert len(result.trials) == 22
    first_of_last = next(trial for trial in result.steps[2].trials if trial.name == "t0001")
    assert is_near(first_of_last.params["lr"], best_rate(64), 1.4)
    loaded = lb.load("l", dir=tmp_path)
    assert (loaded.verdict, loaded.predicted, outcome(loaded)) == (result.verdict, result.predicted, outcome(result))


def test_steps_run_from_the_smallest_up_in_whatever_order_they_are_listed(tmp_path):
    ran = []
    climb(tmp_path, bowl_ladder(widths=(64, 16, 32), target=None), ran=ran)
    assert [(sweep.name, sweep.params["width"]) for sweep in ran] == [("l-step1", 16), ("l-step2", 32), ("l-step3", 64)]
    assert lb.load("l", dir=tmp_path).best.params["width"] == 64


def test_a_grid_keeps_its_cells_and_the_target_may_lie_beyond_them(tmp_path):
    rates = [2.0**-power for power in range(2, 10)]
    sweep = bowl_ladder(params={"lr": {"grid": rates}}, search={"trials": None})
    result = climb(tmp_path, read_sweep(sweep, ["ladder.steps.2.search.trials=3"]))
    assert sorted(trial.params["lr"] for trial in result.steps[1].trials) == sorted(rates)
    low, middle, high = sorted(trial.params["lr"] for trial in result.steps[2].trials)
    assert (2 * low, high / 2) == (middle, middle) and low < best_rate(64) < high
    assert is_near(result.predicted["lr"], best_rate(512), 1.5)
    assert any("outside its range" in warning for warning in result.warnings)


def test_a_choice_is_the_largest_steps_and_only_its_trials_set_the_rate(tmp_path):
    params = {"optimizer": {"choice": ["sgd", "adam"]}, "dropout": {"uniform": [0, 0.5]}}
    result = climb(tmp_path, bowl_ladder(params=params, search={"trials": 24}, metric="val/score", mode="max"))
    assert result.predicted["optimizer"] == "adam"
    assert is_near(result.predicted["lr"], best_rate(512), 1.7)
    assert result.predicted["dropout"] == pytest.approx(0.2, abs=0.08)
    assert result.forecast.low < 1 - best_loss(512, 5120) / 20 < result.forecast.high


def test_a_number_that_the_target_fixes_does_not_blur_the_others_and_a_poor_one_is_pointed_out(tmp_path):
    sweep = bowl_ladder(params={"dropout": {"uniform": [0, 0.9]}}, search={"trials": 12})
    free = climb(tmp_path, sweep)
    fixed = climb(tmp_path, read_sweep(sweep, ["ladder.target.dropout=0.8"]))
    assert fixed.predicted == {"lr": free.predicted["lr"]}
    assert fixed.best.params["dropout"] == 0.8
    assert any("You set dropout to 0.8" in warning for warning in fixed.warnings)


def test_a_choice_that_the_target_fixes_gets_its_own_rate_and_not_the_winners(tmp_path):
    sweep = bowl_ladder(target=128, params={"optimizer": {"grid": ["sgd", "adam"]}}, search={"trials": 24})
    result = climb(tmp_path, read_sweep(sweep, ["ladder.target.optimizer=sgd"]))
    assert is_near(result.predicted["lr"], 30 * best_rate(128), 2)


def test_later_steps_spend_their_trials_round_the_prediction(tmp_path):
    rates = [trial.params["lr"] for trial in climb(tmp_path, bowl_ladder(search={"trials": 11})).steps[2].trials]
    assert len(set(rates)) == 11
    assert all(is_near(rate, best_rate(64), 16) for rate in rates)


def test_a_target_that_is_no_larger_and_a_length_set_as_a_parameter_are_pointed_out(tmp_path):
    steps = [{"width": width, "steps_per_epoch": width} for width in (4, 8)]
    ladder = {"steps": steps, "target": {"width": 6, "steps_per_epoch": 6}}
    warnings = " ".join(survey(wide_ladder(ladder=ladder)).scales.warnings)
    assert "target is no larger" in warnings
    assert "write loop.steps_per_epoch" in warnings


@pytest.mark.parametrize(("length", "data"), [("epochs", [1, 1]), ("steps", [8, 16])])
def test_a_batch_size_is_an_amount_of_data_only_where_steps_are_counted(length, data):
    ladder = {"steps": [{"width": 2 * size, "batch_size": size} for size in (8, 16)]}
    assert survey(bowl_ladder(ladder=ladder, params={length: 5})).scales.data.amounts == data


def test_one_step_predicts_nothing_and_says_so(tmp_path):
    result = climb(tmp_path, bowl_ladder(widths=(16,), target=32))
    assert is_near(result.predicted["lr"], best_rate(16), 2)
    assert read_ladder(Store(tmp_path / "l")).target.settings["params.lr"].reused
    assert any("best lr is reused" in warning for warning in result.warnings)
    assert result.forecast is None
    assert any("at least 3 steps" in warning for warning in result.warnings)


def test_a_task_is_measured_exactly_and_its_target_trains_as_it_would_alone(tmp_path):
    result = climb(tmp_path, wide_ladder(search={"confirm": {"top": 2, "seeds": 2}}))
    record = read_ladder(Store(tmp_path / "l"))
    assert [(stage.size, stage.data) for stage in record.stages] == [(6 * w + 1, 16 * w) for w in (4, 8, 16, 32)]
    alone = straight(Wide(), {"width": 32, "batch_size": 8, **result.predicted}, epochs=4, steps_per_epoch=16)
    assert [(row["epoch"], row["val/loss"]) for row in result.best.history] == alone
    assert result.best.load_model()[0].out_features == 32
    assert all(step.finalists for step in result.steps)
    assert not result.target.finalists


def test_a_model_that_cannot_be_counted_goes_by_the_steps_numbers(tmp_path):
    result = climb(tmp_path, wide_ladder(widths=(4, 8), task=NeedsRealWeights))
    assert [stage.size for stage in read_ladder(Store(tmp_path / "l")).stages] == [4, 8, 32]
    assert "meta device" in result.warnings[0]


def test_a_target_that_cannot_be_built_is_refused_before_any_step_runs(tmp_path):
    with pytest.raises(lb.InputError, match=r"ladder\.target: .*must be even"):
        climb(tmp_path, wide_ladder(target=33))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("killed_in", ["l-step2", "l-target"])
def test_a_killed_ladder_resumes_to_the_same_result_and_trains_no_finished_step_again(tmp_path, killed_in):
    sweep = wide_ladder(search={"scheduler": "none"})
    assert climb(tmp_path / "killed", sweep, intercept=kill_after_first_result(killed_in)) is None
    stopped = lb.load("l", dir=tmp_path / "killed")
    assert "stopped at" in stopped.verdict
    if killed_in != "l-target":
        with pytest.raises(SearchError, match="stopped at step 2"):
            _ = stopped.best
    ran = []
    resumed = climb(tmp_path / "killed", sweep, ran=ran)
    assert ran[0].name == killed_in
    whole = climb(tmp_path / "whole", sweep)
    assert (outcome(resumed), resumed.verdict) == (outcome(whole), whole.verdict)


def kill_after_first_result(name):
    def intercept(run, messages):
        if run.state.name == name and any(trial.evaluations for trial in run.state.trials.values()):
            run.journal.flush()
            kill_driver(run)
        return messages

    return intercept


def test_a_signal_that_comes_too_late_for_one_step_stops_the_next(tmp_path, monkeypatch):
    signals = Signals()
    monkeypatch.setattr(SearchRun, "_write_derived_files", lambda _: setattr(signals, "received", signal.SIGINT))
    ran = []
    with pytest.raises(Interrupted):
        climb(tmp_path, bowl_ladder(), ran=ran, signals=signals)
    assert len(ran) == 1


def test_searching_further_leaves_the_target_alone_until_it_is_deleted(tmp_path):
    before = climb(tmp_path, bowl_ladder(search={"trials": 4}))
    ran = []
    after = climb(tmp_path, bowl_ladder(search={"trials": 9}), ran=ran)
    assert [len(step.trials) for step in after.steps] == [9, 9, 9]
    assert "l-target" not in [sweep.name for sweep in ran]
    assert (after.predicted, after.forecast) == (before.predicted, before.forecast)
    assert any("latebloom delete l-target" in warning for warning in after.warnings)
    shutil.rmtree(tmp_path / "l-target")
    again = climb(tmp_path, bowl_ladder(search={"trials": 9}))
    assert again.predicted != before.predicted
    assert not any("delete" in warning for warning in again.warnings)


def test_a_new_step_and_a_new_target_keep_all_that_was_trained(tmp_path):
    first = climb(tmp_path, bowl_ladder(widths=(16, 64), target=128))
    ran = []
    second = climb(tmp_path, bowl_ladder(widths=(16, 32, 64), target=512), ran=ran)
    assert [sweep.name for sweep in ran if sweep.params["width"] != 64] == ["l-step3", "l-target2"]
    assert [len(step.trials) for step in second.steps] == [7, 7, 7]
    assert lb.load("l-target", dir=tmp_path).best.best_value == first.best.best_value
    assert [stage.sweep for stage in read_ladder(Store(tmp_path / "l")).former] == ["l-target"]


def test_a_change_that_would_mix_results_is_refused_before_anything_is_touched(tmp_path):
    climb(tmp_path, bowl_ladder(params={"dropout": 0.2}))
    stored = (tmp_path / "l/ladder.json").read_bytes()
    with pytest.raises(lb.InputError, match="would not be comparable"):
        climb(tmp_path, bowl_ladder(widths=(8, 16, 32, 64), params={"dropout": 0.3}))
    assert (tmp_path / "l/ladder.json").read_bytes() == stored


def test_a_ladder_and_a_plain_sweep_cannot_share_a_name(tmp_path):
    search_locally(tmp_path, sweep_of(epochs=1, search={"trials": 1}))
    with pytest.raises(lb.InputError, match="no ladder"):
        climb(tmp_path, bowl_ladder(name="s"))
    climb(tmp_path / "other", bowl_ladder(name="s", widths=(16,), target=None))
    with pytest.raises(lb.InputError, match="holds a ladder"):
        search_locally(tmp_path / "other", sweep_of())


def test_a_target_that_diverges_is_an_error_that_names_the_remedy(tmp_path):
    with pytest.raises(SearchError, match=r"the target \(l-target\) diverged .* Every step is kept"):
        climb(tmp_path, bowl_ladder(widths=(16,), target=4096), report=True)
    assert "failed at the target" in (tmp_path / "l/report.html").read_text()


def test_a_mean_over_folds_is_forecast_and_trained_as_that_mean(tmp_path):
    result = climb(tmp_path, bowl_ladder(search={"average_over": {"fold": [0, 2], "loop.seed": [0, 1]}}))
    assert [member.params["fold"] for member in result.best.members] == [0, 2]
    assert result.best.best_value == pytest.approx(best_loss(512, 5120) + 0.01, abs=0.01)


def test_the_stored_format_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "samples/ladder_1", tmp_path / "l")
    record = read_ladder(Store(tmp_path / "l"))
    assert [stage.values["params.width"] for stage in record.stages] == [16, 32, 64, 512]
    assert record.target.settings["params.lr"].low < best_rate(512) < record.target.settings["params.lr"].high
    assert record.target.forecast.low < record.target.forecast.value
    stored = json.loads((tmp_path / "l/ladder.json").read_text())
    for text, said in ((json.dumps({**stored, "format": 2}), "later version"), ("{", "damaged")):
        (tmp_path / "l/ladder.json").write_text(text)
        with pytest.raises(lb.InputError, match=said):
            lb.load("l", dir=tmp_path)
