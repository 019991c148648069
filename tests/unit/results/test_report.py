import html
import math
import os
import pickle
import random
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from xml.etree import ElementTree

import matplotlib
import pytest
from bs4 import BeautifulSoup

from latebloom.results.report.axis import Axis
from latebloom.results.report.page import render, write_report
from latebloom.storage.events import (
    BaselinesScored,
    TrialEnded,
    TrialSampled,
)
from support.commands import run, write_sweep
from support.effort import lines_run
from support.reports import PARAMS, add, bowl, charts, dots, in_turn, invented, lines, plot_area, texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def test_the_winners_curve_is_drawn_through_its_values_with_its_pause(tmp_path):
    state = invented(tmp_path, 1, 4, lambda _, epoch: 10.0**-epoch)
    chart = charts(render(state), "curves")[0]
    assert "val/loss (log)" in chart.attrib["aria-label"] and "val/loss (log)" in texts(chart)
    ((tooltip, points),) = lines(chart, "curve")
    assert tooltip == "t0000"
    drops = [after[1] - before[1] for before, after in pairwise(points)]
    assert drops == pytest.approx([drops[0]] * 3, abs=0.2) and drops[0] > 0
    assert dots(chart, "pause") == {"t0000 paused at epoch 2": pytest.approx(points[1], abs=0.2)}
    label_heights = {text.text: float(text.attrib["y"]) for text in chart.iter("text")}
    assert label_heights["0.01"] == pytest.approx(points[1][1], abs=6)


def test_a_missing_value_leaves_a_gap_and_a_lone_value_shows(tmp_path):
    chart = charts(render(invented(tmp_path, 1, 4, in_turn(3.0, 2.0, math.nan, 1.0))), "curves")[0]
    (_, before), (_, after) = lines(chart, "curve")
    assert len(set(before)) == 2
    assert len(after) == 2 and after[0] == after[1]
    assert "stroke-linecap: round" in chart.find(".//g[@class='curve']").attrib["style"]


def test_curves_have_the_legends_colours_and_the_winner_is_on_top(tmp_path):
    page = render(invented(tmp_path, 7, 1, in_turn(7, 6, 5, 4, 3, 2, 1)))
    legend = {name: colour for colour, name in re.findall(r'<i style="color: (#\w+)"></i>(\w+)', page)}
    assert list(legend) == ["t0006", "t0005", "t0004", "t0003", "t0002", "others"]
    assert len(set(legend.values())) == 6
    chart = charts(page, "curves")[0]
    for group in chart.findall(".//g[@class='curve']"):
        assert f"stroke: {legend[group.findtext('g/title')]}" in group.attrib["style"]
    assert f"stroke: {legend['others']}" in chart.find(".//g[@class='other']").attrib["style"]
    assert lines(chart, "curve")[-1][0] == "t0006"


def test_a_baseline_is_a_level_line_at_its_value(tmp_path):
    state = invented(tmp_path, 1, 3, in_turn(3.0, 2.0, 1.0))
    add(state, BaselinesScored, trial="t0000", metrics={"baseline/mean/val/loss": 2.0})
    page = render(state)
    chart = charts(page, "curves")[0]
    ((tooltip, (left, right)),) = lines(chart, "baseline")
    ((_, curve),) = lines(chart, "curve")
    assert tooltip == "baseline mean" and left[1] == right[1] == curve[1][1]
    assert set(dots(charts(page, "ranking")[0], "value")) == {"t0000: 1", "baseline mean: 2"}


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_outliers_and_failures_sit_at_the_worse_edge_and_flatten_nothing(tmp_path, mode, sign):
    values = [sign * value for value in (*range(10, 22), 1e9, 15)]
    state = invented(tmp_path, 14, 1, in_turn(*values), {"lr": PARAMS["lr"]}, mode=mode)
    add(state, TrialEnded, trial="t0013", reason="error", detail="it raised.")
    chart = charts(render(state), "parameters")[0]
    top, bottom = plot_area(chart)
    worse_edge = top if mode == "min" else bottom
    heights = {tooltip[:5]: y for tooltip, (_, y) in dots(chart, "trial").items()}
    assert abs(heights["t0000"] - heights["t0011"]) > 0.8 * (bottom - top)
    assert heights["t0012"] == pytest.approx(worse_edge, abs=4)
    assert dots(chart, "failed")["t0013: error"][1] == pytest.approx(worse_edge, abs=4)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_progress_marks_each_change_of_leader_among_trials_that_can_win(tmp_path, mode, sign):
    values = [sign * value for value in (5, 4, 6, 4, 1, 1, 3, math.nan)]
    state = invented(tmp_path, 4, 2, in_turn(*values), mode=mode)
    add(state, TrialEnded, trial="t0002", reason="diverged", detail="")
    (chart,) = charts(render(state), "compute")
    assert list(dots(chart, "lead")) == [
        f"t0000 takes the lead with {5 * sign}",
        f"t0003 takes the lead with {3 * sign}",
    ]
    ((_, steps),) = lines(chart, "curve")
    assert len({y for _, y in steps}) == 3


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("$a^$", "$a^$"),
        (r"\$\b{", r"\$\b{"),
        ("</svg>&", "</svg>&"),
        ('"><b>', '"><b>'),
        ("a\x00\x1b\nb", "a   b"),
        ("学習率🙂", "学習率🙂"),
        ("x" * 300, "xxxxxx"),
    ],
    ids=["dollars", "backslashes", "closing tag", "attribute", "control", "CJK", "long"],
)
def test_a_users_text_stays_text(tmp_path, caplog, text, shown):
    params = {"word": {"choice": [text, "plain"]}}
    state = invented(tmp_path, 4, 1, in_turn(1, 2, 3, 4), params, metrics=[f"val/{text}"])
    add(state, BaselinesScored, trial="t0000", metrics={f"baseline/{text}/val/{text}": 2.0})
    page = render(state)
    drawn = charts(page)
    assert len(drawn) == 4 and "<b>" not in page
    for chart in drawn:
        assert any(shown in each for each in texts(chart))
        assert max(map(len, texts(chart))) < 60
    assert any(shown in tooltip for tooltip in dots(charts(page, "parameters")[0], "trial"))
    assert caplog.records == []


@pytest.mark.parametrize("trials", [0, 1, 7])
@pytest.mark.parametrize(
    "values",
    [
        [0.0],
        [math.nan],
        [1.0, math.inf],
        [-3.0, 2.0],
        [1e308, -1e308],
        [5e-324, 1e-320],
        [1, 1 + 1e-15],
        [1e-149, 9e149],
        [-9e149, 9e149],
        [1e-140, 2e-140],
        [1e-3, 1, 1, 1, 1, 0, -1e100],
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_values_make_sound_charts(tmp_path, trials, values):
    draw = random.Random(1)
    state = invented(tmp_path, trials, 3, lambda *_: draw.choice(values), {"lr": PARAMS["lr"]}, ["val/loss"])
    drawn = charts(render(state))
    assert bool(drawn) == (trials > 0 and not math.isnan(values[0]))
    for chart in drawn:
        assert not re.search(r"\b(nan|inf)\b", " ".join(texts(chart)))
        for node in chart.iter():
            assert not re.search("nan|inf", " ".join(node.get(name, "") for name in ("x", "y", "d")))


@pytest.mark.parametrize(
    "span", [(0.9991, 0.9993), (1e-9, 1e4), (3, 40), (1.1, 1.9), (-5, 5), (100001, 100002), (1e-149, 9e149)]
)
def test_ticks_are_few_distinct_and_where_they_say(span):
    axis = Axis.around("", span)
    ticks = axis.ticks(6)
    assert 2 <= len(set(ticks.values())) == len(ticks) <= 7
    for position, label in ticks.items():
        assert axis.low <= position <= axis.high
        assert float(label) == pytest.approx(position, abs=0)


def test_ids_are_unique_and_each_chart_refers_only_to_its_own(tmp_path):
    page = render(invented(tmp_path, 7, 3, bowl))
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    for chart in charts(page):
        source = ElementTree.tostring(chart, encoding="unicode")
        targets = re.findall(r'(?:href="|url\()([^")]*)', source)
        assert targets and set(targets) <= {f"#{node.get('id')}" for node in chart.iter()}
    assert page.count("<style") == 1 and "<script" not in page and "http://" not in page


def test_matplotlibs_settings_have_no_effect_and_are_left_as_they_were(tmp_path):
    state = invented(tmp_path, 2, 2, bowl)
    expected = render(state)
    theirs = {"text.usetex": True, "svg.fonttype": "path", "font.size": 30, "axes.facecolor": "black", "svg.id": "x"}
    with matplotlib.rc_context(theirs):
        before = matplotlib.rcParams.copy()
        assert render(state) == expected
        changed = [key for key in before if key != "backend" and matplotlib.rcParams[key] != before[key]]
        assert changed == []


@pytest.mark.slow
def test_another_process_renders_the_same_bytes_and_has_nothing_left_to_import(tmp_path):
    state = invented(tmp_path, 12, 3, bowl)
    (tmp_path / "state.pickle").write_bytes(pickle.dumps(state))
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.family: serif\n")
    script = """
import pathlib, pickle, sys
from latebloom.results.report import page
state = pickle.loads(pathlib.Path("state.pickle").read_bytes())
loaded = set(sys.modules)
assert page.write_report(state) is None
assert set(sys.modules) == loaded, set(sys.modules) - loaded
assert not {"matplotlib.pyplot", "optuna"} & loaded
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert (tmp_path / "report.html").read_bytes() == render(state).encode()


@pytest.mark.slow
def test_a_report_on_2000_trials_takes_no_more_work_for_each(tmp_path):
    few = invented(tmp_path, 200, 20, bowl)
    many = invented(tmp_path, 2000, 20, bowl)
    assert lines_run(lambda: render(many)) < 5 * lines_run(lambda: render(few))


@pytest.mark.slow
def test_a_report_on_2000_trials_with_many_parameters_and_metrics_is_under_a_megabyte(tmp_path):
    params = PARAMS | {f"extra{number}": {"uniform": [0, 1]} for number in range(9)}
    metrics = [f"{phase}/{name}" for name in ("loss", "error", "margin") for phase in ("val", "full_train")]
    assert write_report(invented(tmp_path, 2000, 20, bowl, params, metrics)) is None
    assert (tmp_path / "report.html").stat().st_size < 1e6


def test_a_report_that_cannot_be_written_is_a_sentence(tmp_path):
    (tmp_path / "report.html").mkdir()
    assert write_report(invented(tmp_path, 1, 1, bowl)).startswith(f"cannot write {tmp_path}/report.html")


@pytest.mark.slow
def test_the_command_writes_it_again_and_names_a_wrong_sweep(hostile):
    file = hostile.dir / hostile.name / "report.html"
    before = file.read_bytes()
    file.unlink()
    assert run("report", hostile.name, "--dir", hostile.dir, cwd=hostile.dir) == (0, f"{file}\n")
    assert file.read_bytes() == before
    status, output = run("report", "other", "--dir", hostile.dir, cwd=hostile.dir)
    assert status == 2 and 'no sweep "other"' in output


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_a_browser_finds_the_answers_and_hostile_text_stays_text(hostile, page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.goto((hostile.dir / hostile.name / "report.html").as_uri())
    result = hostile.result
    assert page.inner_text("h1") == hostile.name and page.inner_text("#verdict") == result.verdict
    assert page.locator(".trials td:nth-child(2)").all_inner_texts() == [trial.name for trial in result.trials]
    assert result.best.checkpoint in page.inner_text("#winner")
    words = shlex.split(page.inner_text("#command"))
    assert f"params.note={hostile.text}" in words and f"params.lr={result.best.params['lr']}" in words
    assert page.locator("#ranking .interval").last.bounding_box()["width"] > 1
    assert "baseline <b>zero" in page.inner_text("#ranking")
    assert page.locator("#curves .chart").first.locator(".curve").last.bounding_box()["width"] > 200
    assert page.locator("#curves .pause").last.bounding_box()["width"] > 5
    sizes = "texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    assert min(page.locator(".chart text").evaluate_all(sizes)) >= 11
    assert page.locator(".parameter").count() == page.locator("#parameters .chart").count() == 2
    assert page.locator("#compute .curve").is_visible()
    assert f"ValueError: {hostile.text}" in page.inner_text("#errors")
    assert (
        page.locator("img, script, a, :not(.key) > b, u, h1 i").count() == 0 and page.evaluate("window.hacked") is None
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= width and page.blocked == []


@pytest.mark.slow
def test_a_failed_search_leaves_a_report_that_says_why(tmp_path):
    write_sweep(tmp_path, params="fault: raise, fault_at: 1")
    assert run("train", "sweep.yaml", cwd=tmp_path)[0] == 1
    text = html.unescape((tmp_path / "runs/s-train/report.html").read_text())
    assert "No trial has a usable val/loss." in text and "ZeroDivisionError: the user's own mistake" in text


def test_values_without_bounds_fill_their_charts_and_are_ranked_by_importance(tmp_path):
    params = {
        "lr": {"lognormal": [-5, 2]},
        "shift": {"normal": [0, 1], "round": 0.5},
        "width": {"loguniform": [1, 64], "round": 8},
        "mix": {"uniform": [0, 1], "beta": [2, 2]},
    }
    state = invented(tmp_path, 60, 2, bowl, params)
    drawn = charts(render(state), "parameters")[-len(params) :]
    for chart in drawn:
        across = [x for x, _ in dots(chart, "trial").values()]
        assert max(across) - min(across) > 0.7 * float(chart.find(".//clipPath/rect").attrib["width"])
    assert len(drawn) == len(params)
    assert re.findall(r'"parameter matters">\s*<h3>(\w+)', render(state)) == ["lr"]


def test_every_value_of_a_choice_is_named_at_its_own_dots(tmp_path):
    names = [f"organisation/a-rather-long-family-of-models-size-{size}-uncased-and-distilled-v2" for size in "abcdefg"]
    params = {"model": {"choice": names}}
    state = invented(tmp_path, 40, 1, lambda point, _: 1.0 + names.index(point["params.model"]), params)
    (chart,) = charts(render(state), "parameters")
    labels = {text.text: float(text.attrib["y"]) for text in chart.iter("text") if "size-" in (text.text or "")}
    assert len(labels) == len(names)
    for tooltip, (_, height) in dots(chart, "trial").items():
        above = max((label for label in labels if labels[label] < height), key=labels.get)
        assert re.search(r"size-\w", above)[0] in state.trials[tooltip[:5]].params["model"]


def test_two_choices_with_long_names_are_drawn_against_each_other_with_a_key(tmp_path):
    params = {key: {"choice": [f"{key} with a very long name, number {n}" for n in range(5)]} for key in ("a", "bb")}
    state = invented(tmp_path, 60, 1, lambda point, _: 1.0 + sum(int(each[-1]) for each in point.values()), params)
    page = render(state)
    (chart,) = charts(page, "pair")
    key = re.findall("<li>(.*?)</li>", page.partition('id="pair"')[2].partition("</section>")[0])
    assert key == params["a"]["choice"] and set(params["bb"]["choice"]) <= set(texts(chart))
    ticks = {text.text: float(text.attrib["x"]) for text in chart.iter("text") if (text.text or "").isdigit()}
    for tooltip, (across, _) in dots(chart, "trial").items():
        nearest = min(ticks, key=lambda tick: abs(ticks[tick] - across))
        assert key[int(nearest) - 1] == state.trials[tooltip[:5]].params["a"]


def test_an_accuracy_is_never_on_a_log_axis_and_a_loss_may_be(tmp_path):
    def wide(point, epoch):
        return point["params.lr"] ** 0.5 * epoch / 3

    accuracy = charts(render(invented(tmp_path, 12, 3, wide, metrics=["val/accuracy"], mode="max")))
    assert not [text for chart in accuracy for text in texts(chart) if re.search("accuracy.*log", text or "")]
    loss = charts(render(invented(tmp_path, 12, 3, wide, metrics=["val/loss"])))
    assert all(any(re.search("loss.*log", text or "") for text in texts(chart)) for chart in loss[1:3])


def test_errors_that_differ_in_a_number_are_one_and_each_names_its_trials_reruns_too(tmp_path):
    state = invented(tmp_path, 14, 1, bowl)
    add(state, TrialSampled, trial="t0013-s1", point={}, params={}, loop={}, origin="confirm", rerun_of="t0013")
    for number in range(11):
        add(state, TrialEnded, trial=f"t{number:04d}", reason="error", detail=f"cannot allocate {number}.5 GiB")
    traceback = 'Traceback\n  File "task.py", line 3\nKeyError: rare'
    add(state, TrialEnded, trial="t0011", reason="error", detail="KeyError: rare", traceback=traceback)
    add(state, TrialEnded, trial="t0013-s1", reason="error", detail="OSError: only on a fresh seed")
    common, rare, rerun = (each.text for each in BeautifulSoup(render(state), "html.parser").select(".error"))
    assert re.findall(r"t\d{4}", common.partition("'s ")[0])[:11] == [f"t{number:04d}" for number in range(11)]
    assert "t0011's traceback" in rare and traceback in rare
    assert "t0013-s1: OSError: only on a fresh seed" in rerun
