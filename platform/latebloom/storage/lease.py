"""One writer at a time for a folder. A dead owner never blocks the next."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import psutil

from latebloom.errors import InputError
from latebloom.storage.store import Store

_NAME = ".lease"
_BEAT_SECONDS = 3.0
_SILENT_BEATS = 4
_SETTLE_SECONDS = 0.5  # for the note of another that started at the same moment to land
_NOTE_BYTES = 512  # always, as a reader asks for a note's size and then for that much of whichever is there
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Held(InputError):
    pass


class Lease:
    """A file lock on a disk, which the system frees when its owner dies.

    An object store has no locks, nor have some network filesystems, so there the owner keeps rewriting a note: best
    effort against two starts at once. `lost` turns true if another took the place of an owner that had stalled.
    """

    def __init__(self, folder: Store) -> None:
        self._folder = folder
        self._file: IO[str] | None = None
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        self._me |= {"machine": _machine(), "id": uuid.uuid4().hex}
        self.lost = False

    def __enter__(self) -> Self:
        try:
            if not (self._folder.path and self._lock()):
                self._claim()
        except OSError as error:
            raise InputError(
                f"cannot write in {self._folder}: {error.strerror or error}. Check it, or choose another place."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Closing would not do while a forked loader shares the file.
            self._file.close()
            return
        self._released.set()
        self._beating.join(30)
        with suppress(OSError):
            if not self._is_taken():
                self._folder.remove(_NAME)

    def _is_taken(self) -> bool:
        return (_owner(self._folder) or self._me).get("id") != self._me["id"]

    def _refusal(self) -> Held:
        owner = _owner(self._folder) or {}
        who = f"process {owner['pid']} on {owner['host']}" if owner else "another process"
        return Held(f"{self._folder} is already in use by {who}. Wait for it or stop it, or use another name or dir.")

    def _lock(self) -> bool:
        """Returns whether the filesystem has locks."""
        assert self._folder.path
        self._folder.path.mkdir(parents=True, exist_ok=True)
        file = (self._folder.path / _NAME).open("a")
        for _ in range(5):  # `is_held` takes the lock for an instant.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
            except OSError as error:
                file.close()
                if error.errno in _NO_LOCKS:
                    return False
                raise
        else:
            file.close()
            raise self._refusal()
        self._file = file
        with suppress(OSError):  # The name is a courtesy, and a full disk should be reported by the record.
            file.truncate(0)
            os.write(file.fileno(), json.dumps(self._me).encode())
        return True

    def _claim(self) -> None:
        owner = _owner(self._folder)
        if owner and owner.get("machine") == _machine():
            if _lives_here(owner):
                raise self._refusal()
        elif owner:  # Clocks may differ, so watch for a heartbeat instead of reading the time of the last.
            for _ in range(_SILENT_BEATS):
                time.sleep(_BEAT_SECONDS)
                if _owner(self._folder) not in (owner, None):
                    raise self._refusal()
        self._write()
        time.sleep(_SETTLE_SECONDS)
        if self._is_taken():
            raise self._refusal()
        self._beating.start()

    def _write(self) -> None:
        self._folder.write(_NAME, json.dumps({**self._me, "time": time.time()}).encode().ljust(_NOTE_BYTES))

    def _beat(self) -> None:
        while not self.lost and not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                self.lost = self._is_taken()
                if not self.lost:
                    self._write()


def _machine() -> str:
    """Where process ids mean the same. Containers can share a host's name and not its processes."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _owner(folder: Store) -> dict[str, Any] | None:
    try:
        return json.loads(folder.read(_NAME))
    except (FileNotFoundError, ValueError):
        return None


def _lives_here(owner: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["started"]) < 1 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_held(folder: Store) -> bool:
    """Whether a live process is writing there, as far as can be told at once."""
    if folder.path:
        try:
            with (folder.path / _NAME).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                return isinstance(error, BlockingIOError)
        else:
            return False
    owner = _owner(folder)
    if owner and owner.get("machine") == _machine():
        return _lives_here(owner)
    return owner is not None and time.time() - owner.get("time", 0) < _SILENT_BEATS * _BEAT_SECONDS
