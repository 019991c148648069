import itertools
import json
import math
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from latebloom.cli.replay import replay as command
from latebloom.errors import InputError
from latebloom.replay.curves import read_curves
from latebloom.replay.simulation import replay
from latebloom.samplers.tpe import Tpe
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.run_to_end import RunToEnd


def write(path, rows):
    columns = dict.fromkeys(key for row in rows for key in row)
    pq.write_table(pa.table({key: [row.get(key) for row in rows] for key in columns}), path)
    return path


def rows(count=5, horizon=4):
    """Configuration n is best at its last epoch, where its loss is n + 1."""
    return [
        {
            "config_id": n,
            "epoch": epoch,
            "val_loss": n + horizon / epoch,
            "val_accuracy": -n - horizon / epoch,
            "train_loss": 100.0 + n,
            "test_loss": -1.0,
            "hp_x": 10.0**n,
            "hp_kind": "ab"[n % 2],
        }
        for n in range(count)
        for epoch in range(1, horizon + 1)
    ]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "curves.parquet", rows())


def cli(table, *arguments):
    app = typer.Typer()
    app.command()(command)
    usual = ["--metric", "val_loss", "--mode", "min", "--repeats", "3"]
    return CliRunner().invoke(app, [str(table), *usual, *arguments], catch_exceptions=False).output


class Spy(Promote):
    def __init__(self, epochs):
        super().__init__(epochs)
        self.seen = []

    def observe(self, *evaluation):
        self.seen.append(evaluation)
        super().observe(*evaluation)


@pytest.mark.parametrize(("metric", "mode"), [("val_loss", "min"), ("val_accuracy", "max")])
def test_regret_without_pruning_matches_the_mean_over_all_draws(path, metric, mode):
    exact = [min(pair) / 2 for pair in itertools.combinations(range(5), 2)]
    result = replay(read_curves(path, metric, mode), RunToEnd, budget=2, repeats=2000)
    assert set(result.regrets) == set(exact)
    assert abs(result.regret - sum(exact) / len(exact)) < 3 * result.standard_error


def test_every_configuration_comes_once_before_any_comes_again(path):
    curves = read_curves(path, "val_loss", "min")
    assert replay(curves, RunToEnd, budget=5, workers=3, repeats=20).regret == 0
    assert replay(curves, RunToEnd, budget=12, repeats=1).outcomes[0].trials == 12


@pytest.mark.parametrize("workers", [1, 4])
def test_the_scheduler_sees_exactly_the_epochs_paid_for_and_no_test_value(tmp_path, workers):
    spy = Spy(16)
    curves = read_curves(write(tmp_path / "t.parquet", rows(40, 16)), "val_loss", "min")
    [outcome] = replay(curves, lambda _: spy, 3.5, workers, repeats=1).outcomes
    assert len(spy.seen) == outcome.epochs == 56
    assert outcome.best == min(value for _, _, value, _ in spy.seen)
    assert all(value > 0 and train >= 100 for _, _, value, train in spy.seen)


def test_a_sampler_finds_a_smooth_optimum_sooner_than_random_order(tmp_path):
    bowl = [{"config_id": n, "epoch": 1, "val_loss": abs(n - 700.0), "hp_x": 1.01**n} for n in range(1000)]
    curves = read_curves(write(tmp_path / "t.parquet", bowl), "val_loss", "min")
    assert replay(curves, RunToEnd, 40, repeats=4, make_sampler=Tpe).regret < replay(curves, RunToEnd, 40).regret / 2


def test_a_sweeps_own_files_replay_without_reruns_and_with_short_curves_flagged(tmp_path):
    epochs = {"a": [0, 1, 2, 4, 7, 10], "b": [0, 1, 2], "c": [0, 1, 2, 4], "rerun": [0, 1, 2, 4, 7, 10], "failed": [0]}
    metrics = [
        {"trial": trial, "epoch": e, "val/loss": 10 - number - e / 10, "full_train/loss": 1.0, "train/loss": 2.0}
        for number, trial in enumerate(epochs)
        for e in epochs[trial]
    ]
    write(tmp_path / "metrics.parquet", metrics)
    trials = [{"trial": t, "params/lr": n, "confirms": "a" if t == "rerun" else None} for n, t in enumerate(epochs)]
    write(tmp_path / "trials.parquet", trials)
    summary = json.loads(cli(tmp_path, "--metric", "val/loss", "--sampler", "sobol", "--json"))
    expected = {"configurations": 3, "cut_short": 2, "horizon": 10, "train_metric": "full_train/loss", "regret": 0}
    assert summary.items() >= expected.items()
    assert summary["table_best"] == pytest.approx(7.6)
    assert "2 of 3 curves were cut short" in cli(tmp_path / "metrics.parquet", "--metric", "val/loss")


def test_a_diverged_curve_ends_at_its_first_lasting_nan(tmp_path):
    table = rows(2)
    for row in (table[0], *table[5:]):
        row["val_loss"] = math.nan
    curves = read_curves(write(tmp_path / "t.parquet", table[::-1]), "val_loss", "min")
    assert [(curve.epochs, curve.diverged) for curve in curves.curves] == [([1, 2, 3, 4], False), ([1, 2], True)]
    assert curves.cut_short == 0


def test_a_table_of_equal_values_has_no_regret(tmp_path):
    flat = write(tmp_path / "t.parquet", [row | {"val_loss": 1.0} for row in rows()])
    assert json.loads(cli(flat, "--json", "--repeats", "1")).items() >= {"regret": 0, "standard_error": None}.items()


def test_the_same_command_gives_the_same_answer(path):
    assert cli(path, "--budget", "1", "--sampler", "tpe") == cli(path, "--budget", "1", "--sampler", "tpe")
    assert json.loads(cli(path, "--json"))["train_metric"] == "train_loss"
    assert json.loads(cli(path, "--json", "--train-metric", "none"))["train_metric"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--metric test_loss", "test split"),
        ("--train-metric test_loss", "test split"),
        ("--metric val_los", 'Did you mean "val_loss"'),
        ("--metric hp_kind", "not a metric"),
        ("--mode least", 'must be "min" or "max"'),
        ("--scheduler hyperband", "Choose from"),
        ("--sampler grid", "Choose from"),
        ("--budget 0", "--budget counts"),
        ("--budget nan", "--budget counts"),
        ("--workers 0", "--workers must be at least 1"),
        ("--repeats 0", "--repeats must be at least 1"),
        ("--cost hours", '"epochs" or "seconds"'),
        ("--cost seconds", '"seconds" is missing'),
        ("--ignore-cost", "needs --cost seconds"),
    ],
)
def test_a_bad_option_is_explained(path, arguments, message):
    with pytest.raises(InputError, match=message):
        cli(path, *arguments.split())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (rows() * 2, "two rows for epoch 1"),
        ([{"val_loss": 1.0}], "needs the columns"),
        ([{"config_id": 0, "epoch": 0.5, "val_loss": 1.0}], "row 1: epoch must be a whole number"),
        ([{"config_id": None, "epoch": 1, "val_loss": 1.0}], "row 1 has no config_id"),
        ([{"config_id": 0, "epoch": 1, "val_loss": math.nan}], "no finite value"),
        ([{"config_id": 0, "epoch": 1, "val_loss": 1.0}], "a sampler needs parameters"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        cli(write(tmp_path / "t.parquet", table), "--sampler", "tpe")


def test_a_budget_of_seconds_counts_mean_trials(tmp_path):
    table = [row | {"seconds": 1.0 + row["config_id"]} for row in rows()]
    table[1]["val_loss"] = None  # Its second still has to be paid for.
    path = write(tmp_path / "t.parquet", table)
    summary = json.loads(cli(path, "--cost", "seconds", "--budget", "5", "--scheduler", "none", "--json"))
    assert summary["budget_seconds"] == pytest.approx(4 * (1 + 2 + 3 + 4 + 5)) == summary["mean_seconds"]
    assert summary["regret"] == 0
    assert " of 24.0 seconds spent" in cli(path, "--cost", "seconds", "--budget", "2", "--ignore-cost")


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (None, None, '"seconds" is empty'),
        (math.nan, math.nan, '"seconds" is empty'),
        ("1 s", "2 s", "a column of numbers"),
        (1.0, None, "config_id 1, epoch 2: seconds must be a number above 0, and is empty"),
        *((1.0, odd, f"above 0, and is {odd}") for odd in (0.0, -1.0, math.inf, math.nan)),
    ],
)
def test_bad_seconds_are_explained_only_if_they_are_to_be_counted(tmp_path, usual, odd, message):
    path = write(tmp_path / "t.parquet", [row | {"seconds": odd if n == 5 else usual} for n, row in enumerate(rows())])
    with pytest.raises(InputError, match=message):
        cli(path, "--cost", "seconds")
    assert cli(path, "--budget", "1").startswith("regret")


def test_a_file_that_is_no_table_is_explained(tmp_path, path):
    (tmp_path / "t.csv").write_text("config_id,epoch\n")
    (tmp_path / "torn.parquet").write_bytes(path.read_bytes()[:200])
    for name, message in {"t.csv": "not a Parquet file", "torn.parquet": "cannot read", "gone": "no file"}.items():
        with pytest.raises(InputError, match=message):
            cli(tmp_path / name)


def test_replaying_promote_loads_neither_torch_nor_ray(path):
    code = (
        "import sys; from latebloom.cli.replay import replay; "
        f"replay({str(path)!r}, 'val_loss', 'min', repeats=1); "
        "assert not {'torch', 'ray', 'optuna', 'mlflow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, capture_output=True)
