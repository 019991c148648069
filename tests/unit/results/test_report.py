import html
import math
import random
import re
import shlex
from itertools import pairwise
from xml.etree import ElementTree

import pytest

import latebloom as lb
from latebloom.results.importance import importances
from latebloom.results.ranking import ranked
from latebloom.results.report.page import render, write_report
from latebloom.results.report.svg import Axis
from latebloom.results.selection import searched_dimensions
from latebloom.storage.events import Evaluated, SweepOpened, TrialEnded, TrialPaused, TrialSampled
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from support.commands import run, write_sweep
from support.effort import lines_run


def invented(folder, trials, epochs, value):
    """A sweep in memory in which a trial's metric is `value(point, epoch)`."""
    params = {"lr": {"loguniform": [1e-4, 1]}, "noise": {"uniform": [0, 1]}, "shape": {"choice": [[1], [1, 2], None]}}
    sweep = lb.Sweep(name="s", task="t.py:T", params=params, loop={"epochs": epochs})
    state, draw, clock = SweepState(Store(folder)), random.Random(0), iter(range(10**9))

    def add(kind, **fields):
        state.apply(kind(time=next(clock), **fields))

    add(SweepOpened, id="x", sweep=sweep.recorded(), task={}, environment={})
    for number in range(trials):
        name, point = f"t{number:04d}", sweep.space.point(lambda d: d.distribution.at(draw.random()))
        add(TrialSampled, trial=name, point=point, origin="sampler", rerun_of=None, **sweep.configuration(point))
        for epoch in range(1, epochs + 1):
            metrics = dict.fromkeys(["val/loss", "full_train/loss"], value(point, epoch))
            add(Evaluated, trial=name, epoch=epoch, step=epoch, samples=epoch, seconds=0.1, metrics=metrics)
            if epoch == 2:
                add(TrialPaused, trial=name, detail="")
        add(TrialEnded, trial=name, reason="max_epochs", detail="it reached the horizon.")
    return state


def bowl(point, epoch):
    return (math.log10(point["params.lr"]) + 2) ** 2 + 1 / epoch


def charts(page):
    return [ElementTree.fromstring(svg) for svg in re.findall(r'<svg class="chart".*?</svg></svg>', page, re.DOTALL)]


def test_importance_finds_the_one_value_that_matters(tmp_path):
    state = invented(tmp_path, 80, 2, bowl)
    shares = importances(ranked(state), searched_dimensions(state))
    assert shares["params.lr"] > 0.7 and sum(shares.values()) == pytest.approx(1)


@pytest.mark.slow
def test_importance_agrees_with_optunas(tmp_path):
    import optuna

    def two_matter(point, epoch):
        return bowl(point, epoch) + 3 * point["params.noise"] + 0.5 * (point["params.shape"] is None)

    state, study = invented(tmp_path, 200, 1, two_matter), optuna.create_study()
    spreads = {
        "params.lr": optuna.distributions.FloatDistribution(1e-4, 1, log=True),
        "params.noise": optuna.distributions.FloatDistribution(0, 1),
        "params.shape": optuna.distributions.CategoricalDistribution(["[1]", "[1, 2]", "None"]),
    }
    for trial in state.trials.values():
        point = {**trial.point, "params.shape": str(trial.point["params.shape"])}
        study.add_trial(optuna.create_trial(params=point, distributions=spreads, value=trial.best_value))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    theirs = optuna.importance.get_param_importances(study, evaluator=evaluator)
    assert importances(ranked(state), searched_dimensions(state)) == pytest.approx(theirs, abs=0.03)


def test_equal_results_show_no_importance(tmp_path):
    state = invented(tmp_path, 20, 2, lambda *_: 1.0)
    assert importances(ranked(state), searched_dimensions(state)) == {}


def test_the_winners_curve_is_drawn_through_its_values_with_its_pause(tmp_path):
    state = invented(tmp_path, 1, 4, lambda _, epoch: 10.0**-epoch)
    curve = charts(render(state))[0]
    assert "val/loss (log)" in curve.attrib["aria-label"]
    (line,), (pause,) = curve.findall("svg/path"), curve.findall("svg/circle")
    points = [tuple(map(float, pair)) for pair in re.findall(r"[ML]([\d.]+) ([\d.]+)", line.attrib["d"])]
    drops = [after[1] - before[1] for before, after in pairwise(points)]
    assert drops == pytest.approx([drops[0]] * 3, abs=0.2) and drops[0] > 0
    assert (float(pause.attrib["cx"]), float(pause.attrib["cy"])) == points[1]


@pytest.mark.parametrize("trials", [0, 1, 12])
@pytest.mark.parametrize(
    "values", [[0.0], [math.nan], [1.0, math.inf], [-3.0, 2.0], [1e308, -1e308], [5e-324, 1e-320], [1, 1 + 1e-15]]
)
def test_any_values_make_sound_charts(tmp_path, trials, values):
    draw = random.Random(1)
    drawn = charts(render(invented(tmp_path, trials, 3, lambda *_: draw.choice(values))))
    assert bool(drawn) == bool(trials)
    assert not [text for svg in drawn for node in svg.iter() for text in node.attrib.values() if "nan" in text]


@pytest.mark.parametrize("span", [(0.9991, 0.9993), (1e-9, 1e4), (3, 40), (1.1, 1.9), (-5, 5), (100001, 100002)])
def test_ticks_are_few_distinct_and_where_they_say(span):
    axis = Axis.around("", span)
    ticks = axis.ticks(6)
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 7
    assert all(axis.low <= at <= axis.high and float(label) == pytest.approx(at) for at, label in ticks)


def test_a_report_on_2000_trials_is_small_and_takes_no_more_work_for_each(tmp_path):
    few, many = (invented(tmp_path, trials, 20, bowl) for trials in (200, 2000))
    assert write_report(many) is None
    assert lines_run(lambda: render(many)) < 10 * lines_run(lambda: render(few))
    assert (tmp_path / "report.html").stat().st_size < 1e6


def test_a_report_that_cannot_be_written_is_a_sentence(tmp_path):
    (tmp_path / "report.html").mkdir()
    assert write_report(invented(tmp_path, 1, 1, bowl)).startswith(f"cannot write {tmp_path}/report.html")


def test_the_command_writes_it_again_and_names_a_wrong_sweep(hostile):
    file = hostile.dir / hostile.name / "report.html"
    before = file.read_bytes()
    file.unlink()
    assert run("report", hostile.name, "--dir", hostile.dir, cwd=hostile.dir) == (0, f"{file}\n")
    assert file.read_bytes() == before
    status, output = run("report", "other", "--dir", hostile.dir, cwd=hostile.dir)
    assert status == 2 and 'no sweep "other"' in output


@pytest.mark.slow
@pytest.mark.parametrize("width", [650, 1300])
def test_a_browser_finds_the_answers_and_hostile_text_stays_text(hostile, page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.goto((hostile.dir / hostile.name / "report.html").as_uri())
    result = hostile.result
    assert page.inner_text("h1") == hostile.name and page.inner_text("#verdict") == result.verdict
    assert page.locator(".trials td:nth-child(2)").all_inner_texts() == [trial.name for trial in result.trials]
    assert result.best.checkpoint in page.inner_text("dl")
    words = shlex.split(page.inner_text("#command"))
    assert f"params.note={hostile.text}" in words and f"params.lr={result.best.params['lr']}" in words
    assert page.locator("#ranking .interval.c0").bounding_box()["width"] > 1
    assert "baseline <b>zero" in page.inner_text("#ranking")
    assert page.locator("#curves .curve.c0").first.bounding_box()["width"] > 200
    assert page.locator("#curves circle.hollow").count() > 0
    assert page.locator("#importance tr").count() == page.locator("#parameters .chart").count() == 2
    assert page.locator("#compute .curve").is_visible()
    assert f"ValueError: {hostile.text}" in page.inner_text("#endings")
    assert page.locator("img, script, a, b, u, h1 i").count() == 0 and page.evaluate("window.hacked") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= width and page.blocked == []


@pytest.mark.slow
def test_a_failed_search_leaves_a_report_that_says_why(tmp_path):
    write_sweep(tmp_path, params="fault: raise, fault_at: 1")
    assert run("train", "sweep.yaml", cwd=tmp_path)[0] == 1
    text = html.unescape((tmp_path / "runs/s-train/report.html").read_text())
    assert "No trial has a usable val/loss." in text and "ZeroDivisionError: the user's own mistake" in text
