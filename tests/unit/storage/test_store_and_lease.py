"""Places for results that are out of the ordinary."""

import errno
import fcntl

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
