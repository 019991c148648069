"""A resume may change the space. Old trials stay what they were, and nothing is tried twice."""

import itertools
import json
import random
import shlex

import pytest

import latebloom as lb
from latebloom.cli.check import check
from latebloom.config.sweep_file import one_configuration, read_sweep
from latebloom.results.parameters import findings
from latebloom.results.report.parameter_charts import effects
from latebloom.results.selection import reproduce_command, select_winner
from latebloom.search.advice import opening_notes
from latebloom.search.points import PointSource
from latebloom.search.resume import refuse_incomparable
from latebloom.search.space_change import change_notes
from latebloom.storage.events import Environment, Evaluated, ModelBuilt, RecordedTask, SweepOpened, TrialSampled
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from support.own_code import search_script
from support.searches import curve, search_locally, sweep_of
from support.tasks import Line


def sweep_with(params, loop=None, **search):
    return lb.Sweep(name="s", task="t.py:T", params=params, loop={"epochs": 1, **(loop or {})}, search=search)


def run_on_paper(sweep, state=None, loss=lambda params: 1.0, arguments=()):
    """A search without training, whose task has the defaults batch_size 32, depth 2 and inner 4 * hidden."""
    state = state or SweepState(Store("/results/my runs/s"))
    refuse_incomparable(state, sweep)
    environment = Environment(arguments=list(arguments))
    state.apply(SweepOpened(id="1", sweep=sweep.recorded(), task=RecordedTask(), environment=environment))
    source = PointSource(sweep, recorded=state.searched_trials)
    for trial in state.searched_trials:
        source.register(trial.point, trial.origin)
    while source.left and (sampled := source.next([])):
        name, given = f"t{len(state.trials) + 1:04d}", sweep.configuration(sampled[0])
        state.apply(TrialSampled(trial=name, point=sampled[0], origin=sampled[1], rerun_of=None, **given))
        params = {"batch_size": 32, "depth": 2, **given["params"]}
        if "hidden" in params:
            params.setdefault("inner", 4 * params["hidden"])
        state.apply(ModelBuilt(trial=name, parameters=1, params=params))
        state.apply(Evaluated(trial=name, epoch=1, step=1, samples=1, seconds=1, metrics={"val/loss": loss(params)}))
        source.register(state.trials[name].point, sampled[1])
    return state


def used(state, *names):
    return [tuple(trial.params.get(name) for name in names) for trial in state.searched_trials]


@pytest.mark.parametrize("seed", range(5))
def test_a_grid_gains_just_its_new_cells_whatever_is_searched_or_fixed(seed):
    chance = random.Random(seed)
    state, expected = run_on_paper(sweep_with({"a": {"grid": [1, 2]}})), {(1, 2, 32), (2, 2, 32)}
    options = {"a": [1, 2, 3], "depth": [1, 2, 3], "batch_size": [16, 32, 64]}
    params = {name: {"grid": chance.sample(values, 3)[:2]} for name, values in options.items()}
    for _ in range(5):
        run_on_paper(sweep_with(params), state)
        listed = [params.get(name, default) for name, default in (("a", 1), ("depth", 2), ("batch_size", 32))]
        expected |= set(itertools.product(*(each["grid"] if isinstance(each, dict) else [each] for each in listed)))
        assert sorted(used(state, *options)) == sorted(expected)
        for name in ("depth", "batch_size"):
            shapes = [{"grid": chance.sample(options[name], 2)}, chance.choice(options[name]), None]
            params = {key: value for key, value in (params | {name: chance.choice(shapes)}).items() if value}
        params["a"] = {"grid": chance.sample(options["a"], 2)}


def test_the_plain_file_repeats_nothing_after_the_seed_or_a_derived_default_was_searched():
    plain = {"hidden": {"grid": [1, 2]}}
    state = run_on_paper(sweep_with(plain, seed=3))
    run_on_paper(sweep_with(plain | {"inner": {"grid": [4, 8]}}, {"seed": {"grid": [3, 4]}}, seed=3), state)
    run_on_paper(sweep_with(plain, seed=3), state)
    tried = [(trial.params["hidden"], trial.params["inner"], trial.loop["seed"]) for trial in state.searched_trials]
    assert sorted(tried) == list(itertools.product([1, 2], [4, 8], [3, 4]))


def test_a_finite_range_with_another_step_tries_only_its_new_values():
    state = run_on_paper(sweep_with({"x": 0, "a": {"int": [1, 3], "step": 2}}, trials=50))
    run_on_paper(sweep_with({"x": {"uniform": [0, 0.2], "step": 0.1}, "a": {"int": [2, 3]}}, trials=50), state)
    assert sorted(used(state, "x", "a")) == sorted([(0, 1), *itertools.product([0, 0.1, 0.2], [2, 3])])


def test_a_new_choice_may_bring_a_key_that_old_trials_never_had():
    state = run_on_paper(sweep_with({"kind": "adam", "a": {"grid": [1, 2]}}))
    momentum = {"grid": [0.5, 0.9], "when": {"kind": "sgd"}}
    run_on_paper(sweep_with({"kind": {"grid": ["adam", "sgd"]}, "a": {"grid": [1, 2]}, "momentum": momentum}), state)
    assert used(state, "kind", "momentum") == [("adam", None)] * 2 + [("sgd", 0.5), ("sgd", 0.9)] * 2


def test_a_sampler_sees_old_trials_with_their_old_value_of_a_newly_searched_key():
    state = run_on_paper(sweep_with({"x": {"grid": [1]}, "net": {"sizes": [4, 8]}}, {"average": {"kind": "ema"}}))
    params = {"x": 1, "net": {"sizes": [4, {"int": [1, 9]}]}, "depth": {"int": [3, 4]}}
    sweep = sweep_with(params, {"average": {"kind": "ema", "decay": {"uniform": [0.9, 0.9999]}}}, trials=1)
    (trial,) = run_on_paper(sweep, state).searched_trials
    shown = PointSource(sweep, recorded=[trial]).register(trial.point, "sampler")
    assert shown == {"params.net.sizes.1": 8, "params.depth": 2, "loop.average.decay": 0.999}
    assert trial.sampled_point == {"params.x": 1}


@pytest.mark.parametrize(
    ("params", "loop", "said"),
    [
        ({"dropout": {"uniform": [0, 1]}}, {}, "params.dropout is now searched, and the record does not show"),
        ({"width": 16}, {}, r"params.width was 8 and is now 16 \(.* params.width=\{choice: \[8, 16\]\}"),
        ({"x": None}, {}, r"params.x was searched and is now unset \(fix it"),
        ({}, {"clip_norm": 1}, "loop.clip_norm was unset and is now 1"),
        ({}, {"lr_drop": {"factor": {"uniform": [0.1, 1]}}}, "loop.lr_drop.factor is now searched"),
    ],
)
def test_an_unknown_old_value_or_another_fixed_one_is_refused(params, loop, said):
    before = {"x": {"uniform": [0, 1]}, "width": 8}
    state = run_on_paper(sweep_with(before, trials=2))
    after = {key: value for key, value in (before | params).items() if value is not None}
    with pytest.raises(lb.InputError, match=f"{said}.*name=NEW_NAME"):
        run_on_paper(sweep_with(after, loop), state)


def test_searching_a_key_without_a_trial_does_not_let_its_fixed_value_change():
    state = run_on_paper(sweep_with({"width": 8}, trials=1))
    run_on_paper(sweep_with({"width": {"choice": [8, 16]}}, trials=1), state)
    with pytest.raises(lb.InputError, match="width was 8 and is now 16"):
        run_on_paper(sweep_with({"width": 16}), state)


def test_the_notes_say_what_changed_what_is_outside_and_that_nothing_new_is_tried():
    state = run_on_paper(sweep_with({"x": {"grid": [1, 2, 3]}}))
    assert change_notes(state, sweep_with({"x": {"grid": [1, 2, 3]}}, trials=9)) == []
    changed, outside, used_up = change_notes(state, sweep_with({"x": {"grid": [2, 3, 4]}}, trials=3))
    assert "params.x was {grid: [1, 2, 3]} and is now {grid: [2, 3, 4]}" in changed
    assert "1 trial." in outside and "search.trials=6" in used_up
    assert "has been tried" in change_notes(state, sweep_with({"x": 2}))[-1]
    assert "budget is spent" in change_notes(state, sweep_with({"x": 4}, budget={"worker_hours": 1e-9}))[-1]


@pytest.mark.slow
def test_trials_outside_the_space_can_win_and_are_charted():
    def loss(params):
        return abs(params["x"]) + 0.01 * params["y"]

    state = run_on_paper(sweep_with({"x": {"uniform": [-1, 1]}, "y": {"uniform": [0, 1]}}, trials=20), loss=loss)
    narrowed = sweep_with({"x": {"loguniform": [2, 3]}, "y": 0.5}, {"clip_norm": {"loguniform": [1, 9]}}, trials=30)
    selection = select_winner(run_on_paper(narrowed, state, loss))
    assert selection.winner.params["x"] == min((x for (x,) in used(state, "x")), key=abs)
    assert ["outside it now: params.x=" in warning for warning in selection.warnings] == [True]
    found = findings(state, selection)
    assert found[0].name == "x" and found[0].importance.matters
    dots = {each.name: chart.count("t00") for each, chart in zip(found, effects(state, selection, found), strict=True)}
    assert dots == {"x": 30, "y": 30, "loop.clip_norm": 10}
    assert next(each.advice for each in found if each.name == "y") == "It is no longer searched."


def write_sweep(folder, params, **keys):
    path = folder / "it's.yaml"
    path.write_text(json.dumps({"name": "s", "task": "t.py:T", "params": params, "loop": {"epochs": 1}, **keys}))
    return str(path)


def test_the_reproduce_command_gives_each_trial_its_own_values(tmp_path):
    path = write_sweep(tmp_path, {"x": {"grid": [1, 2]}, "kind": "a", "m": {"grid": [5], "when": {"kind": "b"}}})
    state = run_on_paper(read_sweep(path), arguments=[path])
    for overrides in (["params.kind={grid: [a, b]}", "params.depth={grid: [3]}"], ["params.x=7", "params.m=6"], []):
        run_on_paper(read_sweep(path, overrides), state, arguments=[path, *overrides])
        for trial in state.searched_trials:
            _, _, source, *typed = shlex.split(reproduce_command(state, trial))
            again = one_configuration(read_sweep(source, typed)).configuration({})
            assert ({"batch_size": 32, "depth": 2} | again["params"], again["loop"]) == (trial.params, trial.loop)


@pytest.mark.parametrize(
    ("key", "before", "sign", "after"),
    [
        ("lr", {"loguniform": [1e-4, 1e-2]}, 1, {"loguniform": [1e-5, 1e-2]}),
        ("dropout", {"uniform": [0, 0.8]}, -1, {"uniform": [0, 0.9]}),
        ("decay", {"uniform": [0.1, 0.5]}, 1, {"uniform": [0.05, 0.5]}),
        ("width", {"int": [16, 64], "step": 16}, -1, {"int": [16, 80], "step": 16}),
        (
            "width",
            {"choice": [8, 16, 32], "weights": [1, 2, 3]},
            1,
            {"choice": [4, 8, 16, 32], "weights": [1, 1, 2, 3]},
        ),
        ("net.depth", {"grid": [1, 2, 3]}, -1, {"grid": [1, 2, 3, 4]}),
        ("layers", {"grid": [1, 2, 3]}, 1, None),
        ("layers", {"int": [1, 3]}, 1, None),
        ("momentum", {"uniform": [0, 1], "step": 0.1}, -1, None),
    ],
)
def test_the_edge_warning_widens_within_what_a_task_is_likely_to_accept(tmp_path, key, before, sign, after):
    def loss(params):
        return sign * (params["net"]["depth"] if "." in key else params[key])

    path = write_sweep(tmp_path, {key: before}, search={"trials": 60})
    state = run_on_paper(read_sweep(path, ["search.seed=3"]), loss=loss, arguments=[path, "search.seed=3"])
    (warning,) = select_winner(state).warnings
    if after is None:
        assert warning.endswith("may lie beyond it.")
        return
    _, verb, source, *overrides, flag, folder = shlex.split(warning.splitlines()[-1])
    assert (verb, flag, folder) == ("run", "--dir", "/results/my runs")
    wider, count = read_sweep(source, overrides), len(state.trials)
    assert wider.params == {key: after}
    assert len(run_on_paper(wider, state, loss).trials) > count


@pytest.mark.parametrize(
    ("params", "search", "is_suggested"),
    [
        ({"x": {"uniform": [0, 1]}}, {"trials": 40}, True),
        ({"x": {"uniform": [0, 1]}}, {"budget": {"time": "1h"}}, True),
        ({"x": {"uniform": [0, 1]}}, {"trials": 40, "sampler": "random"}, False),
        ({"x": {"uniform": [0, 1]}}, {"trials": 40, "concurrency": 40}, False),
        ({"x": {"uniform": [0, 1]}}, {}, False),
        ({"x": {"int": [1, 50]}}, {"trials": 40}, False),
        ({"x": {"grid": list(range(99))}}, {"trials": 40}, False),
    ],
)
def test_tpe_is_suggested_only_where_it_would_help(params, search, is_suggested):
    sweep = read_sweep(sweep_with(params, **search), ["search.retries=1"])
    assert str(opening_notes(sweep)).count("search.sampler=tpe") == is_suggested


@pytest.mark.slow
def test_old_trials_go_on_and_are_rerun_and_tested_with_their_own_values(tmp_path):
    def search(params, epochs, loop=None, dir="a", **keys):
        keys = {"scheduler": "none", "trials": None, **keys}
        return search_locally(tmp_path / dir, sweep_of(params, epochs, Line, loop=loop or {}, search=keys)).state

    old, confirm = {"lr": {"grid": [0.05]}, "dropout": 0.1}, {"top": 1, "seeds": 2}
    search(old, 2)
    new = {"lr": 1e-5, "dropout": {"grid": [0.3]}, "batch_size": {"grid": [8]}}
    state = search(new, 4, {"clip_norm": {"grid": [0.01]}}, confirm=confirm)
    straight = search(old, 4, dir="b", confirm=confirm)
    for name in ("t0001", "t0001-s1", "t0001-s2"):
        assert curve(state.trials[name]) == curve(straight.trials[name])
    assert state.trials["t0001"].test_metrics == straight.trials["t0001"].test_metrics != {}
    assert state.trials["t0001"].point == {
        "params.lr": 0.05,
        "params.dropout": 0.1,
        "params.batch_size": 32,
        "loop.clip_norm": None,
    }
    before = {name: curve(trial) for name, trial in state.trials.items()}
    assert {name: curve(trial) for name, trial in search(old, 4, confirm=confirm).trials.items()} == before


@pytest.mark.slow
def test_a_command_keeps_its_flags_and_check_says_what_changed(tmp_path, capsys):
    script = "import sys\nprint('loss', sum(float(word.partition('=')[2]) for word in sys.argv[1:]))"
    metrics = {"val/loss": r"loss (\S+)"}
    search_script(tmp_path, script, {"a": {"grid": [1]}, "b": 10}, metrics=metrics)
    params = {"a": 2, "b": {"grid": [20]}}
    path = write_sweep(tmp_path, params, task=None, loop=None, command=["python", "script.py"], metrics=metrics)
    check(path, dir=str(tmp_path / "runs"))
    assert "params.b was 10 and is now {grid: [20]}" in capsys.readouterr().out
    result = search_script(tmp_path, script, params, metrics=metrics, search={"confirm": {"top": 1, "seeds": 2}})
    assert {name: trial.best_value for name, trial in result._state.trials.items()} == {
        "t0001": 11,
        "t0002": 22,
        "t0001-s1": 11,
        "t0001-s2": 11,
    }
