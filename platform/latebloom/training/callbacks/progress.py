"""Shows a trial's progress on standard error."""

import shutil
import sys
import time
from typing import Any, Literal

from latebloom.training.callbacks.statistics import Recorder, row_of
from latebloom.training.events import Ending, Start, Step

_METRICS_SHOWN = 5


class Progress(Recorder):
    """One line that a terminal updates in place, and that a log gets at most every few seconds."""

    def __init__(self, per: Literal["epoch", "batch"] = "epoch") -> None:
        super().__init__(per)
        self._start: Start | None = None
        self._unshown: dict[str, Any] | None = None
        self._next_show_time = 0.0

    def on_fit_start(self, start: Start) -> None:
        self._start = None if start.rank else start

    def on_batch_end(self, step: Step) -> None:
        self._record(row_of(step))

    def _record(self, row: dict[str, Any]) -> None:
        self._unshown = row
        if time.monotonic() >= self._next_show_time:
            self._show()

    def _show(self) -> None:
        row = self._unshown
        self._unshown = None
        start = self._start
        if row is None or start is None:
            return
        live = sys.stderr.isatty()
        self._next_show_time = time.monotonic() + (0.1 if live else 5)
        names = [name for name in row if name.startswith(("val/", "full_train/", "train/"))]
        names.sort(key=lambda name: name != start.metric)  # The goal's metric comes first.
        numbers = "  ".join(f"{name} {row[name]:.4g}" for name in names[:_METRICS_SHOWN])
        line = f"epoch {row['epoch']}/{start.epochs}  step {row['step']}  {numbers}"
        if live:
            line = f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K"
        print(line, end="" if live else "\n", file=sys.stderr, flush=True)

    def on_fit_end(self, ending: Ending | None) -> None:
        self._show()
        if self._start is None:
            return
        if sys.stderr.isatty():
            print(file=sys.stderr)  # Ends the line that was updated in place.
        print(f"{ending.reason}: {ending.detail}" if ending else "paused", file=sys.stderr)
