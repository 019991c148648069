"""Writes a search's report from a process of its own.

matplotlib and Optuna's importances take seconds to import and would stay in the driver's memory. Here they load while
the search runs, and the report is drawn while Ray shuts down.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import Self

from latebloom.logs import is_verbose
from latebloom.results.report import FILE, hide_scikit_learn
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store
from latebloom.worker.library_imports import collector_paused

_PATIENCE_SECONDS = 600.0


class ReportProcess:
    def __init__(self, folder: Store, importance: bool) -> None:
        """`importance` says that the report is likely to rank the parameters."""
        self._folder = folder
        self._hurried = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder), *(["optuna.importance"] if importance else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_verbose() else subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # An interrupted search gets a report too.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def begin(self) -> None:
        """Have it read the record as it now is, and write the report."""
        assert self._process.stdin
        with suppress(OSError):  # `wait` says so if it has died.
            self._process.stdin.write(b"\n")

    def hurry(self) -> None:
        """Make `wait` give up. Safe in a signal handler."""
        self._hurried = True

    def wait(self) -> str | None:
        """Returns what went wrong, if anything."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._hurried and time.monotonic() < deadline:
            try:
                answer, _ = self._process.communicate(timeout=0.2)
            except subprocess.TimeoutExpired:
                continue
            if self._process.returncode == 0:
                return json.loads(answer)
            break
        return f"{self._folder}/{FILE} is not up to date. `latebloom report` writes it."


def _main(location: str, *modules: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # `ray job stop` signals every process of the job.
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for the answer.
    hide_scikit_learn()
    with collector_paused():
        from latebloom.results.report.page import write_report

        for module in modules:
            import_module(module)
    gc.freeze()
    if sys.stdin.readline():  # Without a line, the driver has died.
        problem = write_report(fold(RecordReader(Store(location))))
        os.write(answers, json.dumps(problem).encode())
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
