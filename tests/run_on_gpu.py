"""`make test-gpu`: every test marked `cuda`, then two benchmarks, in eight minutes at most.

    python tests/run_on_gpu.py [--device cpu] [PYTEST OPTIONS]

It installs nothing and needs neither Ray nor MLflow, so any interpreter with torch and a few small packages will do.
With `--device cpu`, the tests that take the `accelerator` fixture run on the CPU, and the benchmark at its smallest.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
SECONDS = 470
BENCHMARK_SECONDS = 190  # of those
STACK_SECONDS = 90  # of the benchmarks'
UNTIMED_SECONDS = 30  # of the benchmark's: to load torch, and to count waits
PACKAGES = {  # by the name that each is imported under
    "torch": "torch",
    "numpy": "numpy",
    "pytest": "pytest",
    "pydantic": "pydantic",
    "ruamel": "ruamel.yaml",
    "filelock": "filelock",
    "bs4": "beautifulsoup4",
    "psutil": "psutil",
    "rich": "rich",
}


def lay_out_package(folder: Path) -> None:
    """As an installation would. The source tree keeps two of its subpackages outside it."""
    shutil.copytree(PROJECT / "platform/latebloom", folder / "latebloom")
    for name in ("trainables", "search_spaces"):
        shutil.copytree(PROJECT / name, folder / "latebloom" / name)


def files_with_cuda_tests() -> list[str]:
    """Only these are collected, as others import Ray or MLflow."""
    files = sorted(PROJECT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(PROJECT)) for file in files if "mark.cuda" in file.read_text(encoding="utf-8")]


def succeeds(name: str, arguments: list[str], seconds: float) -> bool:
    process = subprocess.Popen([sys.executable, *arguments], cwd=PROJECT, start_new_session=True)
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        print(f"\nStopped the {name} after {seconds:.0f} s.", flush=True)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it has left
        process.wait()


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments, for_pytest = parser.parse_known_args()
    if missing := [package for module, package in PACKAGES.items() if find_spec(module) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another Python: make test-gpu PYTHON=...")
    with tempfile.TemporaryDirectory(prefix="latebloom-gpu-") as scratch:
        packages = Path(scratch, "site-packages")
        lay_out_package(packages)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # so that it runs alike whatever else is installed
        benchmark = ["benchmarks/gpu.py"]
        if arguments.device == "cuda":
            probe = "import sys; from latebloom.worker.gpu import gpu_problem; sys.exit(gpu_problem())"
            if not succeeds("look for a GPU", ["-c", probe], 120):
                sys.exit("make test-gpu needs a GPU, and there is none that torch can use.")
        else:
            benchmark += ["--device=cpu", "--tiny", "--rounds=1"]
        tests = ["-m", "pytest", "-m", "cuda", "-rfEs", f"--accelerator={arguments.device}", *files_with_cuda_tests()]
        passed = {"tests": succeeds("tests", [*tests, *for_pytest], deadline - BENCHMARK_SECONDS - time.monotonic())}
        stack = ["benchmarks/gpu_stack.py", *([] if arguments.device == "cuda" else ["--device=cpu", "--tiny"])]
        passed["stack's benchmark"] = succeeds("stack's benchmark", stack, STACK_SECONDS)
        left = deadline - time.monotonic()
        passed["benchmark"] = succeeds("benchmark", [*benchmark, f"--seconds={left - UNTIMED_SECONDS:.0f}"], left)
    if failed := [name for name, has_passed in passed.items() if not has_passed]:
        sys.exit(f"The {' and the '.join(failed)} failed on {arguments.device}.")
    print(f"The tests and the benchmarks passed on {arguments.device}.")


if __name__ == "__main__":
    main()
