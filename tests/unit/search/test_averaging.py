"""`search.average_over`, against runs that are trained one by one."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.utils.data import Subset

import latebloom as lb
from latebloom.config.sweep_file import one_configuration, read_sweep
from latebloom.replay.curves import read_curves
from latebloom.results.leaderboard import as_data
from latebloom.search.dry_run import dry_run
from support.averaged_histories import AveragedHistory
from support.file_searches import forget_modules
from support.own_code import own_sweep, search_function, search_script
from support.searches import search_locally, sweep_of
from support.tasks import Line, straight

FOLDS = {"fold": [0, 1, 2]}


@pytest.fixture(autouse=True)
def own_modules(tmp_path):
    yield
    forget_modules(tmp_path)


class Folded(Line):
    def data(self, split, hp):
        if split == "test":
            return self.splits["test"]
        held_out = [index for index in range(40) if index % 5 == hp.fold]
        kept = [index for index in range(40) if index not in held_out]
        return Subset(self.splits["train"], held_out if split == "val" else kept)


@pytest.mark.slow
def test_five_folds_equal_a_direct_computation(tmp_path):
    search = {"trials": 4, "average_over": {"fold": [0, 1, 2, 3, 4]}, "grace": 2}
    search_locally(tmp_path, sweep_of(task=Folded, search=search, tracking={"model": False}), workers=2)
    result = lb.load("s", tmp_path)

    assert len(result.trials) == 4
    assert {trial.state for trial in result.trials} == {"paused", "ended"}
    for trial in result.trials:
        assert "fold" not in trial.params
        folds = [straight(Folded(), {**trial.params, "fold": fold}, epochs=8, seed=0) for fold in range(5)]
        curves = np.array(folds)[:, : trial.epochs, 1]
        best = curves.mean(axis=0).argmin()
        assert [member.epochs for member in trial.members] == [trial.epochs] * 5
        assert (trial.best_epoch, trial.best_value) == (best + 1, pytest.approx(curves.mean(axis=0)[best]))
        low, high = stats.t.interval(0.95, 4, curves[:, best].mean(), stats.sem(curves[:, best]))
        assert (trial.interval.low, trial.interval.high) == pytest.approx((low, high))

    winner = result.best
    assert "the mean of 5 runs over fold" in result.verdict
    inputs, targets = Folded().splits["test"].tensors
    with torch.no_grad():
        scores = [(member.load_model()(inputs)[:, 0] - targets).square().mean().item() for member in winner.members]
        assert torch.equal(winner.load_model()(inputs), winner.members[0].load_model()(inputs))
    assert winner.test["test/loss"] == pytest.approx(np.mean(scores))
    zero = [Folded().splits["train"].tensors[1][fold:40:5].square().mean().item() for fold in range(5)]
    assert result.baselines["baseline/zero/val/loss"] == pytest.approx(np.mean(zero))
    table = pd.read_parquet(tmp_path / "s/trials.parquet")
    assert table[table.member_of.isna()].best_value.min() == winner.best_value
    assert len(read_curves(tmp_path / "s", "val/loss", "min").curves) == 4
    assert len(as_data(result._state, result._selection)["best"]["members"]) == 5


UNEVEN = """
import latebloom as lb

def train(trial):
    x, fold = trial.params.x, trial.params.fold
    if (x, fold) == (4, 1):
        raise lb.Skip("no room")
    for epoch in trial.epochs(state={}):
        value = {1: [5, 5, 5], 2: [0, 9, 9], 3: [1, 1, float("nan")], 4: [0, 0, 0]}[x][fold]
        trial.report(value + 1 / epoch)
        if (x, fold, epoch) == (1, 0, 2):
            break
"""


@pytest.mark.parametrize("scheduler", ["none", "promote", "asha"])
def test_neither_the_easiest_fold_nor_a_trial_with_a_failed_one_wins(tmp_path, scheduler):
    search = {"average_over": FOLDS, "scheduler": scheduler}
    result = search_function(tmp_path, UNEVEN, {"x": {"grid": [1, 2, 3, 4]}}, epochs=4, search=search)
    by_x = {trial.params["x"]: trial for trial in result.trials}

    assert result.best is by_x[1]
    assert result.best.best_value == pytest.approx(5 + (1 / 2 + 1 / 4 + 1 / 4) / 3)  # The first run keeps its best.
    assert (by_x[3].reason, by_x[4].reason) == ("diverged", "skipped")
    assert [member.epochs for member in by_x[4].members][1:] == [0, 0]
    assert not [member for trial in result.trials for member in trial.members if member.state == "running"]


def test_reruns_of_averaged_seeds_are_fresh_and_paired(tmp_path):
    code = "def train(trial):\n    return trial.params.x + trial.seed % 1000 / 1000"
    search = {"average_over": {"loop.seed": [1, 2]}, "confirm": {"top": 2, "seeds": 2}}
    result = search_function(tmp_path, code, {"x": {"grid": [1, 2]}}, search=search)
    seeds = {
        name: [run.loop["seed"] for run in result._state.trials.values() if run.rerun_of == name]
        for name in ("t0001", "t0002")
    }

    assert result.best.best_value == pytest.approx(1.0015)
    assert seeds["t0001"] == seeds["t0002"]
    assert len({1, 2, *seeds["t0001"]}) == 6
    assert result.finalists[0].interval.mean == pytest.approx(1 + np.mean(np.array(seeds["t0001"]) % 1000) / 1000)


def test_a_key_without_effect_is_pointed_out_and_close_means_tie(tmp_path):
    code = "def train(trial):\n    return [[1, 2, 3], [2, 1, 3.1], [7, 8, 9]][trial.params.x][trial.params.fold]"
    search = {"average_over": {**FOLDS, "seed": [0, 1]}}
    result = search_function(tmp_path, code, {"x": {"grid": [0, 1, 2]}}, search=search)

    assert result.verdict.startswith("A tie: t0001")
    assert result.verdict.endswith("chance can explain its lead over t0002.")
    (warning,) = [text for text in result.warnings if "averaged" in text]
    assert warning.startswith("params.seed is averaged over") and "loop.seed" in warning


@pytest.mark.slow
def test_a_script_gets_its_fold_as_a_flag_and_can_skip(tmp_path):
    script = """
    import sys
    import latebloom as lb
    flags = dict(argument.split("=") for argument in sys.argv[1:])
    if flags["--x"] == "2":
        raise lb.Skip("too wide")
    lb.current_trial().report(int(flags["--data.fold"]))
    """
    result = search_script(tmp_path, script, {"x": {"grid": [1, 2]}}, search={"average_over": {"data.fold": [1, 4]}})

    assert result.best.best_value == 2.5
    assert (result.trials[1].reason, result.trials[1].detail) == ("skipped", "t0002-m1: too wide")


@pytest.mark.parametrize(
    ("average_over", "problem"),
    [
        ({"fold": 5}, "needs a list"),
        ({"fold": {"grid": [0, 1]}}, "plain list"),
        ({"task_args.fold": [0, 1]}, "Make it a parameter"),
        ({"split": [0, 1]}, "`when` depends"),
        ({"fold": [1, 1]}, "twice"),
        ({"lr": [0.1, 0.2]}, "searched too"),
        ({"loop.epochs": [1, 2]}, "horizon"),
        ({"loop.seed": [0, -1]}, "loop.seed"),
        ({"a": list(range(11)), "b": list(range(10))}, "limit is 100"),
    ],
)
def test_bad_averaging_is_refused(average_over, problem):
    with pytest.raises(lb.InputError, match=problem):
        sweep_of({"split": 0, "size": {"value": 2, "when": {"split": 1}}}, search={"average_over": average_over})


@pytest.mark.slow
def test_a_wider_space_keeps_the_means_and_a_fold_that_always_failed_is_tried_again(tmp_path):
    code = """
    import pathlib

    def train(trial):
        offset = float(pathlib.Path(trial.params.folder, str(trial.params.data.fold)).read_text())
        return trial.params.x * trial.params.y + offset
    """
    params = {"x": {"grid": [2, 3]}, "y": 1, "folder": str(tmp_path)}
    search = {"average_over": {"data": {"fold": [0, 1]}}}
    (tmp_path / "0").write_text("0")
    with pytest.raises(RuntimeError, match="no trial has a usable result"):
        search_function(tmp_path, code, params, search=search)
    (tmp_path / "1").write_text("1")
    assert search_function(tmp_path, code, params, search=search).best.best_value == 2.5

    search["confirm"] = {"top": 1, "seeds": 2}
    result = search_function(tmp_path, code, params | {"y": {"grid": [1, 5]}}, search=search)
    assert [trial.best_value for trial in result.trials] == [2.5, 3.5, 10.5, 15.5]
    assert (result.best.name, result.finalists[0].values) == ("t0001", [2.5, 2.5])


def test_constraints_are_on_the_mean_and_a_model_that_breaks_one_is_pointed_out(tmp_path):
    code = """
    import torch

    def train(trial):
        for epoch in trial.epochs(model=torch.nn.Linear(1, 1)):
            trial.report({"val/loss": 1 / epoch, "ms": [7, 1][trial.params.fold]})
    """
    keys = {"search": {"average_over": {"fold": [0, 1]}}, "constraints": {"ms": {"max": 5}}}
    result = search_function(tmp_path, code, epochs=3, **keys)

    assert [trial.best_epoch for trial in (result.best, *result.best.members)] == [3, 3, 3]
    assert result.best.checkpoint == result.best.members[0].checkpoint is not None
    assert any("t0001-m1, does not: ms is 7" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_run_that_stops_past_its_peak_keeps_its_best_and_runs_without_a_shared_epoch_are_refused(tmp_path):
    code = """
    def train(trial):
        for value in [[1, 9], [8, 6, 4, 2]][trial.params.fold]:
            trial.report(value)
    """
    search = {"average_over": {"fold": [0, 1]}}
    result = search_function(tmp_path, code, epochs=4, search=search)
    assert [row["val/loss"] for row in result.best.history] == [4.5, 7.5, 2.5, 1.5]

    code = """
    def train(trial):
        for epoch in trial.epochs():
            if epoch == 1 + trial.params.fold:
                trial.report(1)
    """
    with pytest.raises(lb.InputError, match="at different epochs"):
        search_function(tmp_path, code, epochs=4, search=search, name="apart")


def test_check_notices_a_misspelt_key_and_a_fold_too_many():
    def warnings(**average_over):
        return "".join(
            dry_run(sweep_of({"lr": 0.1, "fold": 0}, task=Folded, search={"average_over": average_over})).warnings
        )

    assert not warnings(fold=[0, 1])
    assert "params.folds is averaged over, but has no effect" in warnings(folds=[0, 1])
    assert "With params.fold at 5, the task fails" in warnings(fold=[1, 5])


def test_format_4_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "samples/record_v4", tmp_path / "s")
    result = lb.load("s", tmp_path)

    assert [(trial.best_value, trial.reason) for trial in result.trials] == [(1.5, "max_epochs"), (None, "skipped")]
    assert [member.params["fold"] for member in result.best.members] == [0, 1]
    assert [trial.metrics["ms"] for trial in result.front] == [3]
    assert result._state.earlier["first"].points == [{"params.x": 1}]
    assert result._state.environment.options == ["--address", "local"]


def test_other_folds_on_a_resume_and_an_override_of_the_fold_are_refused(tmp_path):
    code = "def train(trial):\n    return trial.params.fold"
    search_function(tmp_path, code, search={"average_over": FOLDS})
    with pytest.raises(lb.InputError, match="average_over"):
        search_function(tmp_path, code, search={"average_over": {"fold": [0, 1]}})
    sweep = own_sweep("loop.py:train", search={"average_over": FOLDS})
    with pytest.raises(lb.InputError, match="is averaged over"):
        read_sweep(sweep, ["params.fold=1"])
    assert len(one_configuration(sweep).members) == 3
    assert not read_sweep(sweep, ["search.average_over={}", "params.fold=1"]).members


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_random_history(tmp_path, seed):
    AveragedHistory(seed, tmp_path).play()


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(10, 200))
def test_many_random_histories(tmp_path, seed):
    AveragedHistory(seed, tmp_path).play()
