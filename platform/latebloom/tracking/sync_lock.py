"""One process at a time mirrors a sweep into one MLflow, or each would create the runs that it finds missing."""

import fcntl
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Self

from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker


class SyncLock:
    def __init__(self, folder: Store, tracker: Tracker) -> None:
        name = hashlib.sha256(f"{folder} {tracker.uri}".encode(errors="replace")).hexdigest()[:16]
        self._file = Path(tempfile.gettempdir(), f"latebloom-{os.getuid()}-{name}.lock").open("a")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def take(self) -> bool:
        """False while another process has it."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
