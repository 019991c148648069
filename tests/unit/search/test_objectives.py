"""`objectives`, `constraints` and `lb.Skip`, against answers found by brute force."""

import itertools
import random

import pytest
import torch
from torch import nn

import latebloom as lb
from latebloom.results.front import undominated
from latebloom.results.leaderboard import as_data
from latebloom.schedulers.front import NearFront
from latebloom.search import planner
from latebloom.search.dry_run import dry_run
from latebloom.search.trying import try_a_possible_point
from support.file_searches import forget_modules
from support.own_code import own_sweep, search_function
from support.searches import search_locally, sweep_of
from support.tasks import Line


@pytest.fixture(autouse=True)
def own_modules(tmp_path):
    yield
    forget_modules(tmp_path)


def brute_force(rows):
    def dominates(one, other):
        return one != other and all(a <= b for a, b in zip(one, other, strict=True))

    return {key for key, row in rows.items() if not any(dominates(other, row) for other in rows.values())}


@pytest.mark.parametrize("width", [2, 3, 4])
def test_the_front_of_random_rows_with_ties(width):
    draw = random.Random(width)
    for count in (1, 5, 60):
        rows = [tuple(draw.randrange(6) for _ in range(width)) for _ in range(count)]
        assert set(undominated(rows)) == brute_force(dict(enumerate(rows)))


def test_no_undominated_trial_is_left_waiting_even_after_failures():
    draw = random.Random(0)
    near = NearFront(0.01, has_others=True)
    rows = {f"t{number}": (draw.random(), draw.randrange(8)) for number in range(60)}
    for name, row in rows.items():
        near.observe(name, 1, row, 0.0)
        near.wait(name)
    for name in brute_force(rows):
        near.wake(name)
        near.fail(name)
        del rows[name]
    due = set()
    while name := near.next_due():
        near.wake(name)
        due.add(name)
    assert due == brute_force(rows)


TRADE_OFF = """
import torch

def accuracy(width, rate, epoch):
    return (1 - 1 / width - abs(rate - 2) / 20 - 0.4 * (width == 8)) * epoch / (epoch + 1)

def train(trial):
    width, rate = trial.params.width, trial.params.rate
    model = torch.nn.Linear(width, 1, bias=False)
    for epoch in trial.epochs(model=model):
        latency = width + (trial.seed > 0) * (width == 4)
        trial.report({"val/accuracy": accuracy(width, rate, epoch), "val/latency_ms": latency})
"""
GRID = {"width": {"grid": [16, 8, 4, 2]}, "rate": {"grid": [1, 2, 4]}}


@pytest.mark.parametrize("scheduler", ["promote", pytest.param("asha", marks=pytest.mark.slow)])
def test_a_paused_search_finds_the_front_of_a_full_one(tmp_path, scheduler):
    objectives = {"parameters": "min", "val/accuracy": "max"}
    search = {"scheduler": scheduler, "confirm": {"top": 2, "seeds": 2}}
    result = search_function(tmp_path, TRADE_OFF, GRID, 8, objectives=objectives, search=search, keep={"trials": 1})
    namespace = {}
    exec(TRADE_OFF, namespace)
    rows = {
        (width, rate): (width, -namespace["accuracy"](width, rate, 8))
        for width, rate in itertools.product(GRID["width"]["grid"], GRID["rate"]["grid"])
    }

    found = {
        (trial.params["width"], trial.params["rate"]): (trial.metrics["parameters"], -trial.best_value)
        for trial in result.front
    }
    assert found == {key: rows[key] for key in brute_force(rows)}
    assert sum(trial.epochs for trial in result.trials) < 12 * 8
    assert [trial.load_model().in_features for trial in result.front] == [16, 4, 2]
    assert [finalist.trial for finalist in result.finalists] == [result.front[0].name, result.front[-1].name]
    assert "has 3 trials" in result.verdict
    data = as_data(result._state, result._selection)["front"]
    assert data[-1]["confirmed"]["val/accuracy"]["mean"] == pytest.approx(result.front[-1].best_value)


@pytest.mark.slow
def test_a_constraint_picks_the_best_that_meets_it_on_fresh_seeds_too(tmp_path):
    keys = {"metric": "val/accuracy", "constraints": {"val/latency_ms": {"max": 4}}}
    result = search_function(tmp_path, TRADE_OFF, GRID, 8, search={"scheduler": "promote"}, **keys)
    assert (result.best.params, result.best.epochs) == ({"width": 4, "rate": 2}, 8)
    assert all(trial.best_value is None for trial in result.trials if trial.params["width"] > 4)

    search = {"scheduler": "promote", "confirm": {"top": 4, "seeds": 2}}
    result = search_function(tmp_path, TRADE_OFF, GRID, 8, search=search, **keys)
    assert result.best.params == {"width": 2, "rate": 2}
    assert "broke a constraint or was skipped on 2 of 2 seeds" in result.verdict


def test_a_trial_that_meets_a_constraint_only_late_is_not_left_behind(tmp_path):
    code = """
    def train(trial):
        x = trial.params.x
        for epoch in trial.epochs(state={}):
            trial.report({"val/loss": x + 1 / epoch, "val/recall": epoch / 16 if x == 1 else float(x > 0)})
    """
    keys = {"search": {"scheduler": "promote"}, "constraints": {"val/recall": {"min": 0.9}}}
    result = search_function(tmp_path, code, {"x": {"grid": list(range(8, -1, -1))}}, 16, **keys)

    assert (result.best.params["x"], result.best.best_epoch) == (1, 16)


class Sized(Line):
    def model(self, hp):
        if hp.width == 3:
            raise lb.Skip("3 is odd")
        return nn.Sequential(nn.Linear(4, hp.width), nn.Linear(hp.width, 1))


def test_a_model_that_is_too_large_is_not_trained_and_the_best_checkpoint_meets_the_constraints(tmp_path):
    constraints = {"parameters": {"max": 30}, "val/loss": {"min": 5}}
    params = {"lr": 0.05, "width": {"grid": [2, 3, 16]}}
    sweep = sweep_of(
        params, 15, Sized, constraints=constraints, tracking={"model": False}, search={"scheduler": "none"}
    )
    search_locally(tmp_path, sweep)
    result = lb.load("s", tmp_path)
    best, large, odd = result.trials

    assert (large.reason, large.epochs, odd.reason, odd.detail) == ("infeasible", 0, "skipped", "3 is odd")
    losses = [row["val/loss"] for row in best.history]
    assert min(losses) < 5
    assert best.best_value == min(loss for loss in losses if loss >= 5)
    inputs, targets = Sized().splits["val"].tensors
    with torch.no_grad():
        assert (best.load_model()(inputs)[:, 0] - targets).square().mean().item() == pytest.approx(best.best_value)
    assert not [warning for warning in result.warnings if "error" in warning]
    tried, note = try_a_possible_point(sweep, lambda point: dry_run(sweep, None, point))
    assert tried.parameters in (13, 97) and "3 is odd" in note


SKIPPING = """
import latebloom as lb

def train(trial):
    if trial.params.x < trial.params.least:
        raise lb.Skip("too small")
    return trial.params.x
"""


def test_skipped_configurations_do_not_count_also_after_a_resume(tmp_path):
    params = {"x": {"uniform": [0, 1]}, "least": 0.6}
    for trials in (3, 3, 5):
        result = search_function(tmp_path, SKIPPING, params, search={"trials": trials})
        assert sum(trial.reason != "skipped" for trial in result.trials) == trials < len(result.trials)
    assert result.best.best_value >= 0.6


def test_a_search_that_skips_everything_ends_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_SKIPS", 5)
    with pytest.raises(RuntimeError, match=r"every one was skipped, such as t0001 \(too small\)"):
        search_function(tmp_path, SKIPPING, {"x": {"uniform": [0, 1]}, "least": 2}, search={"trials": 3})
    assert len(lb.load("s", tmp_path / "runs").trials) == 5


def test_constraints_that_nothing_meets_or_reports_give_no_winner(tmp_path):
    code = "def train(trial):\n    return {'val/loss': 1, 'ms': trial.params.x}"
    params = {"x": {"grid": [9, 7]}}
    with pytest.raises(RuntimeError, match="In t0002, ms is 7 and must be at most 5"):
        search_function(tmp_path, code, params, constraints={"ms": {"max": 5}})
    with pytest.raises(lb.InputError, match=r"constraints.ms.max was 5"):
        search_function(tmp_path, code, params, constraints={"ms": {"max": 8}})
    with pytest.raises(lb.InputError, match=r'"mss" is not reported.*Did you mean "ms"'):
        search_function(tmp_path, code, params, name="typo", constraints={"mss": {"max": 5}})


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"objectives": {"val/loss": "low", "parameters": "min"}}, "objectives.val/loss"),
        ({"objectives": {"val/loss": "min", "parameters": "min"}, "metric": "val/f1"}, "in place of metric"),
        ({"objectives": {"val/loss": "min", "test/loss": "min"}}, "test split"),
        ({"constraints": {"parameters": {}}}, "min, max or both"),
        ({"constraints": {"parameters": {"min": 3, "max": 2}}}, "Swap"),
        ({"constraints": {"parameters": {"most": 3}}}, "unknown key"),
    ],
)
def test_bad_criteria_are_refused(keys, problem):
    with pytest.raises(lb.InputError, match=problem):
        own_sweep("task.py:Task", epochs=2, **keys)
