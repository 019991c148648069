"""Writes a search's report from a process of its own: again and again while the search runs, and once at its end.

matplotlib takes seconds to import and would stay in the driver's memory. Here the last report is drawn while Ray shuts
down, or after the driver has been killed.
"""

import gc
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Self

import psutil

from latebloom.errors import InputError
from latebloom.logs import is_verbose
from latebloom.results.report import FILE
from latebloom.storage.lease import is_held
from latebloom.storage.outages import without_waiting
from latebloom.storage.record_files import FOLDER, RecordReader
from latebloom.storage.state import SweepState, fold
from latebloom.storage.store import Store
from latebloom.worker.library_imports import collector_paused

_PATIENCE_SECONDS = 600.0
_SHORTEST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 120.0
_MOST_IDLE_LOAD = 0.12  # of one core, where that takes nothing from training
_MOST_BUSY_LOAD = 0.015
_ORPHAN_SECONDS = 60


class ReportProcess:
    def __init__(self, folder: Store) -> None:
        self._folder = folder
        self._hurried = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder)],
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

    def finish(self) -> None:
        """Have it read the record as it now is, and write the report for the last time."""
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


def _follow(reader: RecordReader, state: SweepState) -> bool:
    """Keep the report up to date. Returns True once the driver asks for the last one, and False if it has died."""
    from latebloom.results.report.page import write_report

    written = -math.inf
    cost = 0.0
    pause = 0.0
    while not select.select([sys.stdin], [], [], pause)[0]:
        pause = _SHORTEST_PAUSE_SECONDS
        has_idle_core = sum(100 - percent for percent in psutil.cpu_percent(percpu=True)) > 70  # since the last look
        load = _MOST_IDLE_LOAD if has_idle_core else _MOST_BUSY_LOAD
        if time.monotonic() < written + min(cost / load, _LONGEST_PAUSE_SECONDS):
            continue
        with suppress(InputError), without_waiting():  # The driver says so if storage is failing.
            if fold(reader, state).status == "running":
                begun = time.process_time()
                write_report(state, rewritten_within=_LONGEST_PAUSE_SECONDS)
                cost = time.process_time() - begun
                written = time.monotonic()
    return bool(sys.stdin.readline())


def _main(location: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # `ray job stop` signals every process of the job.
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for the answer.
    with collector_paused():
        from latebloom.results.report.page import write_report
    gc.freeze()
    reader = RecordReader(Store(location))
    state = SweepState(reader.folder)
    if _follow(reader, state):
        os.write(answers, json.dumps(write_report(fold(reader, state))).encode())
        os._exit(0)

    signal.alarm(_ORPHAN_SECONDS)
    time.sleep(0.2)  # The system frees a dead process's lock and its pipes one after the other.
    if fold(reader, state).status == "running":
        state.mark_driver_dead()
    if state.folder.names(FOLDER) and not is_held(state.folder):  # It may have been deleted or resumed already.
        write_report(state)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
