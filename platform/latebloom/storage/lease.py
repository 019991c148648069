"""One writer at a time for a folder. A dead owner never blocks the next."""

import errno
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import filelock
import psutil

from latebloom.errors import InputError
from latebloom.storage.outages import patiently, without_waiting
from latebloom.storage.store import Store

NAME = ".lease"
_BEAT_SECONDS = 3.0
_SILENT_BEATS = 4
_SETTLE_SECONDS = 0.5  # for the note of another that started at the same moment to land
_NOTE_BYTES = 512  # always, as a reader asks for a note's size and then for that much of whichever is there
_PROBE_SECONDS = 0.25  # to wait for the lock, which `is_held` takes for an instant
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
        self._file_lock: filelock.BaseFileLock | None = None
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self.id = uuid.uuid4().hex
        self._note = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "machine": _machine(),
            "id": self.id,
        }
        self.lost = False

    def __enter__(self) -> Self:
        path = self._folder.path
        try:
            if not (path and patiently(partial(self._lock, path), self._folder.location)):
                self._claim()
        except OSError as error:
            raise InputError(
                f"cannot write in {self._folder}: {error.strerror or error}. Check it, or choose another place."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._file_lock:
            with suppress(OSError):
                self._file_lock.release()
            return
        self._released.set()
        self._beating.join(30)
        with suppress(OSError), without_waiting():
            if not self._is_taken():
                self._folder.remove(NAME)

    def _is_taken(self) -> bool:
        owner = _owner(self._folder) or self._note
        return owner.get("id") != self._note["id"]

    def _refusal(self) -> Held:
        owner = _owner(self._folder) or {}
        who = f"process {owner['pid']} on {owner['host']}" if owner else "another process"
        return Held(f"{self._folder} is already in use by {who}. Wait for it or stop it, or use another name or dir.")

    def _lock(self, path: Path) -> bool:
        """Returns whether the filesystem has locks."""
        path.mkdir(parents=True, exist_ok=True)
        # filelock's own fallback would outlive an owner that died on another machine.
        lock = filelock.FileLock(path / NAME, thread_local=False, fallback_to_soft=False, on_acquired=self._sign)
        try:
            lock.acquire(timeout=_PROBE_SECONDS)
        except filelock.Timeout:
            raise self._refusal() from None
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            raise
        self._file_lock = lock
        return True

    def _sign(self, descriptor: int) -> None:
        with suppress(OSError):  # The name is a courtesy, and a full disk should be reported by the record.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, json.dumps(self._note).encode())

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
        self._folder.write(NAME, json.dumps({**self._note, "time": time.time()}).encode().ljust(_NOTE_BYTES))

    def _beat(self) -> None:
        while not self.lost and not self._released.wait(_BEAT_SECONDS):
            # A write that waited out an outage could replace the note of a successor.
            with suppress(OSError), without_waiting():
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
        return json.loads(folder.read(NAME))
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
        path = folder.path / NAME
        try:
            # By descriptor, so that looking creates no file and, but on NFS, needs no right to write.
            with path.open("rb+" if os.access(path, os.W_OK) else "rb") as file:
                return not filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError as error:
            if error.errno not in (*_NO_LOCKS, errno.EBADF):
                return False
    owner = _owner(folder)
    if owner is None:
        return False
    if owner.get("machine") == _machine():
        return _lives_here(owner)
    if "time" not in owner:  # It took a lock that cannot be tried from here, so nothing shows that it has died.
        return True
    return time.time() - owner["time"] < _SILENT_BEATS * _BEAT_SECONDS


def holder(folder: Store) -> str | None:
    """The `id` of the lease, if a live process has it."""
    owner = _owner(folder) if is_held(folder) else None
    return owner.get("id") if owner else None
