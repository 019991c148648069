"""The record's events are checked on entry, keep their stored names, and change a status only as the table allows."""

import dataclasses
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import latebloom as lb
from latebloom.storage import events
from latebloom.storage.events import Evaluated, TrialEnded, TrialPaused, TrialSampled, TrialStarted
from latebloom.storage.journal import Journal
from latebloom.storage.state import read_state
from latebloom.storage.status import ALLOWED_CHANGES, IllegalStatusChange, TrialStatus
from latebloom.storage.store import Store
from support.released import unpack

TO_REACH = {
    TrialStatus.RUNNING: TrialStarted(trial="t", until=1),
    TrialStatus.PAUSED: TrialPaused(trial="t", detail=""),
    TrialStatus.COMPLETED: TrialEnded(trial="t", reason="max_epochs", detail=""),
    TrialStatus.STOPPED: TrialEnded(trial="t", reason="a callback's own", detail=""),
    TrialStatus.RULED_OUT: TrialEnded(trial="t", reason="skipped", detail="", ruled_out=True),
    **{
        TrialStatus(reason): TrialEnded(trial="t", reason=reason, detail="")
        for reason in ("interrupted", "pruned", "diverged", "error")
    },
}


def sampled(**params):
    return TrialSampled(trial="t", point={}, params=params, loop={}, origin="sampler", rerun_of=None)


def evaluated(epoch, value):
    return Evaluated(trial="t", epoch=epoch, step=epoch, samples=1, seconds=1, metrics={"val/loss": value})


@pytest.fixture
def journal(tmp_path):
    opened = Journal(Store(tmp_path) / "s")
    sweep = lb.Sweep(name="s", task="t.py:T", loop={"epochs": 9}).recorded()
    opened.append(events.SweepOpened(id="x", sweep=sweep, task={}, environment={}))
    yield opened
    opened.close()


def stored_trial(journal):
    journal.flush()
    return read_state(Store(journal.state.folder.path.parent), "s").trials["t"]


def test_every_event_of_a_released_record_is_written_back_with_the_same_names_and_values():
    with unpack() as folder:
        lines = [line for file in folder.glob("runs/*/record/*") for line in file.read_text().splitlines()[1:]]
    stored = [json.loads(line) for line in lines]
    for event in stored:
        assert json.loads(events.encode_event(events.decode_event(event))).items() >= event.items()
    assert set(events.STORED_KINDS.values()) - {event["kind"] for event in stored} <= {
        "lost",
        "removed",
        "warned",
        "logged",
        "read",
        "pausing",
        "imported",
        "retrained",
        "files",
        "timed",
        "learnt_from",
    }


@pytest.mark.parametrize("fields", [{"epoch": "first"}, {"epoch": 1.5}, {"metrics": {"loss": None}}, {"trial": None}])
def test_a_field_of_the_wrong_type_is_refused_where_the_event_is_built(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        dataclasses.replace(evaluated(1, 0.5), **fields)


def test_an_event_that_cannot_be_stored_raises_at_once_and_the_record_goes_on(journal):
    with pytest.raises(TypeError, match="a set cannot be recorded"):
        journal.append(sampled(odd={1}))
    assert not journal.state.trials
    journal.append(sampled(lr=0.1))
    assert stored_trial(journal).params == {"lr": 0.1}


def test_what_is_stored_is_the_event_as_it_was_on_entry(journal):
    widths = [1, 2]
    journal.append(sampled(widths=widths))
    widths.append(3)
    assert stored_trial(journal).params == {"widths": [1, 2]}


def test_any_value_can_be_given_as_the_reason_for_ending(journal):
    for event in (sampled(), TO_REACH[TrialStatus.RUNNING], TrialEnded(trial="t", reason=7, detail=np.float32(0.5))):
        journal.append(event)
    assert (stored_trial(journal).reason, stored_trial(journal).detail) == ("7", "0.5")


@pytest.mark.parametrize(
    "line", [{"kind": "sung"}, {"kind": "started", "trial": "t"}, {"kind": "learnt", "findings": 1}]
)
def test_a_stored_line_that_is_no_event_is_refused_by_file_and_line(journal, tmp_path, line):
    journal.flush()
    (tmp_path / "s/record/00000002.jsonl").write_text(f'{{"format": 1, "events": 1}}\n{json.dumps(line)}\n')
    with pytest.raises(lb.InputError, match=r"00000002\.jsonl:2 is not a valid event"):
        lb.load("s", tmp_path)


def test_the_journal_stores_just_the_status_changes_that_the_table_allows(journal):
    for before, after in itertools.product(TrialStatus, TO_REACH):
        journal.append(sampled())
        if before is not TrialStatus.WAITING:
            journal.append(TO_REACH[TrialStatus.RUNNING])
            journal.append(TO_REACH[before])
        if after in ALLOWED_CHANGES[before]:
            journal.append(TO_REACH[after])
            assert journal.state.trials["t"].status is after
        else:
            with pytest.raises(IllegalStatusChange, match=f"from {before.value} to {after.value}"):
                journal.append(TO_REACH[after])
            assert stored_trial(journal).status is journal.state.trials["t"].status is before


def test_a_failed_trial_can_become_usable_only_by_training_again():
    for status in (TrialStatus.ERROR, TrialStatus.DIVERGED):
        assert all(after.is_failed or after is TrialStatus.RUNNING for after in ALLOWED_CHANGES[status])


def test_a_change_that_an_earlier_release_stored_is_read_though_it_is_no_longer_allowed(journal):
    for event in (sampled(), TO_REACH[TrialStatus.RUNNING], TO_REACH[TrialStatus.ERROR]):
        journal.append(event)
    journal.state.apply(TO_REACH[TrialStatus.PAUSED])
    assert journal.state.trials["t"].status is TrialStatus.PAUSED


@pytest.mark.parametrize("seed", range(20))
def test_a_trials_best_is_the_first_of_its_lowest_finite_values(journal, seed):
    values = np.random.default_rng(seed).choice([math.nan, math.inf, -math.inf, 0.0, 1.0, 2.0], size=5).tolist()
    journal.append(sampled())
    for epoch, value in enumerate(values, 1):
        journal.append(evaluated(epoch, value))
        journal.append(evaluated(epoch, -9.0))  # A retry's repeat never counts.
    finite = [(value, epoch) for epoch, value in enumerate(values, 1) if math.isfinite(value)]
    trial = stored_trial(journal)
    assert (trial.best_value, trial.best_epoch) == min(finite, default=(None, None))


def test_the_manual_lists_every_event_with_its_stored_fields():
    page = (Path(__file__).parents[3] / "docs/record.md").read_text()
    for cls, kind in events.STORED_KINDS.items():
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{kind}` |") and cls.__name__ in line]
        names = {events.STORED_FIELDS.get(field.name, field.name) for field in dataclasses.fields(cls)}
        assert set(re.findall(r"`(\w+)`", row)) >= names - {"time"}
