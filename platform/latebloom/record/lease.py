"""One writer at a time for a folder. A dead owner never blocks the next."""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import IO, Any, Self

import psutil

from ..errors import InputError
from .store import Store

_NAME = ".lease"
_BEAT_SECONDS = 3.0
_SILENT_BEATS = 4


class Held(InputError):
    pass


class Lease:
    """A file lock on a disk, which the system frees when its owner dies.

    An object store has no locks, so there the owner keeps rewriting a note: best effort against two starts at once.
    """

    def __init__(self, folder: Store) -> None:
        self._folder = folder
        self._file: IO[str] | None = None
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}

    def __enter__(self) -> Self:
        try:
            self._lock() if self._folder.path else self._claim()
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
            self._folder.remove(_NAME)

    def _refusal(self) -> Held:
        owner = _owner(self._folder) or {}
        who = f"process {owner['pid']} on {owner['host']}" if owner else "another process"
        return Held(f"{self._folder} is already in use by {who}. Wait for it or stop it, or use another name or dir.")

    def _lock(self) -> None:
        assert self._folder.path
        self._folder.path.mkdir(parents=True, exist_ok=True)
        file = (self._folder.path / _NAME).open("a")
        for _ in range(5):  # `is_held` takes the lock for an instant.
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            file.close()
            raise self._refusal()
        self._file = file
        with suppress(OSError):  # The name is a courtesy, and a full disk should be reported by the record.
            file.truncate(0)
            os.write(file.fileno(), json.dumps(self._me).encode())

    def _claim(self) -> None:
        owner = _owner(self._folder)
        if owner and owner["host"] == self._me["host"]:
            if _lives_here(owner):
                raise self._refusal()
        elif owner:  # Clocks may differ, so watch for a heartbeat instead of reading the time of the last.
            for _ in range(_SILENT_BEATS):
                time.sleep(_BEAT_SECONDS)
                if _owner(self._folder) not in (owner, None):
                    raise self._refusal()
        self._write()
        if (_owner(self._folder) or {}).get("started") != self._me["started"]:
            raise self._refusal()
        self._beating.start()

    def _write(self) -> None:
        self._folder.write(_NAME, json.dumps({**self._me, "beat": uuid.uuid4().hex, "time": time.time()}).encode())

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                self._write()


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
            return isinstance(error, BlockingIOError)
        return False
    owner = _owner(folder)
    if owner and owner["host"] == socket.gethostname():
        return _lives_here(owner)
    return owner is not None and time.time() - owner["time"] < _SILENT_BEATS * _BEAT_SECONDS
