"""A task that ends the command's own process must not pass for a command that has finished."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from latebloom.errors import SearchError

_CALLERS_OF_TASKS = ("latebloom.worker.", "latebloom.training.", "latebloom.search.dry_run")


@contextmanager
def sudden_exits_reported() -> Iterator[None]:
    """Inside, `sys.exit` and `os._exit` in a task give a message and status 1, and a crash gives a traceback."""
    exit_at_once = os._exit
    process = os.getpid()

    def report_and_exit(status: int) -> NoReturn:
        if os.getpid() != process:  # This is how a forked child ends, such as a DataLoader's.
            exit_at_once(status)
        try:
            sys.stdout.flush()
            os.write(2, os.fsencode(f"error: {_describe(sys._getframe(1), f'os._exit({status})')}\n"))
        finally:
            exit_at_once(1)

    with suppress(OSError, ValueError, RuntimeError):  # There may be no standard error to write to.
        faulthandler.enable()
    os._exit = report_and_exit
    try:
        yield
    except SystemExit as raised:
        frames = [frame for frame, _ in traceback.walk_tb(raised.__traceback__) if _module(frame) != "_sitebuiltins"]
        if not any(_module(frame).startswith(_CALLERS_OF_TASKS) for frame in frames):
            raise
        raise SearchError(_describe(frames[-1], f"sys.exit({raised.code!r})")) from None
    finally:
        os._exit = exit_at_once


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _describe(frame: FrameType, call: str) -> str:
    return (
        f"{frame.f_code.co_filename}:{frame.f_lineno} called {call}, which ended the command before it had finished. "
        "Raise an exception there instead, or lb.Stop in a callback."
    )
