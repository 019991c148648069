"""A mount that fails for minutes, on a clock that only waiting moves."""

import errno
import itertools
import os
import threading
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.errors import InputError
from latebloom.storage import outages, record_files
from latebloom.storage.events import Evaluated, FindingsUpdated, encode_event
from latebloom.storage.journal import Journal
from latebloom.storage.lease import Lease
from latebloom.storage.outages import StorageFailed, on_storage_wait, without_waiting
from latebloom.storage.record_files import RecordReader, write_record_file
from latebloom.storage.state import read_state
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.worker.protocol import Closed
from support.checks import table
from support.searches import curve, search_locally, sweep_of
from support.tasks import Line, straight


class Mount:
    """Until the clock reaches `mended_at`, opening or listing a path that holds `part` fails."""

    def __init__(self, root):
        self.root, self.now, self.mended_at, self.errors = str(root), 0.0, 0.0, 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def fail(self, seconds, code=errno.EIO, part=""):
        self.code, self.part, self.mended_at = code, part, self.now + seconds

    def guarding(self, real):
        def guarded(path=".", *arguments, **options):
            if self.now < self.mended_at and str(path).startswith(self.root) and self.part in str(path):
                self.errors += 1
                raise OSError(self.code, os.strerror(self.code))
            return real(path, *arguments, **options)

        return guarded


@pytest.fixture
def mount(tmp_path, monkeypatch):
    mount = Mount(tmp_path)
    monkeypatch.setattr(outages, "time", mount)
    monkeypatch.setattr(outages, "_last_notice", -1e9)
    monkeypatch.setattr(Path, "open", mount.guarding(Path.open))
    monkeypatch.setattr(os, "listdir", mount.guarding(os.listdir))
    return mount


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_five_minutes_are_waited_out_and_said_once_a_minute(mount, tmp_path, code, caplog):
    store = Store(tmp_path)
    mount.fail(300, code)
    store.write("a", b"content")
    assert 300 <= mount.now < 310 and mount.errors < 100
    assert len(caplog.messages) == 5 and f"for {tmp_path}, which is failing: {os.strerror(code)}" in caplog.text
    mount.fail(300, code)
    assert store.read("a") == b"content"
    mount.fail(300, code)
    assert store.names() == ["a"]


def test_a_longer_outage_ends_in_an_error(mount, tmp_path):
    mount.fail(10_000)
    with pytest.raises(StorageFailed, match=r"Input/output error, and still so after 36\d s"):
        Store(tmp_path).write("a", b"")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS])
def test_what_waiting_cannot_mend_fails_at_once(mount, tmp_path, code):
    mount.fail(10, code)
    with pytest.raises(OSError, match=os.strerror(code)):
        Store(tmp_path).write("a", b"")
    assert mount.now == 0


def test_a_watcher_hears_of_the_wait_every_second_and_can_end_it(mount, tmp_path):
    heard = [0.0]
    mount.fail(300)
    with on_storage_wait(lambda: heard.append(mount.now) or mount.now > 100), pytest.raises(StorageFailed):
        Store(tmp_path).names()
    assert mount.now < 101 and max(later - earlier for earlier, later in itertools.pairwise(heard)) < 1
    with without_waiting(), pytest.raises(OSError, match="Input/output"):
        Store(tmp_path).names()
    assert mount.now < 101


def test_a_search_goes_through_outages_as_if_there_were_none(mount, tmp_path):
    def break_the_mount(run, messages):
        if messages:
            mount.fail(300 if mount.now >= mount.mended_at else mount.mended_at - mount.now, errno.ESTALE)
        return messages

    run = search_locally(tmp_path, sweep_of(epochs=4, search={"trials": 3}), intercept=break_the_mount)
    assert run.error is None and mount.now > 600
    stored = read_state(Store(tmp_path), "s")
    assert stored.status == "finished" and not any(trial.status.is_failed for trial in stored.trials.values())
    for trial in stored.trials.values():
        assert curve(trial) == straight(Line(), trial.params, epochs=4)[: trial.epochs]
    assert len(table(tmp_path, "s", "trials")) == 3


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_checkpoint_that_cannot_be_read_stops_the_search_and_not_the_trial(mount, tmp_path, code):
    search = {"trials": 1, "scheduler": "none"}
    search_locally(tmp_path, sweep_of(epochs=2, search=search))
    mount.fail(10_000, code, part="epoch_2")
    stopped = search_locally(tmp_path, sweep_of(epochs=4, search=search))
    assert "cannot read" in str(stopped.error) and "the same command then resumes" in str(stopped.error)
    assert stopped.state.trials["t0001"].status is TrialStatus.INTERRUPTED
    mount.fail(0)
    [trial] = search_locally(tmp_path, sweep_of(epochs=4, search=search)).state.trials.values()
    assert curve(trial) == straight(Line(), trial.params, epochs=4)


def test_a_winner_that_cannot_be_read_is_tested_by_the_next_run(mount, tmp_path):
    def break_the_checkpoints(run, messages):
        if any(isinstance(message, Closed) for message in messages):
            mount.fail(10_000, part="model.pt")
        return messages

    sweep = sweep_of(epochs=2, search={"trials": 1, "scheduler": "none"}, tracking={"model": False})
    stopped = search_locally(tmp_path, sweep, intercept=break_the_checkpoints)
    assert "cannot read" in str(stopped.error) and not stopped.state.trials["t0001"].status.is_failed
    mount.fail(0)
    assert search_locally(tmp_path, sweep).state.trials["t0001"].test_metrics


def test_a_record_that_waited_leaves_alone_what_a_successor_wrote_meanwhile(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "_flush_periodically", lambda self: None)
    journal = Journal(Store(tmp_path))
    journal.append(FindingsUpdated(findings="dropped"))
    kept = FindingsUpdated(findings="kept")

    def take_over():
        mount.fail(0)
        write_record_file(Store(tmp_path), 1, [encode_event(kept)])

    mount.fail(100, part=".part")
    with on_storage_wait(take_over):
        journal.close()
    assert journal.overtaken and list(RecordReader(Store(tmp_path)).read()) == [kept]


def test_a_record_file_that_landed_though_its_write_failed_is_not_taken_for_anothers(mount, tmp_path, monkeypatch):
    def land_and_fail(draft, target):
        os.replace(draft, target)
        raise OSError(errno.ETIMEDOUT, "no answer")

    monkeypatch.setattr(Path, "replace", land_and_fail)
    journal = Journal(Store(tmp_path))
    event = journal.append(FindingsUpdated(findings="once"))
    journal.close()
    assert journal.failure is None and list(RecordReader(Store(tmp_path)).read()) == [event]


def test_reading_that_broke_off_within_a_file_repeats_no_event(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(record_files, "_PIECE_BYTES", 50)
    events = [Evaluated(trial="t", epoch=n, step=n, samples=n, seconds=1, metrics={}) for n in range(9)]
    write_record_file(Store(tmp_path), 1, [encode_event(event) for event in events])
    reader, found = RecordReader(Store(tmp_path)), []
    with pytest.raises(InputError, match="cannot read"):
        for event in reader.read():
            found.append(event)
            if len(found) == 3:
                mount.fail(1000)
    mount.fail(0)
    assert found + list(reader.read()) == events


def test_a_lease_is_taken_once_the_mount_is_back(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", mount.guarding(Path.mkdir))
    mount.fail(300)
    with Lease(Store(tmp_path / "s")):
        assert mount.now >= 300


def test_fit_interrupted_during_an_outage_leaves_no_thread_waiting(mount, tmp_path, monkeypatch):
    def tick(seconds):  # slowly enough that the outage outlasts the test
        threading.Event().wait(0.002)
        mount.now += seconds / 10

    def press_ctrl_c():
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    monkeypatch.setattr(mount, "sleep", tick)
    mount.fail(10_000, part="epoch_")
    before = set(threading.enumerate())
    with on_storage_wait(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        lb.fit(Line(), epochs=2, dir=tmp_path, callbacks=[])
    assert mount.now < 300
    for thread in set(threading.enumerate()) - before:
        thread.join(0.2)
    stopped_at = mount.now
    threading.Event().wait(0.05)
    assert mount.now == stopped_at
