"""The package as users get it: from a wheel, and from a git URL."""

import shutil
import subprocess
import sys
import venv

import pytest

from support.checks import assert_whole
from support.commands import run
from support.manual import PROJECT, first_example, run_shell_example

pytestmark = pytest.mark.slow


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, timeout=200, capture_output=True)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_first_example_in_an_empty_folder(tmp_path, way):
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
    (site / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    call(home / "bin/python", "-m", "pip", "install", *offline, wanted, cwd=tmp_path)
    shutil.rmtree(source)
    empty.mkdir()
    latebloom = home / "bin/latebloom"
    output = run_shell_example(first_example(), empty, latebloom)
    assert "Warning: cannot" not in output and "http://127.0.0.1:" in output
    assert_whole(empty / "runs", "starter", trials=24)
    assert (empty / "runs/starter/report.html").exists()
    if way == "wheel":  # pip builds the same wheel from the URL.
        status, output = run("train", "grokking", "loop.epochs=1", cwd=empty, program=[latebloom])
        assert status == 0 and "grokking-train (finished)" in output and "Warning: cannot" not in output
