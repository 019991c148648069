"""What trials print, on its way to the driver in whole lines and in bounded amounts. Imports no torch."""

import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from latebloom.worker.protocol import Printed

_LONGEST_LINE = 65_536
_BURST = 2_000_000  # characters that may be sent at once. After them the rate holds.
_PER_SECOND = 10_000
_LAST_LINES = 200  # of those left out, which are sent when the trial leaves its worker
_KEPT_OF_LAST = 1000  # characters of each
_FLUSH_SECONDS = 0.3
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


class LineSplitter:
    """A line that is drawn over and over, as a progress bar is, counts once, as it was left."""

    def __init__(self) -> None:
        self._unfinished = ""

    @property
    def unfinished(self) -> str:
        return _as_shown(self._unfinished)

    def feed(self, text: str) -> list[str]:
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = unfinished[unfinished.rfind("\r", 0, -1) + 1 :][-_LONGEST_LINE:]
        return [_as_shown(line) for line in lines]

    def finish(self) -> list[str]:
        return self.feed("\n") if self._unfinished.strip() else []


def _as_shown(line: str) -> str:
    return _TERMINAL_CODES.sub("", line.rstrip("\r").rpartition("\r")[2][-_LONGEST_LINE:])


class PrintedLines:
    """Any thread may add to it."""

    def __init__(self, send: Callable[[Printed], None], rank: int) -> None:
        self.trial: str | None = None
        self._send = send
        self._rank = rank
        self._lock = threading.RLock()
        self._lines: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._left_out = 0
        self._allowance = 0.0
        self._refilled = 0.0
        self._timer: threading.Timer | None = None
        self._streams: list[_Stream] = []

    def begin(self, trial: str) -> None:
        self.end()
        self.trial = trial
        self._allowance = _BURST
        self._refilled = time.monotonic()

    def turn_to(self, trial: str | None) -> None:
        """Trials that are open together share one allowance."""
        self.end()
        self.trial = trial

    def end(self) -> None:
        with self._lock:
            for stream in self._streams:
                self.add(stream.splitter.finish())
            self._left_out -= len(self._last_lines)
            self._note_gap()
            self._lines += self._last_lines
            self._last_lines.clear()
            self._flush()
            self.trial = None

    def add(self, lines: Iterable[str]) -> None:
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._refilled) * _PER_SECOND, _BURST)
            self._refilled = now
            for line in lines:
                # After a gap it waits for a second's worth, so that gaps are few.
                if self._allowance > (_PER_SECOND if self._left_out else 0):
                    self._note_gap()
                    self._last_lines.clear()
                    self._lines.append(line)
                    self._allowance -= len(line) + 10
                else:
                    self._left_out += 1
                    self._last_lines.append(line[:_KEPT_OF_LAST])
            if self._lines and self._timer is None:
                self._timer = threading.Timer(_FLUSH_SECONDS, self._flush)
                self._timer.daemon = True
                self._timer.start()

    @contextmanager
    def taking_standard_streams(self) -> Iterator[None]:
        """Enter it before the user's code is imported, as a logging handler keeps the stream that it first finds."""
        others = set(threading.enumerate()) - {threading.current_thread()} | {threading.main_thread()}
        self._streams = [_Stream(stream, self, others) for stream in (sys.stdout, sys.stderr)]
        sys.stdout, sys.stderr = self._streams
        try:
            yield
        finally:
            for name, stream in zip(("stdout", "stderr"), self._streams, strict=True):
                if getattr(sys, name) is stream:
                    setattr(sys, name, stream.original)

    def _note_gap(self) -> None:
        if self._left_out:
            self._lines.append(f"[{self._left_out:,} lines are left out]")
        self._left_out = 0

    def _flush(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            lines, self._lines = self._lines, []
            if lines and self.trial:
                self._send(Printed(trial=self.trial, rank=self._rank, lines=lines))


class _Stream:
    """In place of standard output or error. What the `others` write, or any thread between trials, passes through."""

    def __init__(self, original: Any, printed: PrintedLines, others: set[threading.Thread]) -> None:
        self.original = original
        self.splitter = LineSplitter()
        self._printed = printed
        self._others = others
        self._process = os.getpid()

    def _is_a_trials(self) -> bool:
        is_own_thread = threading.current_thread() not in self._others and os.getpid() == self._process
        return self._printed.trial is not None and is_own_thread

    def write(self, text: str) -> int:
        if not self._is_a_trials():
            return self.original.write(text)
        if lines := self.splitter.feed(text):
            self._printed.add(lines)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        return not self._is_a_trials() and self.original.isatty()

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file" and self._is_a_trials():  # rich would write around this stream.
            raise AttributeError(name)
        return getattr(self.original, name)
