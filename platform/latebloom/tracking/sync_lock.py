"""One process at a time syncs a sweep into one MLflow, or each would create the runs that it finds missing."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Self

import filelock

from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker


class SyncLock:
    def __init__(self, folder: Store, tracker: Tracker) -> None:
        location = folder.path.resolve() if folder.path else folder
        name = hashlib.sha256(f"{location} {tracker.uri}".encode(errors="replace")).hexdigest()[:16]
        self._lock = filelock.FileLock(Path(tempfile.gettempdir(), f"latebloom-{os.getuid()}-{name}.lock"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def try_acquire(self) -> bool:
        """False while another process has it."""
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True
