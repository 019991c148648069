"""Ctrl-C and SIGTERM during `fit`, held back so that a checkpoint can be saved first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[Callable[[], bool]]:
    """Hold a first Ctrl-C or SIGTERM back until the block ends, so that what is saved is a state between steps.

    Yields a function that says whether one has arrived.
    """
    arrived: list[int] = []
    original_handlers: dict[int, Any] = {}
    if enabled and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if handler not in (None, signal.SIG_IGN):
                original_handlers[number] = handler

    def restore_handlers() -> None:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: Any) -> None:
        arrived.append(number)
        restore_handlers()

    for held in original_handlers:
        signal.signal(held, hold)
    try:
        yield lambda: bool(arrived)
    finally:
        restore_handlers()
    if arrived:
        signal.raise_signal(arrived[0])
