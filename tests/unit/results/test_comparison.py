"""`latebloom compare`, on records whose every number is known, and once on real searches."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import latebloom as lb
from latebloom.cli.compare import compare
from latebloom.errors import SearchError
from latebloom.results.gap import gap_between
from latebloom.storage import events
from latebloom.storage.record_files import write_record_file
from latebloom.storage.store import Store
from support.searches import search_locally, sweep_of

SAMPLES = Path(__file__).parents[2] / "samples"
LUCK = [0.3, -0.2, 0.0, 0.25, -0.35]  # of five seeds
WOBBLE = [0.004, -0.003, 0.0, 0.002, -0.003]


def on_seeds(mean, wobble=0):
    return [mean + luck + wobble * each for luck, each in zip(LUCK, WOBBLE, strict=True)]


def evaluated(name, value, seconds, epoch=1):
    metrics = {"val/loss": value, "parameters": 5}
    return events.Evaluated(trial=name, epoch=epoch, step=epoch, samples=1, seconds=seconds, metrics=metrics)


def trial(name, value, seconds=1.0, seed=0, rerun_of=None):
    origin = "confirm" if rerun_of else "sampler"
    yield events.TrialSampled(trial=name, point={}, params={}, loop={"seed": seed}, origin=origin, rerun_of=rerun_of)
    yield events.TrialStarted(trial=name, until=1)
    if value is not None:
        yield evaluated(name, value, seconds)
    yield events.TrialEnded(trial=name, reason="diverged" if value is None else "max_epochs", detail="")


def record(
    folder,
    values,
    reruns=None,
    seconds=1.0,
    first_seed=1,
    code="x = 1",
    closed=True,
    before=(),
    trained_on=None,
    **keys,
):
    """A sweep of one-epoch trials t1, t2... with these values. `reruns` has the finalists' values by seed."""
    confirm = {"top": len(reruns), "seeds": 5} if reruns else None
    sweep = {**sweep_of(epochs=1, search={"confirm": confirm}).recorded(), **keys}
    task = events.RecordedTask(sources={"task.py": code})
    opening = {"sweep": sweep, "task": task, "environment": events.Environment()}
    written = [events.SweepOpened(id="given up", **opening), *before, events.SweepOpened(id=str(folder), **opening)]
    for number, value in enumerate(values, 1):
        written += trial(f"t{number}", value, seconds)
    for name, value in (trained_on or {}).items():
        written.append(evaluated(name, value, seconds, epoch=2))
    for finalist, by_seed in (reruns or {}).items():
        for place, value in enumerate(by_seed):
            written += trial(f"{finalist}-s{place + 1}", value, seconds, first_seed + place, finalist)
    if closed:
        written.append(events.SweepClosed(status="finished", detail="", findings=None, paused={}))
    write_record_file(Store(folder), 1, [events.encode_event(event) for event in written])


@pytest.fixture
def compared(tmp_path, capsys):
    """Returns the JSON, with what the command prints for people as `text`."""

    def run(a="a", b="b", **options):
        capsys.readouterr()
        compare(str(a), str(b), str(tmp_path), **options)
        text = capsys.readouterr().out
        compare(str(a), str(b), str(tmp_path), as_json=True, **options)
        data = json.loads(capsys.readouterr().out)
        assert data["verdict"] in text
        return {**data, "text": text}

    return run


def keyed(values, first=0):
    return {str(key): float(value) for key, value in enumerate(values, first)}


def test_intervals_are_scipys():
    a, b = np.random.default_rng(0).normal(size=(2, 7)) * [[1], [3]]
    for gap, expected in (
        (gap_between(keyed(a), keyed(b), (3, 4)), stats.ttest_rel(b, a)),
        (gap_between(keyed(a), keyed(b[:4]), (4, 1)), stats.ttest_rel(b[:4], a[:4])),
        (gap_between(keyed(a), keyed(b[:4], first=6), (4, 4)), stats.ttest_ind(b[:4], a, equal_var=False)),
    ):
        assert (gap.interval.low, gap.interval.high) == pytest.approx(expected.confidence_interval(0.95))
        assert (gap.adjusted.low, gap.adjusted.high) == pytest.approx(expected.confidence_interval(1 - 0.05 / 4))


@pytest.mark.slow
@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("choices", [(1, 1), (3, 3), (10, 1), (20, 5)])
def test_equal_sweeps_are_called_different_one_time_in_twenty_at_most(choices, paired):
    generator = np.random.default_rng(0)
    calls = 0
    for _ in range(2000):
        luck = generator.normal(size=5) * paired
        finalists = [luck + generator.normal(size=(count, 5)) for count in choices]
        a, b = (each[each.mean(1).argmin()] for each in finalists)
        calls += gap_between(keyed(a), keyed(b, first=0 if paired else 5), choices).is_clear
    assert calls <= stats.binom.ppf(0.99, 2000, 0.05)


@pytest.mark.parametrize(("mode", "better"), [("min", "b"), ("max", "a")])
def test_pairing_finds_a_lead_that_unpaired_seeds_hide(tmp_path, compared, mode, better):
    record(tmp_path / "a", [1.0], {"t1": on_seeds(1.0)}, mode=mode)
    record(tmp_path / "b", [1.1], {"t1": on_seeds(0.9, 1)}, mode=mode)
    record(tmp_path / "c", [1.1], {"t1": on_seeds(0.9, 1)}, mode=mode, first_seed=10)
    paired, unpaired = compared(), compared(b="c")
    assert (paired["winner"], compared("b", "a")["winner"]) == (better, better)
    assert f"{better} is better, by 0.1 in val/loss on 5 paired seeds (95% interval 0.0962 to 0.104)" in paired["text"]
    assert (unpaired["outcome"], unpaired["winner"], unpaired["at_end"]["gap"]["paired"]) == ("tie", None, False)


def test_the_best_of_several_finalists_must_lead_by_more(tmp_path, compared):
    lucky = on_seeds(0.995, 1)
    assert 0.05 / 3 < stats.ttest_rel(lucky, on_seeds(1.0)).pvalue < 0.05
    record(tmp_path / "a", [1.0] * 3, {"t1": on_seeds(1.0)})
    record(tmp_path / "b", [1.0] * 3, {"t1": lucky})
    record(tmp_path / "c", [1.0] * 3, {"t1": on_seeds(1.0), "t2": lucky, "t3": on_seeds(1.01)})
    assert (compared()["outcome"], compared(b="c")["outcome"]) == ("better", "tie")


def test_a_winner_found_after_equal_compute_counts_only_at_the_end(tmp_path, compared):
    given_up = list(trial("t1", float("nan"), seconds=50))
    record(tmp_path / "a", [2.0, 1.0], {"t2": on_seeds(1.0)})
    record(tmp_path / "b", [1.5, 3.0, 0.5], {"t3": on_seeds(0.5, 1), "t1": on_seeds(1.5, 1)}, before=given_up)
    record(tmp_path / "c", [1.5, 3.0, 0.5], {"t3": on_seeds(0.5, 1)})
    data = compared()
    assert (data["winner"], data["at_end"]["winner"], data["at_equal"]["seconds"]["budget"]) == ("a", "b", 2)
    assert "At equal compute the best of b was t1. In the end it was t3." in data["text"]
    then = compared(b="c")["at_equal"]["seconds"]
    assert (then["outcome"], then["ahead"], then["values"]) == ("uncertain", "a", [1.0, 1.5])


@pytest.mark.parametrize(("rerun", "winner", "named"), [(0.5, "b", "t2"), (1.5, None, "t1")])
def test_a_runner_up_of_that_time_can_win_for_its_sweep_but_not_lose(tmp_path, compared, rerun, winner, named):
    record(tmp_path / "a", [2.0, 1.0], {"t2": on_seeds(1.0)})
    record(tmp_path / "b", [0.6, 0.7, 0.1], {"t3": on_seeds(0.1, 1), "t2": on_seeds(rerun, 1)}, trained_on={"t2": 0.3})
    then = compared()["at_equal"]["seconds"]
    assert (then["winner"], then["contenders"][1]["trial"]) == (winner, named)


def test_both_units_are_shown_and_the_resources_choose_between_them(tmp_path, compared):
    record(tmp_path / "a", [3.0, 2.0, 1.0])
    record(tmp_path / "b", [2.5, 1.5], seconds=3)
    record(tmp_path / "gpu", [2.5], seconds=2, resources={"workers": 2, "cpus": 1, "gpus": 1})
    data = compared()
    assert [(each["budget"], each["values"]) for each in data["at_equal"].values()] == [(3, [1, 2.5]), (2, [2, 1.5])]
    assert "a is ahead at equal seconds, and b at equal epochs" in data["text"]
    assert (data["unit"], compared(by="epochs")["unit"]) == ("seconds", "epochs")
    data = compared(b="gpu")
    assert (data["unit"], data["at_equal"]["seconds"]["verdict"]) == ("epochs", "gpu had no result yet.")


@pytest.mark.parametrize(
    ("reruns", "said"),
    [
        (None, "may be luck"),
        ({"t1": [0.5] * 5}, "by the same on each"),
        ({"t1": [*on_seeds(0.5, 1)[:4], None]}, "leaves out 1 seed on which it failed"),
    ],
    ids=["one seed", "no spread", "diverged"],
)
def test_a_lead_without_evidence_wins_nothing(tmp_path, compared, reruns, said):
    record(tmp_path / "a", [1.0], {"t1": [1.0] * 5})
    record(tmp_path / "b", [0.5], reruns)
    data = compared()
    assert (data["outcome"], data["winner"], data["at_end"]["ahead"]) == ("uncertain", None, "b")
    assert said in data["verdict"]


def test_the_same_difference_on_seeds_that_move_both_is_a_win(tmp_path, compared):
    record(tmp_path / "a", [1.0], {"t1": on_seeds(1.0)})
    record(tmp_path / "b", [0.5], {"t1": on_seeds(0.5)})
    data = compared()
    assert (data["outcome"], data["winner"]) == ("better", "b")


def test_what_differs_is_listed_and_what_limits_the_answer_is_noted(tmp_path, compared):
    record(tmp_path / "a", [1.0])
    record(tmp_path / "same", [1.0], code="x = 1  # a comment", name="other")
    search = {"confirm": None, "learn_from": ["a"], "trials": 6}
    goals = {"objectives": {"val/loss": "min", "parameters": "min"}, "constraints": {"val/loss": {"max": 9}}}
    record(tmp_path / "b", [0.9], code="x = 2", closed=False, search=search, params={"lr": 0.1}, **goals)
    assert compared(b="same")["differences"] == []
    data = compared()
    found = {(each["kind"], each["key"]) for each in data["differences"]}
    assert found >= {("code", "task.py"), ("space", "params.lr"), ("setting", "constraints.val/loss.max")}
    for said in ("b has not finished", "b learnt from a", "one objective", "constraints differ", "the same data"):
        assert said in data["text"]


def test_what_cannot_be_compared_is_refused(tmp_path, compared):
    record(tmp_path / "a", [1.0])
    record(tmp_path / "other", [1.0], metric="val/error")
    record(tmp_path / "upward", [1.0], mode="max")
    record(tmp_path / "empty", [], closed=False)
    record(tmp_path / "failed", [None])
    for name, error, said in (
        ("other", lb.InputError, "a is ranked by val/loss and other by val/error"),
        ("upward", lb.InputError, "upward maximises"),
        ("upwart", lb.InputError, 'Did you mean "upward"'),
        ("empty", SearchError, "empty .interrupted. has no trial with a usable"),
        ("failed", SearchError, "failed .finished. has no trial with a usable"),
    ):
        with pytest.raises(error, match=said):
            compared(b=name)


@pytest.mark.parametrize("sample", ["record_v1", "record_v2", "record_v3"])
def test_an_old_sweep_ties_with_itself_by_name_or_path(tmp_path, compared, monkeypatch, sample):
    shutil.copytree(SAMPLES / sample / "record", tmp_path / "a/record")
    monkeypatch.chdir(tmp_path / "a")
    for other in ("a", ".", f"{SAMPLES / sample}/"):
        data = compared(b=other)
        assert (data["outcome"], data["differences"], "one sweep" in data["text"]) == ("tie", [], True)


@pytest.mark.slow
def test_real_sweeps_are_paired_on_their_reruns(tmp_path, compared):
    results = []
    for folder, rates in (("slow", [1e-5, 1e-4]), ("fast", [0.1, 1e-3, 1e-4])):
        search = {"scheduler": "none", "trials": len(rates), "confirm": {"top": 1, "seeds": 4}}
        search_locally(tmp_path / folder, sweep_of({"lr": {"grid": rates}}, epochs=3, search=search))
        results.append(lb.load("s", tmp_path / folder).finalists[0].values)
    data = compared(tmp_path / "slow/s", tmp_path / "fast/s", by="epochs")
    equal = data["at_equal"]["epochs"]
    expected = stats.ttest_rel(results[1], results[0]).confidence_interval()
    assert (equal["gap"]["interval"]["low"], equal["gap"]["interval"]["high"]) == pytest.approx(expected)
    assert (equal["budget"], data["winner"]) == (6, str(tmp_path / "fast/s"))


def test_folds_are_paired_at_the_best_epoch_of_the_mean_curve(tmp_path, compared):
    folds = {"a": on_seeds(1.0), "b": on_seeds(0.9, 1)}
    for name, by_fold in folds.items():
        order = range(5) if name == "a" else range(4, -1, -1)
        average_over = {"fold": list(order), "loop.seed": [0, 1]}
        members = [{"params.fold": fold, "loop.seed": seed} for fold in order for seed in (0, 1)]
        sampled = {"point": {}, "params": {}, "loop": {}, "origin": "sampler", "rerun_of": None}
        sweep = sweep_of(epochs=2, search={"average_over": average_over}).recorded()
        written = [
            events.SweepOpened(id=name, sweep=sweep, task=events.RecordedTask(), environment=events.Environment()),
            events.TrialSampled(trial="t1", members=members, **sampled),
        ]
        for number, member in enumerate(members, 1):
            value = by_fold[member["params.fold"]] + (0.05 if member["loop.seed"] else -0.05)
            later = 0.0 if number == 1 else 5.0  # One run's own best is not the mean's.
            written += [evaluated(f"t1-m{number}", value, 1.0), evaluated(f"t1-m{number}", later, 1.0, epoch=2)]
        write_record_file(Store(tmp_path / name), 1, [events.encode_event(event) for event in written])
    data = compared()
    interval = data["at_end"]["gap"]["interval"]
    expected = stats.ttest_rel(folds["b"], folds["a"]).confidence_interval()
    assert (interval["low"], interval["high"]) == pytest.approx(expected)
    assert data["winner"] == "b"
