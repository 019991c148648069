"""A task that ends its process is never taken for a success."""

import signal

import pytest

from support.commands import run
from support.file_searches import write_task

pytestmark = [pytest.mark.faults, pytest.mark.slow]


def write_sweep(folder):
    (folder / "sweep.yaml").write_text("name: s\ntask: task.py:Exits\nparams: {lr: 0.1}\nloop: {epochs: 1}\n")


@pytest.mark.parametrize(
    ("command", "statement", "status", "said"),
    [
        ("train", "os._exit(0)", 1, "called os._exit(0)"),
        ("check", "sys.exit(0)", 1, "called sys.exit(0)"),
        ("check", "os.kill(os.getpid(), 11)", -signal.SIGSEGV, "in model"),
    ],
)
def test_an_exit_in_a_task_is_reported_with_its_place(tmp_path, command, statement, status, said):
    write_sweep(tmp_path)
    write_task(tmp_path, f"import os, sys\nclass Exits(Plane):\n    def model(self, hp):\n        {statement}\n")
    found, output = run(command, "sweep.yaml", cwd=tmp_path)
    assert found == status and said in output and "task.py" in output


@pytest.mark.parametrize(("command", "status", "said"), [("check", 1, "task.py:2 called"), ("run", 2, "ended Python")])
def test_an_exit_while_the_task_is_imported_is_reported(tmp_path, command, status, said):
    write_sweep(tmp_path)
    (tmp_path / "task.py").write_text("import os\nos._exit(0)\n")
    found, output = run(command, "sweep.yaml", cwd=tmp_path)
    assert found == status and said in output and "Traceback" not in output
