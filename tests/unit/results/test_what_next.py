"""What the report says of each parameter, and the pictures of folds, changed spaces and comparisons."""

import math
import random
import shlex
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup

import latebloom as lb
from latebloom.cli.compare import compare
from latebloom.cli.housekeeping import delete
from latebloom.config.sweep_file import read_sweep
from latebloom.results.labels import distinct_labels
from latebloom.results.parameters import findings, summary
from latebloom.results.report.page import render
from latebloom.results.selection import select_winner
from latebloom.storage.events import TrialEnded
from latebloom.tracking.order import order_tags
from support.reports import add, bowl, charts, coordinates, dots, invented, lines
from support.searches import search_locally


def found_in(state):
    return {each.name: each for each in findings(state, select_winner(state))}


def test_the_range_that_did_well_is_that_of_the_best_quarter_and_is_shaded(tmp_path):
    state = invented(tmp_path, 40, 1, bowl)
    best = sorted(state.trials.values(), key=lambda trial: trial.best_value)[:10]
    rates = sorted(trial.params["lr"] for trial in best)
    found = found_in(state)
    assert found["lr"].did_well == [f"{rates[0]:.4g} to {rates[-1]:.4g} (median {rates[4]:.4g})"]
    assert found["lr"].mattered.startswith("Yes") and found["lr"].advice.startswith("Nothing shows")
    assert found["noise"].mattered.startswith("No clear effect") and found["noise"].widen is None
    assert summary(state, select_winner(state)) == [
        f"lr mattered beyond chance. The best 10 trials have {found['lr'].did_well[0]}."
    ]

    chart = charts(render(state), "parameters")[0]
    edges = [x for x, _ in coordinates(chart.find(".//g[@class='band']/path"))]
    across = [x for tooltip, (x, _) in dots(chart, "trial").items() if state.trials[tooltip[:5]] in best]
    assert (min(edges), max(edges)) == pytest.approx((min(across), max(across)), abs=0.3)


def test_a_choice_lists_its_good_values_with_their_counts(tmp_path):
    params = {"kind": {"choice": ["a", "b", "c", "d"]}, "noise": {"uniform": [0, 1]}}
    state = invented(
        tmp_path, 40, 1, lambda point, _: 9 * (point["params.kind"] != "c") + point["params.noise"], params
    )
    tried = sum(trial.params["kind"] == "c" for trial in state.trials.values())
    assert found_in(state)["kind"].did_well[0] == f"c ({min(tried, 10)} of its {tried} trials)"
    assert found_in(state)["kind"].advice == "On average, c did best."


@pytest.mark.parametrize(("optimum", "edge"), [(1e3, "upper"), (1e-7, "lower")])
def test_a_range_that_ends_too_soon_gets_the_command_that_widens_it(tmp_path, optimum, edge):
    noise = random.Random(5)
    params = {"lr": {"loguniform": [1e-4, 1]}}
    state = invented(
        tmp_path, 60, 1, lambda point, _: abs(math.log(point["params.lr"] / optimum)) + noise.random(), params
    )
    assert found_in(state)["lr"].advice.startswith("Widen it") and edge in found_in(state)["lr"].advice
    command = BeautifulSoup(render(state), "html.parser").select_one("#widening .command").text
    words = shlex.split(command)
    assert words[:3] == ["latebloom", "run", "sweep.yaml"]
    before = lb.Sweep(name="s", task="t.py:T", params=params, loop={"epochs": 1})
    wider = read_sweep(before, words[3 : words.index("--dir")])
    (dimension,) = wider.space.dimensions
    assert (dimension.distribution.low, dimension.distribution.high) == ((1e-4, 10) if edge == "upper" else (1e-5, 1))
    assert wider.search.trials > 60


def test_a_trend_towards_an_edge_is_enough_and_one_command_widens_all(tmp_path):
    params = {name: {"uniform": [1, 2]} for name in "abcd"}

    def loss(point, _):
        return -point["params.a"] - point["params.b"] + point["params.c"] + 4 * (point["params.d"] - 1.6) ** 2

    state = invented(tmp_path, 60, 1, loss, params)
    assert len(select_winner(state).warnings) < 3  # The winner itself is not at every edge.
    edges = {name: each.widen and each.widen[1] for name, each in found_in(state).items()}
    assert edges == {"a": "upper", "b": "upper", "c": "lower", "d": None}
    command = BeautifulSoup(render(state), "html.parser").select_one("#widening .command").text
    assert sorted(word[7] for word in shlex.split(command) if word.startswith("params.")) == ["a", "b", "c"]


def test_a_choice_that_is_best_only_on_average_is_not_passed_off_as_the_winners(tmp_path):
    params = {"kind": {"choice": ["steady", "touchy"]}, "x": {"uniform": [0, 1], "when": {"kind": "touchy"}}}
    state = invented(tmp_path, 80, 1, lambda point, _: 6 * abs(point.get("params.x", 0.55) - 0.5), params)
    assert found_in(state)["kind"].advice == "On average, steady did best, but the best trial has touchy."


def test_where_trials_diverge_is_said(tmp_path):
    state = invented(tmp_path, 40, 1, bowl)
    for trial in state.trials.values():
        if trial.params["lr"] > 0.05:
            add(state, TrialEnded, trial=trial.name, reason="diverged", detail="")
    highest = max(trial.params["lr"] for trial in state.trials.values() if trial.usable)
    assert found_in(state)["lr"].advice == f"Every trial above {highest:.4g} failed: leave that out, or mend the cause."


def saturating(trial):
    for epoch in range(1, 5):
        trial.report({"val/accuracy": min(1.0, round(trial.params["x"] / 0.3 * epoch / 4, 1))})


def test_a_metric_that_saturates_does_not_make_its_cause_look_useless(tmp_path):
    params = {name: {"uniform": [0, 1]} for name in "xy"}
    keys = {"metric": "val/accuracy", "loop": {"epochs": 4}, "search": {"trials": 24, "scheduler": "none"}}
    state = search_locally(tmp_path, lb.Sweep(name="s", task=saturating, params=params, **keys)).state
    assert not [warning for warning in select_winner(state).warnings if "params.x has no effect" in warning]
    assert [name for name, each in found_in(state).items() if each.importance.matters] == ["x"]


def test_the_two_that_matter_are_drawn_against_each_other_if_trials_have_both(tmp_path):
    params = {
        "kind": {"choice": ["p", "q"]},
        "first": {"uniform": [0, 1], "when": {"kind": "p"}},
        "second": {"uniform": [0, 1], "when": {"kind": "q"}},
        "third": {"uniform": [0, 1]},
    }

    def loss(point, _):
        return point.get("params.first", point.get("params.second")) + 0.4 * point["params.third"]

    state = invented(tmp_path, 120, 1, loss, params)
    assert set(list(found_in(state))[:2]) == {"first", "second"}
    (chart,) = charts(render(state), "pair")
    strongest = next(iter(found_in(state)))
    assert chart.attrib["aria-label"] == f"third {strongest}"
    drawn = {tooltip[:5]: place for tooltip, place in dots(chart, "trial").items()}
    having = [trial for trial in state.trials.values() if strongest in trial.params]
    assert sorted(drawn, key=lambda name: drawn[name][0])[-1] == max(having, key=lambda t: t.params[strongest]).name
    assert sorted(drawn, key=lambda name: drawn[name][1])[0] == max(having, key=lambda t: t.params["third"]).name


@pytest.mark.parametrize("seed", range(20))
def test_different_values_never_share_a_label(seed):
    draw = random.Random(seed)
    stem = "".join(draw.choices("ab-/", k=draw.randint(0, 120)))
    texts = {stem[:place] + draw.choice("xyz") + stem[place:] for place in draw.choices(range(len(stem) + 1), k=8)}
    values = [*sorted(texts), 1, "1", 1.0, True, None, "null", 0.99991, 0.99992, [1], "[1]"]
    labels = distinct_labels(values, 24)
    assert len(set(labels)) == len(values) and max(map(len, labels)) <= 24 + len(" #18")
    assert {"0.99991", "0.99992", "True"} <= set(labels)


def bent(trial):
    return 1 + (trial.params["x"] - 1.2) ** 2 + 0.1 * trial.params.get("fold", 0) + trial.seed % 7 / 100


def searched(folder, name="s", high=1, **search):
    sweep = lb.Sweep(name=name, task=bent, params={"x": {"uniform": [0, high]}}, search={"trials": 6, **search})
    return search_locally(folder, sweep).state


def test_each_leader_has_a_line_through_its_folds(tmp_path):
    state = searched(tmp_path, average_over={"fold": [0, 1, 2]})
    (chart,) = charts(render(state), "folds")
    winner = select_winner(state).winner
    assert {f"{run.name}: {run.best_value:.4g}" for run in winner.members} <= dots(chart, "run").keys()
    name, points = lines(chart, "curve")[-1]
    assert name == winner.name and len(points) == 3 and points[0][1] > points[1][1] > points[2][1]


def test_a_changed_space_is_told_and_each_trial_lies_in_the_range_of_its_time(tmp_path):
    assert 'id="changes"' not in render(searched(tmp_path))
    searched(tmp_path, trials=8)
    page = render(searched(tmp_path, high=3, trials=20))
    assert "After trial 8: x was {uniform: [0, 1]} and is now {uniform: [0, 3]}." in page
    (chart,) = charts(page, "changes")
    boxes = [list(zip(*coordinates(path), strict=True)) for path in chart.findall(".//g[@class='band']/path")]
    assert max(boxes[1][1]) - min(boxes[1][1]) == pytest.approx(3 * (max(boxes[0][1]) - min(boxes[0][1])), rel=0.01)
    for tooltip, (x, y) in dots(chart, "trial").items():
        across, up = boxes[int(tooltip[1:5]) > 8]
        assert min(across) < x < max(across) and min(up) <= y <= max(up)


def test_compare_writes_a_page_with_its_verdict_both_curves_and_the_paired_seeds(tmp_path, capsys):
    confirm = {"top": 1, "seeds": 4}
    states = searched(tmp_path, "<b>a", confirm=confirm), searched(tmp_path, "b", high=0.3, confirm=confirm)
    compare("<b>a", "b", str(tmp_path), by="epochs")
    *printed, last = capsys.readouterr().out.splitlines()
    assert last == f"Charts: {tmp_path}/<b>a/against-b.html"
    text = (tmp_path / "<b>a/against-b.html").read_text()
    page = BeautifulSoup(text, "html.parser")
    assert page.find(id="verdict").text in printed and page.h1.text == "<b>a against b"
    assert [name for name, _ in lines(charts(text, "race")[0], "curve")] == ["<b>a", "b"]
    (repeats,) = charts(text, "repeats")
    assert len(lines(repeats, "paired")) == 4
    means = {f"mean: {select_winner(state).finalists[0].interval.mean:.4g}" for state in states}
    assert dots(repeats, "value").keys() == means
    (tmp_path / "<b>a/.progress").touch()  # as a killed search leaves it
    delete("<b>a", str(tmp_path), yes=True, keep_mlflow=True)
    assert [folder.name for folder in tmp_path.iterdir()] == ["b"]


def lucky(trial):
    """A larger x is better on the search's seed, and worse on every other."""
    x = trial.params["x"]
    for _ in trial.epochs(model=torch.nn.Linear(1, 1)):
        trial.report({"val/loss": 10 - x if trial.name.count("-") == 0 else x + trial.seed % 7 / 100})


def test_a_former_finalist_stays_in_the_table_and_wins_if_its_reruns_are_the_best(tmp_path):
    orders = set()

    def watch(run, messages):
        selection = select_winner(run.state)
        tags = order_tags(run.state, selection)
        assert sorted(tags, key=tags.get) == [trial.name for trial in selection.ranking]
        if "t0003" in run.state.trials:
            orders.add(tuple(trial.params["x"] for trial in selection.ranking if trial.params["x"] < 3))
            assert selection.finalists or "has the best mean on fresh seeds" in selection.verdict
        return messages

    def search(values, seeds=3):
        keys = {"search": {"confirm": {"top": 2, "seeds": seeds}, "scheduler": "none"}, "keep": {"trials": 1}}
        sweep = lb.Sweep(name="s", task=lucky, params={"x": {"grid": values}}, loop={"epochs": 1}, **keys)
        search_locally(tmp_path, sweep, intercept=watch if seeds == 3 else None)
        result = lb.load("s", tmp_path)
        by_name = {trial.name: trial.params["x"] for trial in result.trials}
        return result, [by_name[finalist.trial] for finalist in result.finalists]

    assert search([1, 2])[1] == [1, 2]
    result, finalists = search([1, 2, 3, 4])
    assert finalists == [1, 2, 3, 4] and result.best.params["x"] == 1 and Path(result.best.checkpoint).is_dir()
    assert found_in(result._state)["x"].did_well[0].startswith("4 ")  # by the search's own values
    assert orders == {(1, 2)}  # While it was extended, the one that had lost on fresh seeds never came first.
    assert search([1, 2, 3, 4], seeds=4)[1] == [3, 4]  # Only the finalists of today get the fourth seed.


ODD_RANGES = [
    {"choice": [0.5, 1, math.inf]},
    {"choice": [math.nan, 1.0, 2.0]},
    {"choice": [1, 2, 10**400]},
    {"choice": [-1e308, 0, 1e308]},
    {"choice": list(range(1, 40))},
    {"choice": [f"name {n}" for n in range(70)]},
    {"choice": [None, 1, [2], {"a": 3}, True]},
    {"choice": ["only"]},
    {"int": [0, 2**62]},
    {"int": [1, 2]},
    {"loguniform": [1e-100, 1e100]},
    {"uniform": [-1e150, 1e150]},
    {"uniform": [0, 1], "step": 0.5},
    {"normal": [0, 1]},
    {"lognormal": [0, 3], "round": 1},
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("seed", range(len(ODD_RANGES)))
def test_any_space_gives_findings_and_a_page(tmp_path, seed):
    draw = random.Random(seed)
    params = {"odd": ODD_RANGES[seed], "other": draw.choice(ODD_RANGES)}

    def loss(point, _):
        value = point["params.odd"]
        return math.atan(min(value, 1e9)) if isinstance(value, int | float) and value == value else len(str(value))

    state = invented(tmp_path, 40, 1, loss, params)
    for trial in select_winner(state).ranking[-draw.randint(1, 12) :]:
        add(state, TrialEnded, trial=trial.name, reason=draw.choice(["error", "diverged"]), detail="")
    assert found_in(state).keys() == params.keys()
    assert all(0 <= each.importance.share <= 1 and each.advice for each in found_in(state).values())
    assert len(charts(render(state), "parameters")) == 2
