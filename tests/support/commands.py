"""Runs `latebloom` as a user would, and watches every process that it starts."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
LATEBLOOM = str(Path(sys.executable).with_name("latebloom"))
# What conftest.py sets for tests that start Ray themselves. The command must do without it.
PRECAUTIONS = (
    "RAY_ENABLE_WINDOWS",
    "RAY_USAGE",
    "MLFLOW_DISABLE_TELEMETRY",
    "DO_NOT_TRACK",
    "GLOO_SOCKET",
    "PYTEST",
    "CI",
)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Command:
    def __init__(self, *arguments, cwd, program=(LATEBLOOM,), env=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="lb-")
        self._log, self._outward = Path(self._scratch.name, "output"), Path(self._scratch.name, "outward")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(PRECAUTIONS)}
        environment |= {"HOME": self._scratch.name, "PYTHONPATH": str(SUPPORT / "guard"), **(env or {})}
        environment["LATEBLOOM_TEST_OUTWARD"] = str(self._outward)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._family, self._listening = {psutil.Process(self.process.pid)}, set()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self):
        while not self._done.wait(0.5):
            with contextlib.suppress(psutil.Error):
                self._family |= set(psutil.Process(self.process.pid).children(recursive=True))
            ours = {process.pid for process in self._family}
            for found in psutil.net_connections("tcp") if len(ours) > 3 else ():
                if found.pid in ours and found.status == psutil.CONN_LISTEN:
                    self._listening.add(found.laddr.ip)

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, seconds=280):
        """The exit status, once no process is left and none is seen to have left loopback."""
        status = self.process.wait(seconds)
        wait_for(lambda: not any(map(_alive, list(self._family))), 90)
        assert self._listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert not self._outward.exists(), self._outward.read_text()
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._done.set()
        self._watcher.join()
        for process in filter(_alive, self._family):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait(30)
        print(self.output)
        self._scratch.cleanup()


def run(*arguments, cwd, **options):
    """The exit status and the output."""
    with Command(*arguments, cwd=cwd, **options) as command:
        return command.finish(), command.output


def write_sweep(folder, params="", search="", epochs=8, more=""):
    """A sweep over the Troubled task, which notes its epochs in the same folder."""
    (folder / "task.py").write_text((SUPPORT / "tasks.py").read_text())
    (folder / "sweep.yaml").write_text(
        f"name: s\ntask: task.py:Troubled\ntask_args: {{notes: .}}\nparams: {{{params}}}\n"
        f"loop: {{epochs: {epochs}, checkpoint_seconds: 0.5}}\nsearch: {{{search}}}\n{more}\n"
    )
