"""The driver's handle on the process that follows the record into MLflow. Imports no MLflow.

Being a process, it shares no interpreter lock with the search, loads MLflow while Ray starts, and can be given up on
when a server hangs.
"""

import json
import os
import selectors
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, Self

from latebloom.storage.store import Store
from latebloom.tracking.location import IMPATIENT, QUIET, Tracker

_SILENT_SECONDS = 90.0


class SyncProcess:
    def __init__(self, folder: Store, tracker: Tracker) -> None:
        self._folder, self._tracker, self._hurried = folder, tracker, False
        self.model = ""  # the URI of the winner's model, once `wait` has returned
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sync_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**QUIET, **IMPATIENT, **os.environ},
            bufsize=0,
            start_new_session=True,  # It has runs to close after a signal has reached the driver's process group.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(line.encode() + b"\n")

    def follow(self) -> None:
        self._tell(json.dumps([str(self._folder), self._tracker.uri, self._tracker.artifacts]))

    def finish(self, live: bool = False) -> None:
        """Ask for a last pass. `live` says that another process is still running the sweep."""
        self._tell("live" if live else "over")

    def hurry(self) -> None:
        """Make `wait` give up. Safe in a signal handler."""
        self._hurried = True

    def wait(self) -> list[str]:
        """Wait for the last pass while it makes progress. Returns warnings; `caught_up` then tells the outcome."""
        assert self._process.stdout
        said, heard = b"", time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while not self._hurried and time.monotonic() - heard < _SILENT_SECONDS and not said.endswith(b"\n"):
                if selector.select(0.2):
                    if not (more := self._process.stdout.read(65536)):
                        break
                    said, heard = (said + more).lstrip(b"."), time.monotonic()
        silence = {"problem": "it did not answer", "warnings": [], "model": ""}
        answer: dict[str, Any] = json.loads(said) if said.endswith(b"\n") else silence
        self.caught_up, self.model = not answer["problem"], answer["model"]
        behind = (
            f"MLflow at {self._tracker.shown} is not up to date: {answer['problem']}. "
            "Nothing is lost: `latebloom sync` brings it up to date."
        )
        return answer["warnings"] + [behind] * (not self.caught_up)
