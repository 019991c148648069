import time

import pytest

import latebloom as lb
from latebloom.config.space import Range
from latebloom.config.sweep_file import one_configuration, read_sweep, shipped_sweeps

GOOD = """\
name: demo
task: task.py:Mine
params:
  lr: {loguniform: [1e-4, 1e-1]}
  country: no
  net:
    depth: {int: [1, 4]}
loop:
  epochs: 8
search:
  trials: 4
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "sweep.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sweep(path, overrides)

    return read


def test_numbers_and_words_read_as_people_mean_them(read):
    sweep = read(GOOD)
    assert sweep.space.dimensions[0].distribution == Range(0.0001, 0.1, log=True)
    assert sweep.configuration({"params.lr": 0.5, "params.net.depth": 2}) == {
        "params": {"lr": 0.5, "country": "no", "net": {"depth": 2}},
        "loop": {"epochs": 8, "seed": 0},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_ends_and_byte_order_marks_change_nothing(read, encoding, newline):
    assert read(GOOD.replace("\n", newline).encode(encoding)).recorded() == read(GOOD).recorded()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_accents_survive_behind_a_byte_order_mark(read, encoding):
    text = "\ufeff" + GOOD.replace("country: no", "country: España")
    assert read(text.encode(encoding)).space.template["params"]["country"] == "España"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_byte_that_is_not_utf8_is_named_with_its_line(read, mark):
    with pytest.raises(lb.InputError, match=r"sweep.yaml:5: byte 0xf1 is not UTF-8. Save the file as UTF-8"):
        read(mark + GOOD.replace("country: no", "country: España").encode("cp1252"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  trials: 4", "  trails: 4", r'sweep.yaml:11: search.trails: unknown key. Did you mean "trials"'),
        ("  epochs: 8", "  epoch: 8", r'sweep.yaml:9: loop.epoch: unknown key. Did you mean "epochs"'),
        ("  epochs: 8", "  epochs: 8\n  stop: {patiense: 3}", r':10: loop.stop.patiense: .* "patience"'),
        ("params:", "parms:", r'sweep.yaml:3: parms: unknown key. Did you mean "params"'),
        ("  country: no", "  lr: 3", r"sweep.yaml:5: params.lr: repeats the key on line 4"),
        ("[1e-4, 1e-1]", "[0, 1e-1]", r"sweep.yaml:4: params.lr: loguniform needs low > 0, got 0. Try"),
        ("[1e-4, 1e-1]", "[1e-1, 1e-4]", r":4: params.lr: .* Try \[0.0001, 0.1\]"),
        ("[1e-4, 1e-1]", "[1, 1]", r":4: params.lr: .*empty range"),
        ("[1e-4, 1e-1]", "[1e-4, .inf]", r":4: params.lr: .*two finite numbers"),
        ("{int: [1, 4]}", "{choice: []}", r":7: params.net.depth: choice needs a list of one value or more"),
        ("{int: [1, 4]}", "{int: [1, 4.5]}", r":7: params.net.depth: int needs two whole numbers"),
        ("{int: [1, 4]}", "{randint: [1, 4]}", r":7: .*Did you mean \{int"),
        ("loguniform", "logunifrom", r':4: params.lr.logunifrom: unknown distribution. Did you mean "loguniform"'),
        ("{int: [1, 4]}", "{int: [1, 4], when: {contry: no}}", r':7: .*is not a parameter. Did you mean "country"'),
        ("epochs: 8", "epochs: {choice: [4, 8]}", r":9: loop.epochs: is the horizon"),
        ("epochs: 8", "epochs: true", r":9: loop.epochs: needs a number"),
        ("epochs: 8", "epochs: 8\n  clip_norm: {uniform: [0, 1]}", r":10: loop.clip_norm: should be greater than 0"),
        ("name: demo", "name: ../x", r":1: name: '../x' cannot name a folder"),
        ("name: demo", "metric: test/loss", r":1: metric: the test split never steers"),
        ("trials: 4", "sampler: grid", r":4: params.lr: sampler: grid cannot list a continuous range"),
        ("trials: 4", "first: [{lr: 5}]", r":11: search.first.0.lr: 5 is outside"),
        ("trials: 4", "budget: {time: soon}", r":11: search.budget.time: needs a length of time"),
        ("  country: no", "  country: [no\n\xa0", r"not valid YAML.*no-break spaces"),
        ("country: no", "country: \x07", r"not valid YAML: unacceptable character #x0007"),
        ("  epochs", "\tepochs", r":9: not valid YAML.*spaces, not tabs"),
        ("country: no", "country: !!python/object/apply:os.getcwd []", r":5: params.country: .*runs no code"),
        ("country: no", "country: &a [*a]", r"over the limit"),
    ],
)
def test_bad_input_names_file_line_key_and_remedy(read, old, new, said):
    with pytest.raises(lb.InputError, match=said):
        read(GOOD.replace(old, new))


ALIASES = "task_args:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
GRID = "".join(f"  p{n}: {{grid: {list(range(10))}}}\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (GOOD + "#" * 1_000_000, "over 1 MB"),
        (GOOD + ALIASES, "aliases expanded"),
        (GOOD.replace("  country: no\n", GRID), "1,000,000,000 cells"),
        (GOOD + "task_args: " + "[" * 5000, r":\d+: nested over 32 deep"),
    ],
    ids=["size", "aliases", "grid", "depth"],
)
def test_what_is_too_big_is_refused_quickly(read, text, said):
    begun = time.process_time()
    with pytest.raises(lb.InputError, match=said):
        read(text)
    assert time.process_time() - begun < 10


def test_overrides_replace_fix_and_add(read):
    sweep = read(GOOD, "params.lr=1e-2", "params.net.depth={choice: [7, 9]}", "resources.workers=2", "loop.epochs=4")
    assert sweep.configuration(sweep.space.middle())["params"] == {"lr": 0.01, "country": "no", "net": {"depth": 9}}
    assert (sweep.resources.workers, sweep.epochs) == (2, 4)


@pytest.mark.parametrize(
    ("override", "said"), [("loop.epoch=4", r'override loop.epoch=4: .*"epochs"'), ("epochs", "Write key=value")]
)
def test_a_bad_override_is_named(read, override, said):
    with pytest.raises(lb.InputError, match=said):
        read(GOOD, override)


def test_a_conditional_parameter_exists_only_with_its_condition(read):
    text = GOOD.replace("country: no", "momentum: {uniform: [0, 1], when: {kind: sgd}}\n  kind: {choice: [sgd, adam]}")
    space = read(text).space
    assert "params.momentum" in space.point(lambda d: d.distribution.at(0))
    assert "momentum" not in space.configuration(space.point(lambda d: d.distribution.at(1)))["params"]
    assert "momentum" not in read(text, "params.kind=adam").space.template["params"]


def test_an_empty_name_is_the_files(read):
    assert read(GOOD.replace("name: demo", "name:")).name == "sweep"


def test_train_takes_each_middle(read):
    single = one_configuration(read(GOOD))
    assert single.name == "demo-train"
    assert single.configuration({})["params"]["lr"] == pytest.approx(10**-2.5)


@pytest.mark.parametrize("name", shipped_sweeps())
def test_shipped_sweeps_are_valid(name):
    assert read_sweep(name).space.dimensions


@pytest.mark.slow
def test_tune_spaces_keep_their_values():
    from ray import tune

    spaces = {
        "a": tune.randint(1, 4),
        "b": tune.quniform(0, 1, 0.25),
        "c": tune.qrandint(2, 8, 2),
        "d": tune.choice([3, 5]),
    }
    sweep = lb.Sweep(name="x", task="grokking", params={**spaces, "e": tune.grid_search([1, 2])}, loop={"epochs": 1})
    for dimension, theirs in zip(sweep.space.dimensions, spaces.values(), strict=False):
        ours = {dimension.distribution.at(n / 100) for n in range(101)}
        assert ours == set(theirs.sample(size=500, random_state=0))
    assert [dimension.key for dimension in sweep.enumerated] == ["params.e"]
    with pytest.raises(lb.InputError, match="no bounds"):
        lb.Sweep(name="x", task="grokking", params={"a": tune.randn()}, loop={"epochs": 1})
