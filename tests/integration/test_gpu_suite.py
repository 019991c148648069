"""`make test-gpu` works on a machine that has little more than torch. Here the CPU stands in for the GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[2]
ABSENT = "ray mlflow optuna typer matplotlib pyarrow scipy sklearn cloudpickle hypothesis datasets peft torchdata"


def make_test_gpu(folder, *variables, **environment):
    # Every Python that starts reads this, so the ranks and the benchmark lack the packages too.
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST", "ARGS"))}
    done = subprocess.run(
        ["make", "test-gpu", f"PYTHON={sys.executable}", f"VENV={folder / 'venv'}", *variables],
        cwd=PROJECT,
        env=inherited | {"PYTHONPATH": str(folder), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert not (folder / "venv").exists()
    return done.returncode, done.stdout


@pytest.mark.timeout(500)
def test_the_whole_suite_runs_without_ray_and_mlflow(tmp_path):
    status, output = make_test_gpu(tmp_path, "ARGS=--device cpu -v")
    assert status == 0, output
    for test in ("test_paused_trials_match", "test_two_ranks_train", "test_two_sharded_ranks_train"):
        assert re.search(rf"{test}.* PASSED", output), output
    for file in ("test_cuda.py", "test_cuda_batches.py", "test_lagging_copies.py", "test_platform.py"):
        assert f"{file}::" in output
    assert "lb.fit" in output and "ratio" in output and "as one stack" in output


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    status, output = make_test_gpu(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status and "needs a GPU" in output and "test session starts" not in output
