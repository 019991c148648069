"""What is too large or cannot be read is refused in a sentence, after little work."""

import pytest

import latebloom as lb
from latebloom.config import document
from latebloom.config.space import Range
from latebloom.config.sweep_file import read_sweep
from support.effort import lines_run

HEAD = "task: t.py:T\nloop: {epochs: 1}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "sweep.yaml"
        path.write_text(text)
        return read_sweep(path, overrides)

    return read


@pytest.mark.slow
def test_a_long_list_is_refused_for_less_work_than_reading_a_fiftieth_of_it(read):
    def refuse():
        with pytest.raises(lb.InputError, match=r"sweep.yaml:3: .*limit of 100,000 values"):
            read(HEAD + f"params: {{x: [{'1,' * 450_000}]}}")

    a_500th = lines_run(lambda: read(HEAD + f"params: {{x: [{'1,' * 900}]}}"))
    assert lines_run(refuse) < 10 * a_500th


def test_reading_stops_at_the_limit_where_the_quick_count_cannot_tell(read, monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 50)
    monkeypatch.setattr(document, "_count_quickly", lambda source: None)
    with pytest.raises(lb.InputError, match="limit of 50 values"):
        read(HEAD + f"params: {{x: [{'1, ' * 60} ]]] not YAML")


def test_commas_in_text_and_the_keys_of_mappings_count_as_no_values(read, monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 50)
    keys = ", ".join(f"k{n}: 1" for n in range(40))
    assert len(read(HEAD + f"params: {{x: '{'1,' * 99}', {keys}}}").params) == 41


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("%YAML 1.3\n---\n" + HEAD, r":1: .*Write %YAML 1.2"),
        ("%YAML 1.0\n---\n" + HEAD, r":1: .*Write %YAML 1.2"),
        ("%YAML 2.0\n---\n" + HEAD, r":1: not valid YAML"),
        (HEAD + r'name: "\UFFFFFFFF"', r":3: .*is no character"),
        (HEAD + r'name: "\U00110000"', r":3: .*is no character"),
        (HEAD + "name: !<%ff> a", r"not valid YAML|not allowed"),
        (HEAD + "name: !%ff a", r"not valid YAML|not allowed"),
        (HEAD + "params: {x: {uniform: [0, 1], step: 1e-320}}", r":3: params.x.step: .*1e\+300 values, the limit"),
        (HEAD + "params: {x: {loguniform: [1e-320, 1]}}", r":3: params.x: .*the limit"),
        (HEAD + f"params: {{x: 0x{'f' * 4000}}}", r":3: params.x: .*not a readable int"),
        (HEAD + f"params: {{? {'a.' * 2000}a : 1}}", r":3: params: .*100 dotted parts, the limit"),
        (HEAD + f"params: {{? {'a' * 20_000} : [{'1,' * 2000}]}}", r"20 MB, the limit"),
        (HEAD + "params: {x: {1: a, true: b}}", r":3: params.x.true: to Python this is the key on line 3"),
        (HEAD + "params: {x: {1: a, '1': b}}", r":3: params.x.1: repeats"),
        (HEAD + "params: {x: {choice: [1], 3: b, c: d}}", r":3: params.x.3: does not go with choice"),
        (f"```yaml\n{HEAD}```", r":1: .*Remove the ``` lines"),
        (HEAD + f"search: {{retries: {10**400}}}", r":3: search.retries: .*the limit"),
        (HEAD + "resources: {cpus: 1e300}", r":3: resources.cpus: .*1000000"),
        (HEAD + "7: 1", r":3: 7: unknown key"),
        (
            HEAD
            + f"params: {{{''.join(f'p{n}: {{int: [0, 1e299]}}, ' for n in range(20))}}}\nsearch: {{sampler: grid}}",
            r"at least 1e\+18 cells, and the limit",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_what_cannot_be_read_is_refused_in_a_sentence(read, text, said):
    with pytest.raises(lb.InputError, match=said) as refusal:
        read(text)
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize(
    "override", ["a." * 3000 + "a=1", "params.x." + "9" * 5000 + "=1", r'name="\UFFFFFFFF"'], ids=len
)
def test_so_is_an_override(read, override):
    with pytest.raises(lb.InputError, match=r"^override "):
        read(HEAD + "params: {x: [1]}", override)


def test_so_is_a_value_given_in_code():
    endless = []
    endless.append(endless)
    for value, said in [
        (endless, "the limit"),
        (range(10**30), "the limit"),
        (10**5000, "the limit"),
        ({(1, 2): 3}, "as a key"),
    ]:
        with pytest.raises(lb.InputError, match=f"params.x: .*{said}"):
            lb.Sweep(name="s", task="t.py:T", loop={"epochs": 1}, params={"x": value})


def chain(length, closed=False):
    params = {f"p{n}": {"choice": [0, 1], "when": {f"p{n + 1}": 1}} for n in range(length)}
    params[f"p{length}"] = {"choice": [0, 1], "when": {"p0": 1} if closed else {}}
    return lb.Sweep(name="s", task="t.py:T", loop={"epochs": 1}, params=params)


@pytest.mark.slow
def test_a_long_chain_of_conditions_works_and_its_probes_do_not_grow_with_it():
    sweep = chain(2000)
    assert len(sweep.space.middle()) == 2001
    assert sweep.space.middle({"params.p1999": 0}) == {"params.p2000": 1, "params.p1999": 0}
    assert sum(map(len, sweep.probes())) < 200_000


def test_a_long_circle_of_conditions_is_refused_briefly():
    with pytest.raises(lb.InputError, match=r"^.{,100}goes in a circle.{,150}$"):
        chain(2000, closed=True)


def test_a_range_of_64_bit_numbers_keeps_to_its_ends():
    seeds = Range(0, 2**64 - 1, integer=True)
    assert (seeds.at(0), seeds.at(1)) == (0, 2**64 - 1)
