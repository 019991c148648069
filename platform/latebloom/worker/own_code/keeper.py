"""The process that stands over one trial's command, and ends its whole tree when it is done or the worker is gone."""

import ctypes
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36
_ENDING_SECONDS = 2.0  # between SIGTERM and SIGKILL


def adopt_orphans() -> None:
    """Then even a process that has detached itself stays among this one's descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep(command: int, control: socket.socket) -> None:
    """Sends the command's exit status, or minus its signal, once nothing is left. The worker ends it by closing."""
    woken, waking = socket.socketpair()
    waking.setblocking(False)
    signal.set_wakeup_fd(waking.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    while (status := _reap().get(command)) is None:
        ready, _, _ = select.select([control, woken], [], [])
        if control in ready or signal.SIGTERM in woken.recv(256):
            break
    _end_descendants(command)
    with suppress(OSError):
        control.sendall(str(-signal.SIGTERM if status is None else status).encode())


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[found[0]] = os.waitstatus_to_exitcode(found[1])
    return statuses


def _has_children() -> bool:
    _reap()
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _end_descendants(group: int) -> None:
    _signal_all(group, signal.SIGTERM)
    deadline = time.monotonic() + _ENDING_SECONDS
    while _has_children():
        if time.monotonic() > deadline:
            _signal_all(group, signal.SIGKILL)
        time.sleep(0.005)
    with suppress(OSError):  # where orphans cannot be adopted
        os.killpg(group, signal.SIGKILL)


def _signal_all(group: int, number: int) -> None:
    for process in psutil.Process().children(recursive=True) if _has_children() else ():
        with suppress(psutil.Error):
            process.send_signal(number)
    if sys.platform != "linux":
        with suppress(OSError):
            os.killpg(group, number)
