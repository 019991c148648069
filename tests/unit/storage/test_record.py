import shutil
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.storage.events import FindingsUpdated, encode_event
from latebloom.storage.journal import Journal
from latebloom.storage.record_files import RecordReader, write_record_file
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from support.checks import table
from support.commands import SUPPORT
from support.searches import curve, search_locally, sweep_of
from support.tasks import Line, straight

SAMPLES = Path(__file__).parents[2] / "samples"
EVENTS = [FindingsUpdated(findings="größe\n" * n) for n in range(3)]
ENCODED = [encode_event(event) for event in EVENTS]


def test_a_last_file_torn_anywhere_keeps_its_whole_lines(tmp_path):
    folder = Store(tmp_path)
    write_record_file(folder, 1, ENCODED)
    write_record_file(folder, 2, ENCODED)
    last = tmp_path / "record/00000002.jsonl"
    content = last.read_bytes()
    for length in range(0, len(content), 3):
        last.write_bytes(content[:length])
        reader, expected = RecordReader(folder), EVENTS + EVENTS[: max(content[:length].count(b"\n") - 1, 0)]
        assert list(reader.read()) == expected
        assert reader.repair()
        mended = RecordReader(folder)
        assert list(mended.read()) == expected and not mended.repair()


def test_damage_before_the_end_and_a_newer_format_are_refused(tmp_path):
    for number in (1, 2, 3):
        write_record_file(Store(tmp_path), number, ENCODED)
    (tmp_path / "record/00000002.jsonl").unlink()
    with pytest.raises(lb.InputError, match=r"00000002\.jsonl is missing or damaged"):
        list(RecordReader(Store(tmp_path)).read())
    (tmp_path / "record/00000002.jsonl").write_text('{"format": 99, "events": 0}\n')
    with pytest.raises(lb.InputError, match="Upgrade latebloom"):
        list(RecordReader(Store(tmp_path)).read())


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.95])
@pytest.mark.slow
def test_a_search_goes_on_after_losing_the_end_of_its_record(tmp_path, kept):
    search_locally(tmp_path, sweep_of(search={"trials": 3}))
    last = max((tmp_path / "s/record").iterdir())
    last.write_bytes(last.read_bytes()[: int(kept * last.stat().st_size)])
    state = search_locally(tmp_path, sweep_of(search={"trials": 3})).state
    assert len(state.trials) == 3
    for trial in state.trials.values():
        assert curve(trial) == straight(Line(), trial.params, epochs=8)[: trial.epochs]


def test_a_journal_never_replaces_a_file_of_anothers(tmp_path):
    search_locally(tmp_path, sweep_of(search={"trials": 1}))
    stalled, successor = Journal(Store(tmp_path) / "s"), Journal(Store(tmp_path) / "s")
    for journal, findings in ((successor, "kept"), (stalled, "dropped")):
        journal.append(FindingsUpdated(findings=findings))
        journal.close()
    assert stalled.overtaken and not successor.failure
    assert read_state(Store(tmp_path), "s").findings == "kept"


def test_tables_hold_parameters_of_any_type(tmp_path):
    mixed = [1, "two", [3], None]
    search_locally(tmp_path, sweep_of({"lr": 0.01, "größe": {"grid": mixed}, "n": {"deep": 2**70}}, epochs=1))
    rows = table(tmp_path, "s", "trials")
    assert [row["params/größe"] for row in rows] == ["1", "two", "[3]", None]
    assert rows[0]["params/n.deep"] == 2.0**70
    assert {"trial", "epoch", "step", "seconds", "val/loss", "weight_norm/total"} <= table(tmp_path, "s", "metrics")[
        0
    ].keys()


def test_format_1_opens_whole_and_can_be_extended(tmp_path):
    shutil.copytree(SAMPLES / "record_v1", tmp_path / "s")
    shutil.copy(SUPPORT / "tasks.py", tmp_path)
    stored = table(tmp_path, "s", "metrics")
    opened = read_state(Store(tmp_path), "s")
    assert [point for trial in opened.trials.values() for point in curve(trial)] == [
        (row["epoch"], row["val/loss"]) for row in stored
    ]
    assert lb.load("s", tmp_path).best.load_model(task=Line())
    state = search_locally(
        tmp_path, sweep_of(epochs=3, task="tasks:Line", search={"trials": 2, "scheduler": "none"})
    ).state
    assert state.id == opened.id
    for trial in state.trials.values():
        assert dict(curve(trial)) == pytest.approx(dict(straight(Line(), trial.params, epochs=3)), rel=1e-4)


def test_format_2_opens_whole_and_can_be_extended(tmp_path):
    shutil.copytree(SAMPLES / "record_v2", tmp_path / "s")
    shutil.copy(SUPPORT / "tasks.py", tmp_path)
    stored = [
        {name: value for name, value in row.items() if value is not None} for row in table(tmp_path, "s", "metrics")
    ]
    result = lb.load("s", tmp_path)
    trials = sorted(result.trials, key=lambda trial: trial.name)
    rows = [{"trial": trial.name, **row} for trial in trials for row in trial.history]
    assert rows == [{name: value for name, value in row.items() if name != "samples"} for row in stored]
    assert "weight_norm/0.weight" in rows[0]
    assert result.best.params["weights"] == {0: 1.0, 1: 5.0}
    assert any("params.bounds is not searched" in warning for warning in result.warnings)
    assert result._state.params_read == {"params.lr": True}
    assert result._state.trials["t0001"].logged[0].metrics == (("mine", 0.5, 1),)
    assert result.best.load_model(task=Line())
    params = {"weights": {0: 1.0, 1: 5.0}, "bounds": {"min": 0, "max": 1}}
    sweep = sweep_of(params, epochs=3, task="tasks:Line", search={"trials": 2, "scheduler": "none"})
    state = search_locally(tmp_path, sweep).state
    assert state.id == result._state.id
    for trial in state.trials.values():
        assert dict(curve(trial)) == pytest.approx(dict(straight(Line(), trial.params, epochs=3)), rel=1e-4)
