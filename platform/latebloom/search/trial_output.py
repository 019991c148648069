"""What trials print: on the terminal under their names, and in their logs."""

import time
from collections import Counter
from contextlib import suppress

from latebloom.search.display import Display
from latebloom.storage.outages import without_waiting
from latebloom.storage.state import SweepState
from latebloom.storage.trial_logs import LOG, add_printed, shortened
from latebloom.worker.protocol import Printed

_MOST_SHOWN = 100_000  # characters of a trial in one run, as the terminal may well be a file
_LONGEST_SHOWN = 2000
_WRITE_SECONDS = 1.0
_REMOTE_WRITE_SECONDS = 30.0


class TrialOutput:
    def __init__(self, state: SweepState, display: Display) -> None:
        self._state = state
        self._display = display
        self._unwritten: dict[str, bytes] = {}
        self._shown: Counter[str] = Counter()
        self._next_write = 0.0

    def add(self, printed: Printed) -> None:
        prefix = f"rank {printed.rank}: " if printed.rank else ""
        lines = [prefix + line for line in printed.lines]
        text = "".join(f"{line}\n" for line in lines).encode()
        self._unwritten[printed.trial] = shortened(self._unwritten.get(printed.trial, b"") + text)
        self._show(printed.trial, lines)

    def write_if_due(self) -> None:
        if self._unwritten and time.monotonic() >= self._next_write:
            with suppress(OSError), without_waiting():  # If storage is failing, the journal says so.
                self.write()
            self._next_write = time.monotonic() + (_WRITE_SECONDS if self._state.folder.path else _REMOTE_WRITE_SECONDS)

    def write(self) -> None:
        for trial, text in list(self._unwritten.items()):
            add_printed(self._state.trial_folder(trial), text)
            del self._unwritten[trial]

    def _show(self, trial: str, lines: list[str]) -> None:
        shown = []
        for line in lines:
            if self._shown[trial] >= _MOST_SHOWN:
                break
            shown.append(f"[{trial}] {line[:_LONGEST_SHOWN]}")
            self._shown[trial] += len(shown[-1])
        if shown and self._shown[trial] >= _MOST_SHOWN:
            shown.append(f"[{trial}] The rest is only in {self._state.trial_folder(trial)}/{LOG}.")
        if shown:
            self._display.note("\n".join(shown))
