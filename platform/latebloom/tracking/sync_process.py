"""The driver's handle on the process that keeps MLflow up to date with the record. Imports no MLflow.

Being a process, it shares no interpreter lock with the search, loads MLflow while Ray starts, and can be given up on
when a server hangs.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from latebloom.logs import is_verbose
from latebloom.storage.store import Store
from latebloom.tracking.location import IMPATIENT, QUIET, Tracker

_SILENT_SECONDS = 90.0
_ERROR_LINES = 20

# After a first line with the sweep's and MLflow's addresses, the process takes these lines on its standard input.
SYNC_NOW = "now"
FINISH_LIVE = "live"  # a last pass, while another process is still running the sweep
FINISH = "over"

LOCAL = "--local"  # says that the runs and the registry are both in a SQLite file


def _print(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class SyncProcess:
    """The process writes lines of JSON: `{}` for progress, `say` for the user at once, and at last its `answer`."""

    def __init__(self, folder: Store, tracker: Tracker) -> None:
        self.model = ""  # the URI of the winner's model, once `wait` has returned
        self.caught_up = False  # likewise
        self.left_alone = False  # likewise: the folder is a copy, from which MLflow is not written
        self._folder = folder
        self._tracker = tracker
        self._say: Callable[[str], None] = _print
        self._hurried = False
        self._finishing = False
        self._answer: dict[str, Any] | None = None
        self._last_heard = time.monotonic()
        self._errors: deque[str] = deque(maxlen=_ERROR_LINES)
        flags = ["--verbose"] if is_verbose() else []
        if tracker.database and not os.environ.get("MLFLOW_REGISTRY_URI"):
            flags.append(LOCAL)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sync_main", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**QUIET, **IMPATIENT, **os.environ},
            bufsize=0,
            start_new_session=True,  # It has runs to close after a signal has reached the driver's process group.
        )
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True, name="mlflow-errors")
        self._reader = threading.Thread(target=self._read_messages, daemon=True, name="mlflow")
        self._error_reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finishing = True
        with self._process:
            self._process.kill()
            for thread in (self._reader, self._error_reader):
                if thread.is_alive():
                    thread.join(2)

    def start(self, say: Callable[[str], None] = _print) -> None:
        """`say` is called from a thread with what the user should know at once."""
        self._say = say
        self._reader.start()
        self._send(json.dumps([str(self._folder), self._tracker.uri, self._tracker.artifacts]))

    def catch_up(self) -> None:
        """Ask for a pass now, rather than at the next turn of its clock."""
        self._send(SYNC_NOW)

    def finish(self, live: bool = False) -> None:
        """Ask for a last pass. `live` says that another process is still running the sweep."""
        self._finishing = True
        self._send(FINISH_LIVE if live else FINISH)

    def hurry(self) -> None:
        """Make `wait` give up. Safe in a signal handler."""
        self._hurried = True

    def wait(self) -> list[str]:
        """Wait for the last pass while it makes progress. Returns warnings."""
        self._last_heard = time.monotonic()
        while self._reader.is_alive() and not self._hurried and time.monotonic() - self._last_heard < _SILENT_SECONDS:
            self._reader.join(0.2)
        if self._answer is None:
            return [self._behind("it did not answer" if self._reader.is_alive() else self._crash())]
        self.model = self._answer["model"]
        self.left_alone = self._answer["left_alone"]
        self.caught_up = not self._answer["problem"]
        return self._answer["warnings"] + ([] if self.caught_up else [self._behind(self._answer["problem"])])

    def _behind(self, problem: str) -> str:
        return (
            f"MLflow at {self._tracker.shown} is not up to date: {problem}. "
            "Nothing is lost: `latebloom sync` brings it up to date."
        )

    def _crash(self) -> str:
        self._error_reader.join(2)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        output = "".join(self._errors.copy()).rstrip()
        return f"the sync process ended with status {self._process.returncode}" + (f":\n{output}" if output else "")

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(line.encode() + b"\n")

    def _read_messages(self) -> None:
        for line in _lines(self._process.stdout):
            self._last_heard = time.monotonic()
            message = json.loads(line) if line.startswith("{") and line.endswith("}\n") else {}
            if "answer" in message:
                self._answer = message["answer"]
                return
            if "say" in message:
                self._say(message["say"])
        if not self._finishing:
            self._say(f"Warning: {self._behind(self._crash())}")

    def _read_errors(self) -> None:
        """Libraries log addresses as they are, so even under --verbose nothing is shown before it is censored."""
        for line in _lines(self._process.stderr):
            self._errors.append(self._tracker.censored(line))
            if is_verbose():
                _print(self._errors[-1].rstrip("\n"))


def _lines(pipe: Any) -> Iterator[str]:
    """Through a descriptor of its own, which stays open when the process's pipes are closed."""
    with open(os.dup(pipe.fileno()), errors="backslashreplace") as file:
        yield from file
