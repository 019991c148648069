"""The package as users get it: from a wheel, and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.checks import assert_whole
from support.commands import run

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, timeout=200, capture_output=True)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_shipped_search_in_an_empty_folder(tmp_path, way):
    source, empty, home = tmp_path / "source", tmp_path / "empty", tmp_path / "venv"
    for name in ("platform", "trainables", "search_spaces"):
        shutil.copytree(PROJECT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (wanted,) = source.glob("dist/*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t"],
        ):
            call("git", *words, cwd=source)
        wanted = f"git+{source.as_uri()}"
    # The dependencies are borrowed by path, which leaves this environment's editable latebloom out of reach.
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_paths()["purelib"])
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    call(home / "bin/python", "-m", "pip", "install", *offline, wanted, cwd=tmp_path)
    shutil.rmtree(source)
    empty.mkdir()
    status, output = run(
        "run", "grokking", "loop.epochs=2", "search.trials=2", cwd=empty, program=[home / "bin/latebloom"]
    )
    assert status == 0 and "Warning: cannot" not in output
    assert_whole(empty / "runs", "grokking", trials=2)
    assert (empty / "runs/grokking/report.html").exists()
    assert run("init", cwd=empty, program=[home / "bin/latebloom"])[0] == 0
