"""`latebloom import`: values, nesting, the search's settings, bad files and the command itself."""

import pytest
import yaml

from latebloom.config.sweep_file import read_sweep
from latebloom.config.values import identity
from latebloom.errors import InputError
from latebloom.integrations.wandb.conversion import convert
from latebloom.search.points import trial_limit
from support.commands import run
from support.wandb_files import imported, script_values

TEXTS = ["no", "1e-4", "null", "010", "1_0", "0o7", ".inf", "", " a ", "a: b", "# c", "a\nb\n", "{seed}", "\x85\u2028"]
OTHERS = ["é😀", "uniform(0, 1)", "<<", "--", "a,b", "2024-02-29", None, True, 1, 1.0, float("inf"), 10**30, [], {}]
LOOKALIKES = [{"uniform": [0, 1]}, {"value": 3}, {"min": 0, "max": 1}, [{"normal": [0, 1]}], {"a.b": {"grid": [1]}}]


@pytest.mark.parametrize("value", [*TEXTS, *OTHERS, *LOOKALIKES], ids=ascii)
def test_a_value_reaches_the_script_as_it_is(tmp_path, value):
    ways = {"constant": {"value": value}, "listed": {"values": [value]}}
    parameters = {**ways, "nested": {"parameters": ways}, "fixed": {"parameters": {"a": {"value": value}}}}
    text = yaml.safe_dump({"parameters": parameters}, default_style='"').replace('"parameters":', "parameters:")
    sweep, _ = imported(tmp_path, text)
    both = {"constant": value, "listed": value}
    assert identity(script_values(sweep)) == identity({**both, "nested": both, "fixed": {"a": value}})
    assert not sweep.warnings


@pytest.mark.parametrize(
    ("written", "value", "is_noted"),
    [
        ("no", False, True),
        ("On", True, True),
        ("010", 8, True),
        ("1:30", 90, True),
        ("1e-4", 0.0001, True),
        ("1.0e-4", 0.0001, False),
        ("!!float 1e3", 1000.0, False),
        ("1_000", 1000, False),
        ("008", "008", False),
        ("y", "y", False),
        ("None", "None", False),
        ("2024-02-29", "2024-02-29", False),
        ("{2: a, true: b}", {"2": "a", "true": "b"}, False),
    ],
)
def test_a_bare_value_is_typed_as_in_wandb(tmp_path, written, value, is_noted):
    sweep, notes = imported(tmp_path, f"parameters:\n  x:\n    value: {written}")
    assert identity(script_values(sweep)["x"]) == identity(value)
    assert ("parameters.x.value" in notes) == is_noted


def test_anchors_merges_and_repeated_keys_read_as_in_pyyaml(tmp_path):
    text = "parameters:\n  a: &a {min: 1, max: 3}\n  b: {<<: *a, max: 9}\n  c: {value: 1}\n  c: {value: 2}"
    sweep, notes = imported(tmp_path, text)
    assert script_values(sweep) == {"a": 2, "b": 5, "c": 2}
    assert "parameters.c: is given twice" in notes


@pytest.mark.parametrize(
    "names", [("grid", "k"), ("min", "max"), ("value", "k"), ("distribution", "mu"), ("normal", "k"), ("values", "k")]
)
@pytest.mark.parametrize("first", [{"value": [1, 2]}, {"values": [[1, 2]]}])
def test_nested_parameters_may_have_the_names_of_a_notation(tmp_path, names, first):
    nested = dict(zip(names, (first, {"values": [3]}), strict=True))
    sweep, _ = imported(tmp_path, parameters={"lr": {"parameters": nested}})
    assert script_values(sweep) == {"lr": dict(zip(names, ([1, 2], 3), strict=True))}
    assert not sweep.warnings


@pytest.mark.parametrize(
    ("inner", "values", "said"),
    [("value", {"a.value": 1}, "gets a.value as one key"), ("b.c", {"a": {"b": {"c": 1}}}, "split at each dot")],
)
def test_nesting_that_cannot_be_kept_is_said(tmp_path, inner, values, said):
    sweep, notes = imported(tmp_path, parameters={"a": {"parameters": {inner: {"values": [1]}}}})
    assert script_values(sweep) == values
    assert said in notes


def test_an_exact_conversion_has_no_notes(tmp_path):
    sweep, notes = imported(tmp_path, name="my sweep", project="p", metric={"name": "test/loss", "goal": "maximize"})
    assert (sweep.name, sweep.tracking.experiment, sweep.metric, sweep.mode) == ("my sweep", "p", "test/loss", "max")
    assert (sweep.search.sampler, sweep.search.trials, sweep.has_one_result, notes) == ("random", 9, True, "")


@pytest.mark.parametrize("goal", [{}, {"goal": "maximise"}])
def test_any_goal_but_maximize_minimises_with_a_note(tmp_path, goal):
    sweep, notes = imported(tmp_path, metric={"name": "accuracy", **goal})
    assert sweep.mode == "min"
    assert "Set mode: max" in notes


@pytest.mark.parametrize(
    ("method", "top", "sampler", "trials", "said"),
    [
        ("bayes", 1.5, "tpe", 50, "W&B would go on until stopped"),
        ("random", 7, "random", 7, "none of the 7 is tried twice"),
        ("grid", 70, "grid", 70, ""),
        ("grid", 10**6, "random", 50, "drawn at random"),
    ],
)
def test_a_search_without_a_cap_gets_an_end(tmp_path, method, top, sampler, trials, said):
    sweep, notes = imported(tmp_path, method=method, run_cap=None, parameters={"x": {"min": 1, "max": top}})
    assert (sweep.search.sampler, trial_limit(sweep), said in notes) == (sampler, trials, True)


@pytest.mark.parametrize(
    ("settings", "grace", "factor", "epochs"),
    [
        ({"min_iter": 12}, 12, 3, None),
        ({"max_iter": "81", "s": 2}, 9, 3, 81),
        ({"max_iter": 10, "s": 9, "eta": 2}, 1, 2, 10),
        ({"min_iter": 4, "max_iter": 40}, 4, 3, 40),
    ],
)
def test_hyperband_becomes_asha_from_its_first_band(tmp_path, settings, grace, factor, epochs):
    sweep, notes = imported(tmp_path, early_terminate={"type": "hyperband", **settings})
    assert (sweep.search.scheduler, sweep.search.grace, sweep.search.factor) == ("asha", grace, factor)
    assert sweep.loop.get("epochs") == epochs
    assert ("nothing is pruned until" in notes) == (epochs is None)


def test_every_key_that_is_left_out_is_named(tmp_path):
    _, notes = imported(
        tmp_path,
        entity="team",
        runcap=3,
        metric={"name": "loss", "target": 0.1, "impute": "best"},
        early_terminate={"type": "hyperband", "min_iter": 1, "strict": True},
        parameters={"x": {"min": 0.0, "max": 1.0, "q": 0.1}},
    )
    left_out = {note.partition(":")[0] for note in notes.splitlines() if "is left out" in note}
    expected = {"entity", "runcap", "metric.target", "metric.impute", "early_terminate.strict", "parameters.x.q"}
    assert left_out == expected


def test_free_text_stays_in_its_comment(tmp_path):
    text = "one\ntask: x\rloop: {epochs: 2}\x85keep: 1\u2028\x1b[0m\0"
    sweep, notes = imported(tmp_path, description=text, name=f"../{text}", **{text: 1})
    assert (sweep.task, sweep.loop) == (None, {})
    assert sweep.name.startswith("one-task-x")
    assert all(line.isprintable() for line in notes.split("\n"))
    assert "# task: x\n" in (tmp_path / "out.yaml").read_text()


BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", r":1: a W&B sweep file holds"),
        ("method: grid", r":1: parameters: is missing"),
        ("task: a.py:A", r" is a latebloom sweep already"),
        ("parameters:\n\tx: 1", r":2: not valid YAML.*not tabs"),
        ("parameters: !!python/object/apply:print [1]", r":1: the tag python/object/apply:print is not allowed"),
        ("parameters: &p {x: *p}", r":1: with its aliases expanded"),
        (BOMB, r":\d+: with its aliases expanded"),
        ("parameters:", r":1: parameters: needs parameters by name"),
        ("method: bayesian\nparameters: {x: {value: 1}}", r':1: method: .*Did you mean "bayes"'),
        ("run_cap: 0\nparameters: {x: {value: 1}}", r":1: run_cap: needs a whole number"),
        ("command: [a, '&&', b]\nparameters: {x: {value: 1}}", r":1: command.1: .* needs a shell"),
        ("parameters:\n  x: [1, 2]", r":2: parameters.x: needs values"),
        ("parameters:\n  x: {values: 3}", r":2: parameters.x.values: needs a list"),
        ("parameters:\n  x: {min: 1}", r":2: parameters.x: has no max"),
        ("parameters:\n  x: {min: 2, max: 1}", r":2: parameters.x: has min 2 above max 1"),
        ("parameters:\n  x:\n    max: 1\n    min: 0,1", r":4: parameters.x.min: needs a finite number"),
        ("parameters:\n  x: {distribution: loguniform}", r':2: .*Did you mean "log_uniform"'),
        ("parameters:\n  x: {distribution: log_uniform, min: 8, max: 1024}", r":2: .*use log_uniform_values"),
        ("parameters:\n  x: {distribution: log_uniform_values, min: 0, max: 1}", r":2: .*needs min > 0"),
        ("parameters:\n  x: {distribution: log_normal, mu: 1000}", r":2: parameters.x: .*natural logarithm"),
        ("parameters:\n  x: {values: [1, 2], probabilities: [1]}", r":2: .*for each of the 2 values"),
        ("method: grid\nparameters:\n  x: {min: 0.0, max: 1.0}", r":3: parameters.x: a grid cannot list uniform"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, said):
    (tmp_path / "w.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"w\.yaml{said}"):
        convert(tmp_path / "w.yaml", tmp_path)


@pytest.mark.slow
def test_the_command_writes_a_sweep_and_neither_overwrites_nor_runs_anything(tmp_path):
    original = "program: train.py\nmethod: bayes\nmetric: {name: loss}\nparameters: {x: {min: 0.0, max: 1.0}}\n"
    (tmp_path / "w.yaml").write_text(original)
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    status, output = run("import", "w.yaml", "-o", "s.yaml", cwd=tmp_path)
    assert (status, "note: method: bayes became tpe" in output) == (0, True)
    assert read_sweep(tmp_path / "s.yaml").search.sampler == "tpe"
    written = (tmp_path / "s.yaml").read_text()
    assert "# - method: bayes became tpe" in written
    assert written in run("import", "w.yaml", cwd=tmp_path)[1]

    (tmp_path / "s.yaml").write_text("mine")
    status, output = run("import", "w.yaml", "-o", "s.yaml", cwd=tmp_path)
    assert (status, "--force" in output, (tmp_path / "s.yaml").read_text()) == (2, True, "mine")
    assert run("import", "w.yaml", "-o", "s.yaml", "--force", cwd=tmp_path)[0] == 0
    assert run("import", "w.yaml", "-o", "w.yaml", "--force", cwd=tmp_path)[0] == 2
    assert ((tmp_path / "s.yaml").read_text(), (tmp_path / "w.yaml").read_text()) == (written, original)
    assert not (tmp_path / "ran").exists()
