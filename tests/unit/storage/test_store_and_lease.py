"""Places for results that are out of the ordinary."""

import errno
import fcntl
import multiprocessing
import os
import time

import pytest

from latebloom.errors import InputError
from latebloom.storage.lease import Held, Lease, is_held
from latebloom.storage.store import Store


@pytest.mark.parametrize("uri", ["s3://", "s3:///runs", "s3://key:secret@bucket/runs", "s3://bucket?region=x"])
def test_a_uri_that_is_not_a_bucket_and_a_path_is_refused_without_echoing_it(uri):
    with pytest.raises(InputError, match="looks like s3://bucket/runs") as refusal:
        Store(uri)
    assert "secret" not in str(refusal.value)


def test_a_filesystem_without_locks_still_admits_one_writer(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    folder = Store(tmp_path)
    with Lease(folder):
        assert is_held(folder)
        with pytest.raises(Held), Lease(folder):
            pass
    assert not is_held(folder)


def test_a_second_owner_is_refused_by_the_firsts_name_and_looking_creates_nothing(tmp_path):
    folder = Store(tmp_path)
    assert not is_held(folder) and folder.names() == []
    with Lease(folder):
        for _ in range(2):  # The first refusal must not have erased the name.
            with pytest.raises(Held, match=f"in use by process {os.getpid()} "), Lease(folder):
                pass
        assert is_held(folder)
    assert not is_held(folder)


def test_the_lease_excludes_a_run_of_the_released_version_which_takes_flock_on_the_same_file(tmp_path):
    with (tmp_path / ".lease").open("a") as file:
        with Lease(Store(tmp_path)), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(Held), Lease(Store(tmp_path)):
            pass


def test_a_forked_loader_neither_keeps_the_lease_nor_gives_it_up(tmp_path):
    context, folder = multiprocessing.get_context("fork"), Store(tmp_path)
    brief, lasting = (context.Process(target=time.sleep, args=(seconds,), daemon=True) for seconds in (0, 60))
    with Lease(folder):
        brief.start()
        lasting.start()
        brief.join(30)
        assert is_held(folder)
    assert not is_held(folder)
    lasting.kill()
