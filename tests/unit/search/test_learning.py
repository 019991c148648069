"""`search.learn_from`: a sweep starts from what others found, and ranks only its own results."""

import itertools
import json
import math
import shutil
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.samplers.base import TrialHistory
from latebloom.search.learning import checked_learning, earlier_sweeps, read_earlier
from latebloom.search.points import PointSource
from latebloom.storage import events
from latebloom.storage.record_files import write_record_file
from latebloom.storage.state import SweepState, read_state
from latebloom.storage.store import Store
from support.searches import search_locally
from support.tasks import Line

LR = {"loguniform": [1e-5, 1.0]}
RATES = [10 ** (-n / 4) for n in range(21)]


def sweep_with(params, name="new", goal=None, **search):
    search = {"trials": 12, "learn_from": "old", **search}
    return lb.Sweep(name=name, task="t.py:T", params=params, loop={"epochs": 1}, search=search, **(goal or {}))


def record(dir, params, trials, name="old", **keys):
    """Stores a finished sweep. A trial is its searched values and either its metrics or the reason for having none."""
    sweep = sweep_with(params, name, learn_from=[], **keys)
    task, environment = events.RecordedTask(), events.Environment()
    log = [events.SweepOpened(id=name, sweep=sweep.recorded(), task=task, environment=environment)]
    for number, (values, result) in enumerate(trials, 1):
        trial = f"t{number:04d}"
        point = {f"params.{key}": value for key, value in values.items()}
        configuration = sweep.configuration(point)
        log.append(events.TrialSampled(trial=trial, point=point, origin="sampler", rerun_of=None, **configuration))
        if isinstance(result, dict):
            log.append(events.Evaluated(trial=trial, epoch=1, step=1, samples=1, seconds=1, metrics=result))
            result = ["max_epochs", "pruned"][number % 2]
        log.append(events.TrialEnded(trial=trial, reason=result, detail=""))
    write_record_file(Store(dir) / name, 1, [events.encode_event(event) for event in log])


def loss(lr, best=1e-3):
    return {"val/loss": abs(math.log10(lr / best) + 0.01)}


def record_rates(dir, name="old", best=1e-3, **fixed):
    record(dir, {"lr": LR, **fixed}, [({"lr": lr}, loss(lr, best)) for lr in RATES], name)


def draw(dir, sweep, tried=()):
    """(point, origin) for a whole search, after those of an earlier run."""
    state = SweepState(Store(dir) / sweep.name)
    for event in read_earlier(sweep, state):
        state.apply(events.decode_event(json.loads(events.encode_event(event))))
    source, tried = PointSource(sweep, earlier_sweeps(sweep, state)), list(tried)
    for point, origin in tried:
        source.register(point, origin)
    while source.left and (sampled := source.next([TrialHistory(point) for point, _ in tried])):
        source.register(*sampled)
        tried.append(sampled)
    return tried


def openings(dir, sweep, *names):
    points = [point for point, origin in draw(dir, sweep) if origin == "earlier"]
    return [tuple(point.get(f"params.{name}") for name in names) for point in points]


@pytest.mark.parametrize("sampler", ["random", "sobol", "tpe"])
def test_the_best_few_that_differ_come_after_search_first_and_count_as_trials(tmp_path, sampler):
    record_rates(tmp_path)
    tried = draw(tmp_path, sweep_with({"lr": LR}, sampler=sampler, first=[{"lr": 0.5}]))
    assert [origin for _, origin in tried[:3]] == ["first", "earlier", "earlier"] and len(tried) == 12
    rates = [math.log10(point["params.lr"]) for point, origin in tried if origin == "earlier"]
    assert rates[0] == pytest.approx(-3) and all(abs(rate + 3) <= 1 for rate in rates)
    assert all(abs(a - b) > 0.49 for a, b in itertools.combinations(rates, 2))


def test_each_of_several_sweeps_has_its_turn_whatever_its_scale_and_place(tmp_path, monkeypatch):
    record_rates(tmp_path / "runs")
    trials = [({"lr": lr}, {"val/score": -1000 * loss(lr, 0.1)["val/loss"]}) for lr in RATES]
    record(tmp_path / "elsewhere", {"lr": LR}, trials, "2", goal={"metric": "val/score", "mode": "max"})
    monkeypatch.chdir(tmp_path)
    for path in ("elsewhere/2/", f"file://{tmp_path}/elsewhere/2"):
        sweep = sweep_with({"lr": LR}, learn_from=["old", path, "old"])
        assert openings("runs", sweep, "lr")[:2] == [(pytest.approx(1e-3),), (pytest.approx(0.1),)]
    assert "ranked by val/score, as it has no val/loss" in checked_learning(sweep, "runs")[1]
    assert openings("elsewhere", sweep_with({"lr": LR}, learn_from=2), "lr")[0] == (pytest.approx(0.1),)


def test_earlier_trials_are_ranked_by_the_new_metric_and_mode_if_they_have_it(tmp_path):
    record(tmp_path, {"lr": LR}, [({"lr": lr}, {**loss(lr), "val/f1": lr}) for lr in RATES])
    assert openings(tmp_path, sweep_with({"lr": LR}, goal={"metric": "val/f1"}), "lr")[0] == (1.0,)
    assert openings(tmp_path, sweep_with({"lr": LR}, goal={"mode": "max"}), "lr")[0] == (1.0,)


def test_earlier_trials_are_ranked_by_the_new_constraints_and_objectives(tmp_path):
    record(tmp_path, {"lr": LR}, [({"lr": lr}, {**loss(lr), "val/ms": 1 / lr}) for lr in RATES])

    def rates(**goal):
        return [lr for (lr,) in openings(tmp_path, sweep_with({"lr": LR}, goal=goal), "lr")]

    assert rates(constraints={"val/ms": {"max": 11}}) == pytest.approx([0.1, RATES[2], 1.0])
    assert rates(constraints={"val/ms": {"max": 0.5}})[0] == 1.0  # None meets it, and this comes nearest.
    assert sorted(rates(objectives={"val/loss": "min", "val/ms": "min"})[:2]) == pytest.approx([1e-3, 1.0])


@pytest.mark.parametrize(
    ("lr", "nearest"),
    [
        ({"loguniform": [1e-2, 1]}, 1e-2),
        ({"uniform": [0.0002, 0.01], "step": 0.0007}, 0.0009),
        ({"choice": [1e-4, 3e-3, 1]}, 3e-3),
        ({"int": [1, 5]}, 1),
    ],
    ids=str,
)
def test_a_value_moves_to_the_nearest_that_the_space_has(tmp_path, lr, nearest):
    record_rates(tmp_path)
    sweep = sweep_with({"lr": lr}, sampler="tpe")
    assert repr(openings(tmp_path, sweep, "lr")[0]) == repr((nearest,))
    assert "moved to the nearest params.lr" in checked_learning(sweep, str(tmp_path))[0]


def test_the_best_trial_keeps_what_was_fixed_and_the_others_explore_it(tmp_path):
    record_rates(tmp_path, net={"sizes": [8, 0.25]}, gone=1)
    sweep = sweep_with({"lr": LR, "net": {"sizes": [8, {"uniform": [0, 1]}]}, "new": {"uniform": [0, 1]}})
    best, *others = openings(tmp_path, sweep, "net.sizes.1", "new")
    assert best[0] == 0.25 and others and all(size != 0.25 and new != best[1] for size, new in others)
    assert "did not vary params.net.sizes.1, params.new" in checked_learning(sweep, str(tmp_path))[0]


@pytest.mark.parametrize("kind", ["adam", {"choice": ["adam", "lion"]}], ids=str)
def test_trials_of_an_option_that_was_dropped_are_left_out(tmp_path, kind):
    trials = [({"kind": "sgd", "lr": lr}, loss(lr, 0.1)) for lr in RATES]
    trials += [({"kind": "adam", "lr": lr}, {"val/loss": 5 + loss(lr)["val/loss"]}) for lr in RATES]
    record(tmp_path, {"kind": {"choice": ["sgd", "adam"]}, "lr": LR}, trials)
    rates = openings(tmp_path, sweep_with({"kind": kind, "lr": LR}), "lr")
    assert len(rates) > 1 and all(1e-4 <= lr <= 1e-2 for (lr,) in rates)


def test_a_divergence_counts_as_worst_and_an_error_as_nothing(tmp_path):
    record(tmp_path, {"lr": LR}, [({"lr": 1.0}, "diverged"), ({"lr": 0.1}, "error"), ({"lr": 0.01}, loss(0.01))])
    (learnt,) = read_earlier(sweep_with({"lr": LR}), SweepState(Store(tmp_path) / "new"))
    assert (learnt.points, learnt.ranks) == ([{"params.lr": 0.01}, {"params.lr": 1.0}], [0, 1])


def test_a_grid_starts_at_the_best_and_still_has_each_cell_once(tmp_path):
    record_rates(tmp_path)
    grid = {"lr": {"choice": [1.0, 0.1, 0.002, 1e-5]}, "b": {"choice": [1, 2, 3]}}
    cells = [tuple(point.values()) for point, _ in draw(tmp_path, sweep_with(grid, sampler="grid", trials=None))]
    assert cells[0][0] == 0.002 and sorted(cells) == sorted(itertools.product([1.0, 0.1, 0.002, 1e-5], [1, 2, 3]))


def test_earlier_favourites_crowd_out_no_cell_of_a_grid_beside_a_range(tmp_path):
    params = {"lr": LR, "b": {"grid": list(range(9))}}
    record(tmp_path, params, [({"lr": lr, "b": 4}, loss(lr)) for lr in RATES] + [({"lr": 1.0, "b": 0}, loss(1))])
    assert sorted(point["params.b"] for point, _ in draw(tmp_path, sweep_with(params, trials=None))) == list(range(9))


def test_a_resume_repeats_no_opening(tmp_path):
    record_rates(tmp_path)
    sweep = sweep_with({"lr": LR, "new": {"uniform": [0, 1]}})
    whole = draw(tmp_path, sweep)
    assert all(draw(tmp_path, sweep, whole[:done]) == whole for done in range(6))


@pytest.mark.parametrize("version", [1, 2])
def test_older_record_formats_teach(tmp_path, version):
    sample = Path(__file__).parents[2] / f"samples/record_v{version}"
    state = read_state(Store(sample.parent), sample.name)
    best = min((trial for trial in state.searched_trials if trial.usable), key=lambda trial: trial.best_value)
    sweep = sweep_with({"lr": LR}, learn_from=str(sample))
    assert openings(tmp_path, sweep, "lr")[0] == (best.params["lr"],)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("odl", 'no sweep "odl" in .* Did you mean "old"'),
        ("new", "is this sweep itself.*name=NEW_NAME"),
        ("{dir}/old/../new", "is this sweep itself"),
        ("{dir}", "is a results folder. Name a sweep in it"),
        ("{dir}/nowhere/old", 'no sweep "old" in .*nowhere'),
        ("", "is not the name of a sweep"),
        ("failed", "has no usable result"),
        ("other", "it searched params.rate, and this one searches params.lr"),
    ],
)
def test_a_sweep_that_cannot_teach_is_refused_with_the_reason(tmp_path, source, message):
    record_rates(tmp_path)
    record(tmp_path, {"lr": LR}, [({"lr": 1.0}, "diverged"), ({"lr": 0.1}, "error")], "failed")
    record(tmp_path, {"rate": LR}, [({"rate": lr}, loss(lr)) for lr in RATES], "other")
    with pytest.raises(lb.InputError, match=f"search.learn_from: .*{message}"):
        checked_learning(sweep_with({"lr": LR}, learn_from=source.format(dir=tmp_path)), str(tmp_path))


@pytest.mark.slow
def test_a_search_trains_the_earlier_best_anew_and_resumes_without_its_source(tmp_path):
    def run(trials, source="old"):
        search = {"trials": trials, "sampler": "tpe", "learn_from": source}
        sweep = lb.Sweep(name="new", task=Line, params={"lr": LR}, loop={"epochs": 1}, search=search)
        search_locally(tmp_path, sweep)
        return lb.load("new", tmp_path)

    record_rates(tmp_path)  # Its losses are far below any that the task reaches.
    assert len(run(3).trials) == 3
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(lb.InputError, match='no sweep "typo"'):
        run(9, "typo")
    assert read_state(Store(tmp_path), "new").status == "finished"
    result = run(9)
    trials = read_state(Store(tmp_path), "new").searched_trials
    assert trials[0].params["lr"] == pytest.approx(1e-3) and len(trials) == 9
    assert [trial.origin for trial in trials].count("earlier") == 3
    assert result.best.best_value == min(trial.best_value for trial in trials if trial.usable) > 0.02
    assert not any("random search" in warning for warning in result.warnings)
