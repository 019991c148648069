"""Each value and each key reaches the task with its type, by every way there, and no task can change it for another."""

import datetime
import enum
import json
import math
import os
import shlex
import threading

import pytest

import latebloom as lb
from latebloom.config.differences import differences
from latebloom.config.overrides import overrides_for
from latebloom.config.params import describe, parameters
from latebloom.config.sweep_file import one_configuration, read_sweep
from latebloom.results.selection import reproduce_command
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.grid import grid_cells
from latebloom.samplers.tpe import Tpe
from latebloom.storage.events import Environment, TrialSampled, decode_event, encode_event
from support import echo_tasks
from support.searches import search_locally

# Each as a file has it, and as Python does.
VALUES = {
    "{0: 1.0, 1: 5}": {0: 1.0, 1: 5},
    "{true: a, null: b, 0.5: c, '7': d}": {True: "a", None: "b", 0.5: "c", "7": "d"},
    "[{2: {3: [.nan, -.inf]}}]": [{2: {3: [math.nan, -math.inf]}}],
    "{$pairs: [[1, 2]]}": {"$pairs": [[1, 2]]},
    "1": 1,
    "1.0": 1.0,
    "true": True,
    "'1'": "1",
    "null": None,
    ".nan": math.nan,
    "1e22": 1e22,
    "123456789012345678901234567890": 123456789012345678901234567890,
    "2024-02-29": "2024-02-29",
    r'"\ud83d\ude00 \x85\u2028"': "😀 \x85\u2028",
}
EVERY_VALUE = f"{{grid: [{', '.join(VALUES)}]}}"


@pytest.fixture
def write(tmp_path):
    def write(params, rest="", task="Echo"):
        path = tmp_path / "s.yaml"
        path.write_text(f"task: support.echo_tasks:{task}\nloop: {{epochs: 1}}\nparams: {{{params}}}\n{rest}")
        return path

    echo_tasks.SEEN.clear()
    return write


def trained_alone(path, point):
    single = one_configuration(read_sweep(path, overrides_for(read_sweep(path).recorded(), point)))
    return single.configuration({})


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Echo", "TypedEcho"])
def test_values_keep_their_types_in_a_search_a_resume_reruns_and_load_model(write, tmp_path, task):
    path = write(f"x: {EVERY_VALUE}", "task_args: {given: {1: .nan}}\nsearch: {scheduler: none}", task)
    expected = sorted(map(repr, VALUES.values()))
    search_locally(tmp_path, read_sweep(path, ["search.trials=7"]))
    run = search_locally(tmp_path, read_sweep(path, ["search.confirm={top: 2, seeds: 2}", "loop.epochs=2"]))
    assert sorted(set(echo_tasks.SEEN)) == expected
    assert len(run.state.reruns) == 4
    for rerun in run.state.reruns:
        assert repr(rerun.params) == repr(run.state.trials[rerun.rerun_of].params)
    trials = lb.load("s", tmp_path).trials
    assert sorted(repr(trial.params["x"]) for trial in trials) == expected
    assert sorted(trial.load_model().seen for trial in trials) == [(seen, "{1: nan}") for seen in expected]


@pytest.mark.parametrize(
    ("params", "rest"),
    [
        (f"x: {EVERY_VALUE}", ""),
        ("x: {grid: [1, 1.0, true]}, y: {grid: [a, b], when: {x: 1.0}}", "search: {first: [{x: 1.0, y: b}]}"),
        ("x: {grid: [a, b]}, y: {grid: [1, 2], when: {x: a}}", "search: {first: [{x: a, y: 2}]}"),
        ("x: {grid: [{a: 1}, {a: 2}]}, y: {value: 3, when: {x: [{a: 2}]}}", ""),
        ("x: {0: {grid: [1, 2]}, 0.5: {grid: [3]}, null: [0, {grid: [4]}]}, 7: {grid: [5]}", ""),
        ("net.depth: {grid: [1, 2]}, net.width: 3", ""),
        (r'"a=b": {grid: [1, 2]}, "c ": {grid: [3]}, "": {grid: [4]}, "\udce9": {grid: ["\udce9"]}', ""),
        ("x: {grid: [{value: {int: [1, 2]}}, [{value: {a.b: 1}}]]}", ""),
    ],
)
def test_the_overrides_that_reproduce_a_trial_give_its_very_values(write, params, rest):
    path = write(params, rest)
    sweep = read_sweep(path)
    for point in grid_cells(sweep.space.dimensions):
        assert repr(trained_alone(path, point)) == repr(sweep.configuration(point))


def test_the_reproduce_command_gives_them_through_a_shell(write, tmp_path):
    path = write("x: {grid: [{1: .nan, int: [1, 2], a: it's}]}")
    state = search_locally(tmp_path, read_sweep(path)).state
    state.environment = Environment(arguments=[os.fspath(path)])
    _, _, source, *overrides = shlex.split(reproduce_command(state, state.trials["t0001"]))
    single = one_configuration(read_sweep(source, overrides))
    assert repr(single.configuration({})["params"]) == repr({"x": {1: math.nan, "int": [1, 2], "a": "it's"}})


@pytest.mark.parametrize(
    ("condition", "active"), [("1", ["1"]), ("1.0", ["1.0"]), ("true", ["True"]), (".nan", ["nan"]), ("2", ["2.0"])]
)
def test_a_condition_tells_1_from_its_equals_where_the_choice_does(write, condition, active):
    sweep = read_sweep(write(f"x: {{grid: [1, 1.0, true, .nan, 2.0]}}, y: {{value: 0, when: {{x: {condition}}}}}"))
    assert [repr(cell["params.x"]) for cell in grid_cells(sweep.space.dimensions) if "params.y" in cell] == active


def test_tpe_tells_1_from_its_equals(write):
    space = read_sweep(write("x: {choice: [1, 1.0, true]}")).space
    history = [
        TrialHistory({"params.x": value}, [1], [0.0 if value is True else 1.0])
        for value in [1, 1.0, True] + [1, 1.0] * 9
    ]
    drawn = [Tpe(space, 0).sample(index, {}, history)["params.x"] for index in (1, 2, 4, 5)]
    assert all(value is True for value in drawn)


def test_an_override_finds_and_adds_keys_that_are_numbers(write):
    sweep = read_sweep(write("x: {0: a, 1: b}"), ["params.x.1=c", "params.x.2=d"])
    assert sweep.params["x"] == {0: "a", 1: "c", 2: "d"}


@pytest.mark.parametrize("value", VALUES.values(), ids=list(VALUES))
def test_the_record_gives_back_what_it_was_given(value):
    event = TrialSampled(
        trial="t", point={"params.x": value}, params={"x": value, 1: 2}, loop={}, origin="sampler", rerun_of=None
    )
    assert repr(decode_event(json.loads(encode_event(event)))) == repr(event)


def test_a_record_that_kept_keys_as_text_still_resumes_and_repeats_nothing(write, tmp_path):
    params = "x: {grid: [{%s: 1}, {%s: 2}]}, y: {%s: a}"
    search_locally(tmp_path, read_sweep(write(params % ("'0'", "'true'", "'3'")), ["search.trials=1"]))
    run = search_locally(tmp_path, read_sweep(write(params % ("0", "true", "3"))))
    assert [trial.params["x"] for trial in run.state.trials.values()] == [{"0": 1}, {True: 2}]


def test_a_resume_notices_true_for_1_but_not_another_spelling():
    assert differences({"x": [1]}, {"x": [True]}) == ["x was [1] and is now [true]"]
    assert not differences({"x": [1, {1: math.nan, "a": 2}]}, {"x": [1.0, {"a": 2, 1: float("nan")}]})


def test_typed_parameters_are_recorded_so_that_they_come_back_the_same():
    class Kind(enum.Enum):
        WIDE = "wide"

    class Params(lb.Params):
        day: datetime.date
        kinds: dict[int, Kind]
        weights: dict
        shape: tuple[float, ...]

    hp = parameters(Params, {"day": "2024-02-29", "kinds": {1: "wide"}, "weights": {1: math.inf}, "shape": [1, 2]})
    assert hp.day == datetime.date(2024, 2, 29)
    assert parameters(Params, describe(hp)) == hp


@pytest.mark.parametrize("task", ["Greedy", "TypedGreedy"])
def test_a_task_that_changes_its_lists_changes_nothing_else(write, tmp_path, task):
    path = write("lr: {grid: [0.01, 0.02]}, x: {choice: [[{sizes: [8]}]]}", "task_args: {given: [1]}", task)
    sweep = read_sweep(path)
    search_locally(tmp_path, sweep)
    assert sweep.recorded() == read_sweep(path).recorded()
    best = lb.load("s", tmp_path).best
    assert best.params["x"] == [{"sizes": [8]}]
    best.params["x"].clear()
    assert best.load_model().seen == best.load_model().seen == ("[{'sizes': [8]}]", "[1]")
    assert set(echo_tasks.SEEN) == {"[{'sizes': [8]}]"}


def test_configurations_and_overridden_sweeps_share_no_list(write):
    sweep = read_sweep(write("x: {choice: [[1]]}, y: [2], z: {value: {a: [3]}}"))
    given = sweep.configuration(sweep.space.middle())["params"]
    for values in (given["x"], given["y"], given["z"]["a"]):
        values.clear()
    read_sweep(sweep, ["params.y.0=9"])
    assert sweep.configuration(sweep.space.middle())["params"] == {"x": [1], "y": [2], "z": {"a": [3]}}


def test_fit_leaves_its_callers_lists_alone_and_copies_no_other_object():
    task = echo_tasks.Greedy()
    params = {"x": [{"sizes": [8]}], "lock": threading.Lock(), "pairs": {(1, 2): 3}}
    lb.fit(task, params, epochs=1, callbacks=[], device="cpu")
    assert params["x"] == [{"sizes": [8]}]
    assert task.hp.lock is params["lock"]


def test_a_task_that_expects_text_keys_still_finds_its_values():
    class Params(lb.Params):
        named: dict[str, float]
        numbered: dict[int, float]
        untyped: dict

    hp = parameters(Params, {name: {0: 1.0} for name in ("named", "numbered", "untyped")})
    assert (hp.named, hp.numbered, hp.untyped) == ({"0": 1.0}, {0: 1.0}, {0: 1.0})
    with pytest.raises(lb.InputError, match=r"params\.named"):
        parameters(Params, {"named": {0: "heavy"}, "numbered": {}, "untyped": {}})
    weights = parameters(None, {"weights": {0: 1.0}}).weights
    assert (list(weights), weights["0"], weights.get("0"), weights.get("1", 2.0)) == ([0], 1.0, 1.0, 2.0)
