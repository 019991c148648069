"""`scale transfer` and `lb.fit_transfer_law` on tables."""

import itertools
import json
import math

import numpy as np
import pytest

import latebloom as lb
from latebloom.config.space import Choice, Range
from latebloom.scaling.parameter_scales import choose_scale

NAMES = ["--size", "n", "--data", "d", "--loss", "l"]
SIZES = (1, 4, 16, 64)
RATES = [2.0**-power for power in range(1, 9)]


def best_rate(size):
    return 0.125 / math.sqrt(size)


def table(values=RATES, best=best_rate, position=math.log, name="lr", **others):
    """The loss is a parabola in `position` round `best(size)`."""
    return [
        {"n": size, "d": 100, name: value, **dict(zip(others, extra, strict=True))}
        | {"l": 2 + 0.02 * (position(value) - position(best(size))) ** 2}
        for size, value, *extra in itertools.product(SIZES, values, *others.values())
    ]


def write(path, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]))
    return path


def fit(rows, params="lr", **options):
    return lb.fit_transfer_law(rows, "n", "d", "l", params, **options)


@pytest.mark.parametrize(
    "words",
    [
        "t.csv --param lr --param bs --to 256:100 --to 1024:100",
        "t.csv --param lr bs --to 256:100 1024",
        "--param lr t.csv --param=bs --to=256:100 1024:100",
    ],
)
def test_the_command_takes_several_parameters_and_targets(scale, tmp_path, words):
    write(tmp_path / "t.csv", table(bs=[8, 16]))
    status, said = scale("transfer", *words.split(), *NAMES, "--json")
    found = json.loads(said)
    assert status == 0 and {"held_out", "warnings", "laws", "cells"} <= found.keys()
    assert [(each["size"], each["data"]) for each in found["predictions"]] == [(256, 100), (1024, 100)]
    rate, batch = found["predictions"][0]["params"].values()
    assert rate["low"] <= best_rate(256) <= rate["high"] and rate["value"] == pytest.approx(best_rate(256), rel=0.1)
    assert batch["value"] is None and batch["withheld"]


@pytest.mark.slow
def test_the_text_gives_the_law_the_check_and_the_prediction(scale, tmp_path):
    words = [write(tmp_path / "t.csv", table()), *NAMES, "--param", "lr", "--to", "256:100", "--where", "n<64"]
    status, said = scale("transfer", *words, "--plot", "t.svg")
    assert status == 0 and (tmp_path / "t.svg").stat().st_size
    for part in ("lr = ", "from 24 runs in 3 cells", "that --where left out", "for the baseline"):
        assert part in said
    assert float(said.partition("n 256 and d 100:")[2].split()[1]) == pytest.approx(best_rate(256), rel=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--param lr"),
        ("--param rate", 'no column "rate"'),
        ("--param kind", "--where 'kind=adam'"),
        ("--param n", "same column as --size"),
        ("--param lr LR", "same column as --param lr"),
        ("--param lr --to 7B:1T", "--to takes"),
        ("--param lr --to 0:100", "above 0"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(scale, tmp_path, words, message):
    status, said = scale("transfer", write(tmp_path / "t.csv", table(kind=["adam"])), *NAMES, *words.split())
    assert status == 2 and message in said


def test_a_run_without_a_finite_loss_diverged_and_one_without_a_rate_is_left_out(tmp_path):
    rows = table()
    for row, loss in zip(rows[::8], ["", "nan", "inf", "NaN"], strict=True):
        row["l"] = loss
    rows[1]["lr"] = ""
    runs = fit(write(tmp_path / "t.csv", rows)).runs
    assert len(runs.loss) == 31 and runs.params["lr"][np.isnan(runs.loss)].tolist() == [0.5] * 4
    assert "line 3" in runs.notes[-1]


@pytest.mark.slow
def test_the_limit_on_runs_is_the_transfer_laws(tmp_path):
    assert len(fit(write(tmp_path / "t.csv", table(seed=range(70)))).runs.loss) == 2240
    with pytest.raises(lb.InputError, match="the limit is 20,000"):
        fit(write(tmp_path / "t.csv", table(seed=range(700))))


@pytest.mark.parametrize(("column", "warns"), [("arch", True), ("wd", True), ("seed", False)])
def test_a_condition_that_varies_within_a_cell_is_named(tmp_path, column, warns):
    rows = [row | {"steps": round(1 / row["lr"]), "name": f"r{n}"} for n, row in enumerate(table(**{column: [1, 2]}))]
    found = [text for text in fit(write(tmp_path / "t.csv", rows)).warnings if "also differ" in text]
    assert len(found) == warns and all(f"differ in {column}, which" in text for text in found)
    assert not any("also differ" in text for text in fit(rows, where=f"{column}=1").warnings)


def test_one_word_among_a_parameters_numbers_is_named_by_its_line(tmp_path):
    rows = table()
    rows[0]["lr"] = "about 0.5"
    with pytest.raises(lb.InputError, match='line 2: lr is "about'):
        fit(write(tmp_path / "t.csv", rows))


def test_an_accuracy_is_maximised():
    rows = [row | {"accuracy": 3 - row["l"]} for row in table()]
    law = lb.fit_transfer_law(rows, "n", "d", "accuracy", ["lr"])
    assert law.predict(256, 100).params["lr"].value == pytest.approx(best_rate(256), rel=0.1)


def test_the_mode_decides_where_the_name_does_not_tell():
    rows = [row | {"got": 3 - row["l"]} for row in table()]
    assert any(
        "less got is taken to be better" in text for text in lb.fit_transfer_law(rows, "n", "d", "got", "lr").warnings
    )
    law = lb.fit_transfer_law(rows, "n", "d", "got", "lr", mode="max")
    assert law.predict(256, 100).params["lr"].value == pytest.approx(best_rate(256), rel=0.1)


def test_a_loss_that_marks_a_failure_is_pointed_out():
    rows = table()
    rows[4]["l"] = -1
    assert any("0 or -1" in text and "row 5" in text for text in fit(rows).warnings)


@pytest.mark.parametrize(
    ("values", "searched", "kind"),
    [
        ([1e-4, 1e-3, 1e-2], [], "log"),
        ([0, 1e-3, 1e-2, 1e-1], [], "log"),
        ([0, 0.1, 0.2, 0.3], [], "linear"),
        ([-1, 1, 3], [], "linear"),
        ([0.9, 0.99, 0.999], [Choice((0.9, 0.99, 0.999))], "complement"),
        ([0, 0.9, 0.99], [], "complement"),
        ([0.1, 0.2, 0.4], [Range(0.1, 0.5)], "linear"),
        ([0.9, 0.95, 0.99], [Range(0.8, 0.999, log=True)], "log"),
    ],
)
def test_a_parameters_scale_follows_its_range_or_its_values(values, searched, kind):
    assert choose_scale("x", np.array(values), searched).kind == kind


@pytest.mark.slow
def test_a_value_near_1_is_followed_by_its_distance_from_1(tmp_path):
    values = [1 - rate / 2 for rate in RATES]
    law = fit(table(values, lambda n: 1 - best_rate(n) / 2, lambda x: math.log(1 - x), "beta2"), "beta2")
    prediction = law.predict(4096, 100)
    found = prediction.params["beta2"]
    assert 1 - found.value == pytest.approx(best_rate(4096) / 2, rel=0.15) and found.low < found.value < found.high < 1
    law.plot(tmp_path / "t.svg", [prediction])


@pytest.mark.parametrize(("start", "slope", "value"), [(0.45, -0.05, 0), (0.15, 0.05, None)])
def test_a_share_is_predicted_neither_below_0_nor_above_1(start, slope, value):
    rows = table([n / 10 for n in range(7)], lambda n: start + slope * math.log2(n), lambda x: 10 * x, "dropout")
    prediction = fit(rows, "dropout").predict(2**19, 100)
    found = prediction.params["dropout"]
    assert found.value == value and (found.low == 0 and prediction.warnings if value == 0 else found.withheld)


def test_zeros_among_log_spaced_values_are_set_aside_unless_they_win():
    zeros = [{"n": size, "d": 100, "wd": 0, "l": 2.5} for size in SIZES]
    law = fit(table(name="wd") + zeros, "wd")
    assert law.predict(256, 100).params["wd"].value == pytest.approx(best_rate(256), rel=0.1)
    assert "the 4 runs with 0 are left out" in " ".join(law.warnings)
    found = fit(table(name="wd") + [row | {"l": 1.9} for row in zeros], "wd").predict(256, 100).params["wd"]
    assert found.value is None and found.nearest == 0 and "best in 4 of 4" in found.withheld
