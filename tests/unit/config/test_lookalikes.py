"""A value that looks searched is searched, refused or warned of."""

import pytest
from ruamel.yaml import YAML

import latebloom as lb
from latebloom.config.space_notation import read_space
from latebloom.config.sweep_file import one_configuration, read_sweep, shipped_sweeps


@pytest.fixture
def read(tmp_path):
    def read(value, *overrides):
        path = tmp_path / "sweep.yaml"
        path.write_text(f"task: t.py:T\nloop: {{epochs: 1}}\nparams:\n  x: {value}\n")
        return read_sweep(path, overrides)

    return read


def loaded(text):
    return YAML(typ="safe", pure=True).load(text)


def middle(sweep):
    return sweep.configuration(sweep.space.middle())["params"]["x"]


IN_OPTIONS = [
    ("{choice: [{kind: sgd, momentum: {uniform: [0.5, 0.9]}}]}", "params.x.choice.0.momentum"),
    ("{choice: [0, {loguniform: [1e-3, 1]}]}", "params.x.choice.1"),
    ("{grid: [[8, {int: [1, 4], step: 1}]]}", "params.x.grid.0.1"),
    ("{choice: [0, {normal: [0, 1]}]}", "params.x.choice.1"),
    ("{choice: [a, {choice: [b, c]}]}", "params.x.choice.1"),
    ("{choice: [{a: {value: 1, when: {lr: 1}}}]}", "params.x.choice.0.a"),
]
CERTAIN = [
    ("{normal: [1, 0]}", "with std above 0"),
    ("{normal: [0], round: 1}", "{normal: [mean, std]}"),
    ("{log_normal: [0, 1]}", "{lognormal: [mean, std]}"),
    ("{distribution: uniform, min: 0, max: 1}", "{uniform: [low, high]}"),
    ("{distribution: log_uniform_values, min: 0.1, max: 1}", "{loguniform: [low, high]}"),
    ("{distribution: int_uniform, min: 1, max: 4}", "{int: [low, high]}"),
    ("{distribution: normal, mu: 0, sigma: 1}", "{normal: [mean, std]}"),
    ("{distribution: categorical, values: [a, b]}", "{choice: [...]}"),
    ("{_type: quniform, _value: [0, 1, 0.1]}", "step: q"),
    ("{values: [1, 2]}", '"choice"'),
    ("{choice: [{a: {randint: [1, 4]}}]}", "{int: [low, high]}"),
]
DOUBTFUL = [
    "{min: 0, max: 1}",
    "{low: 1, high: 9, log: true}",
    "{type: double, minval: 0, maxval: 1}",
    "{type: range, bounds: [0, 1]}",
    "{range: [0, 255]}",
    "{values: [1, 2], probabilities: [0.5, 0.5]}",
    "{distribution: normal, std: 0.02}",
    "{distribution: beta}",
    "[{clamp: {min: 0, max: 1}}]",
    "tune.loguniform(1e-4, 1e-1)",
    "choice(a, b)",
]


@pytest.mark.parametrize(("value", "key"), IN_OPTIONS)
def test_a_range_inside_an_option_is_refused_with_the_way_to_write_it(read, value, key):
    with pytest.raises(lb.InputError, match=rf"sweep.yaml:4: {key}: .*when: .*value: "):
        read(value)


@pytest.mark.parametrize(("value", "ours"), CERTAIN)
def test_another_tools_range_is_refused_with_our_notation(read, value, ours):
    with pytest.raises(lb.InputError, match=r"sweep.yaml:4: params.x.*value: ") as refusal:
        read(value)
    assert ours in str(refusal.value)


@pytest.mark.parametrize("value", DOUBTFUL)
def test_what_may_be_a_constant_runs_with_a_warning(read, value):
    sweep = read(value)
    (warning,) = sweep.warnings.values()
    assert middle(sweep) == loaded(value)
    assert warning.startswith("params.x")
    assert "is not searched" in warning
    assert one_configuration(sweep).warnings == sweep.warnings


@pytest.mark.parametrize("value", [*(value for value, _ in IN_OPTIONS + CERTAIN), *DOUBTFUL[:-2], "{a.b: 1}"])
@pytest.mark.parametrize("wrapped", ["{value: %s}", "{choice: [{value: %s}]}"])
def test_value_makes_a_constant_of_anything_also_in_an_option_and_under_train(read, value, wrapped):
    sweep = read(wrapped % f"[{value}]")
    assert middle(sweep) == middle(one_configuration(sweep)) == [loaded(value)]
    assert not sweep.warnings


@pytest.mark.parametrize(
    "value", ["{mean: 0, std: 1}", "{betas: [0.9, 0.99]}", "{type: adam, max: 3}", "{0: 1.0}", "f(a, b)", "{}"]
)
def test_an_ordinary_constant_passes_without_a_word(read, value):
    assert not read(value).warnings
    assert not read(f"{{choice: [{{kind: a, grid: [2, 2], inner: '{value}'}}]}}").warnings


def test_bounds_where_only_a_number_will_do_are_refused(read):
    with pytest.raises(lb.InputError, match=r"params.lr: .*\{uniform: \[low, high\]\}"):
        read("1", "params.lr={min: 0, max: 1}")


def test_a_range_among_the_task_args_and_a_key_that_is_split_are_warned_of(read):
    assert "move it to params" in read("1", "task_args.n={choice: [1, 2]}").warnings["constant/task_args.n"]
    assert '"train.csv"' in read("{train.csv: 0.7}").warnings["dotted/params.x"]


@pytest.mark.parametrize("value", [IN_OPTIONS[0][0], "{log_normal: [0, 1]}", "{normal: [0, -1]}"])
def test_the_space_of_a_record_that_holds_one_still_reads(value):
    space = read_space({"params": {"x": loaded(value)}, "loop": {}})
    assert "[0" in str(space.configuration(space.middle())["params"]["x"])


@pytest.mark.parametrize("name", shipped_sweeps())
def test_no_shipped_sweep_has_a_warning(name):
    assert not read_sweep(name).warnings
