"""The driver's handle on the process that keeps MLflow up to date with the record. Imports no MLflow.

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

from latebloom.logs import is_verbose
from latebloom.storage.store import Store
from latebloom.tracking.location import IMPATIENT, QUIET, Tracker

_SILENT_SECONDS = 90.0

# After a first line with the sweep's and MLflow's addresses, the process takes these lines on its standard input.
SYNC_NOW = "now"
FINISH_LIVE = "live"  # a last pass, while another process is still running the sweep
FINISH = "over"


class SyncProcess:
    def __init__(self, folder: Store, tracker: Tracker) -> None:
        self.model = ""  # the URI of the winner's model, once `wait` has returned
        self.caught_up = False  # likewise
        self._folder = folder
        self._tracker = tracker
        self._hurried = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sync_main", *(["--verbose"] if is_verbose() else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_verbose() else subprocess.DEVNULL,
            env={**QUIET, **IMPATIENT, **os.environ},
            bufsize=0,
            start_new_session=True,  # It has runs to close after a signal has reached the driver's process group.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def start(self) -> None:
        self._send(json.dumps([str(self._folder), self._tracker.uri, self._tracker.artifacts]))

    def catch_up(self) -> None:
        """Ask for a pass now, rather than at the next turn of its clock."""
        self._send(SYNC_NOW)

    def finish(self, live: bool = False) -> None:
        """Ask for a last pass. `live` says that another process is still running the sweep."""
        self._send(FINISH_LIVE if live else FINISH)

    def hurry(self) -> None:
        """Make `wait` give up. Safe in a signal handler."""
        self._hurried = True

    def wait(self) -> list[str]:
        """Wait for the last pass while it makes progress. Returns warnings."""
        answer = self._read_answer() or {"problem": "it did not answer", "warnings": [], "model": ""}
        self.model = answer["model"]
        self.caught_up = not answer["problem"]
        if self.caught_up:
            return answer["warnings"]
        behind = (
            f"MLflow at {self._tracker.shown} is not up to date: {answer['problem']}. "
            "Nothing is lost: `latebloom sync` brings it up to date."
        )
        return [*answer["warnings"], behind]

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(line.encode() + b"\n")

    def _read_answer(self) -> dict[str, Any] | None:
        """The process writes a dot whenever it makes progress, and at last a line of JSON."""
        assert self._process.stdout
        received = b""
        last_heard = time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while not self._hurried and time.monotonic() - last_heard < _SILENT_SECONDS:
                if not selector.select(0.2):
                    continue
                more = self._process.stdout.read(65536)
                if not more:
                    break
                received = (received + more).lstrip(b".")
                if received.endswith(b"\n"):
                    return json.loads(received)
                last_heard = time.monotonic()
        return None
