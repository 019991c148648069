"""The reports that `latebloom ui` serves. They are drawn from the record when asked for, so none is out of date."""

import threading
import time

from latebloom.cli.options import find_ladder, find_state
from latebloom.errors import InputError
from latebloom.results.report.page import render
from latebloom.storage.store import Store

_MOST_LOAD = 0.15  # of the time, however many pages reload


class ServedReports:
    def __init__(self, dir: str) -> None:
        self._dir = dir
        self._lock = threading.Lock()  # matplotlib's settings belong to the whole process.
        self._of_running: dict[str, tuple[float, str]] = {}  # by name: until when a page is good, and the page

    def render(self, name: str) -> str:
        if name not in Store(self._dir).names():
            raise InputError(f'there is no sweep "{name}" in {self._dir}.')
        with self._lock:
            begun = time.monotonic()
            until, page = self._of_running.get(name, (0.0, ""))
            if begun >= until:
                page, is_running = self._draw(name)
                if is_running:
                    self._of_running[name] = begun + (time.monotonic() - begun) / _MOST_LOAD, page
            return page

    def _draw(self, name: str) -> tuple[str, bool]:
        if ladder := find_ladder(name, self._dir):
            from latebloom.ladder import report  # Only a ladder needs the laws, which take seconds to load.

            return report.render(ladder), ladder.is_running
        state = find_state(name, self._dir)
        return render(state), state.status == "running"
