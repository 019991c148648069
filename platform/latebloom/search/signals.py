"""Ctrl-C, SIGTERM and their kin: at once before training starts, and after saving once it has."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self

from latebloom.errors import Interrupted


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._respond: Callable[[], None] | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handled = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # A hang-up that is ignored means nohup.
                handled.append(signal.SIGHUP)
            self._before = {number: signal.signal(number, self._handle) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer_to(self, respond: Callable[[], None]) -> None:
        """From now on a signal calls this instead of raising. Also takes back a handler that Ray has replaced."""
        self._respond = respond
        self.take_back()

    def stop_deferring(self) -> None:
        """Between one search and the next. Raises for a signal that came too late to stop the last."""
        self._respond = None
        self.take_back()
        if self.received:
            raise Interrupted(self.received)

    def take_back(self) -> None:
        """`ray.init` replaces the handler of SIGTERM. Tune replaces that of SIGUSR1, and ends as if all were done."""
        for number in self._before:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        self.received = self.received or number
        if self._respond is None:
            raise Interrupted(number)
        self._respond()
