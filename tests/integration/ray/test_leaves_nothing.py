"""`lb.search` leaves the caller's process as it found it."""

import sys

import pytest

from support.commands import run
from support.file_searches import write_task

SCRIPT = """
import logging, os, signal, sys, warnings
from latebloom import Sweep, search

def settings():
    return {
        "filters": list(warnings.filters),
        "showwarning": warnings.showwarning,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "hooks": (sys.excepthook, sys.unraisablehook),
        "streams": (sys.stdout, sys.stderr),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }

before = settings()
for epochs in (1, 2):  # The second shows that Ray needs nothing that was taken back.
    sweep = Sweep(name="s", task="task.py:Plane", params={"lr": 0.1}, loop={"epochs": epochs}, search={"trials": 1})
    assert search(sweep, quiet=True).best.epochs == epochs
    changed = [(name, value) for name, value in settings().items() if value != before[name]]
    assert not changed, changed
"""


@pytest.mark.slow
def test_a_search_leaves_no_setting_behind(tmp_path):
    write_task(tmp_path, "")
    status, output = run("-c", SCRIPT, cwd=tmp_path, program=(sys.executable,))
    assert status == 0, output
