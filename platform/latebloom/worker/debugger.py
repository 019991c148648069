"""pdb for a trial that trains in this process, where its output and the terminal otherwise belong to the search."""

import bdb
import os
import pdb
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from latebloom.worker.task_loading import users_traceback

_open = threading.Event()
_is_post_mortem_wanted = False


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        super().__init__(stdout=sys.__stdout__, nosigint=True)
        self.use_rawinput = True  # for line editing

    def interaction(self, *arguments: Any) -> None:
        _open.set()
        try:
            with redirect_stdout(sys.__stdout__):
                super().interaction(*arguments)
        finally:
            _open.clear()


def is_open() -> bool:
    return _open.is_set()


@contextmanager
def debugging(post_mortem: bool) -> Iterator[None]:
    """Inside, `breakpoint()` reaches the terminal. With `post_mortem`, so does a trial's error."""
    global _is_post_mortem_wanted
    hook = sys.breakpointhook

    def set_trace(*_: Any, **__: Any) -> None:
        _Debugger().set_trace(sys._getframe(1))

    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = set_trace
    _is_post_mortem_wanted = post_mortem
    try:
        yield
    finally:
        sys.breakpointhook = hook
        _is_post_mortem_wanted = False


def on_error(error: BaseException) -> None:
    """Call it while the error's frames still live."""
    if not _is_post_mortem_wanted or not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
        return
    if error.__traceback__:
        print(f"\n{users_traceback(error)}", end="", file=sys.__stdout__, flush=True)
        debugger = _Debugger()
        debugger.reset()
        debugger.interaction(None, error.__traceback__)
