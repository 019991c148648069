"""The manual's examples run as written, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest

from latebloom.config.sweep_file import read_sweep
from support.commands import run

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
# A page that starts its own Tuner gets the precautions that it recommends.
OWN_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    """A folder after the README's first steps."""
    folder = tmp_path_factory.mktemp("starter")
    assert run("init", cwd=folder)[0] == 0
    status, output = run("run", "sweep.yaml", "search.trials=6", "loop.epochs=8", cwd=folder)
    assert status == 0 and "fresh seeds" in output and "Test split" in output
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_examples_run(page, starter, private_home):
    (starter / "example.py").write_text("\n".join(blocks(page, "python")))
    environment = {**OWN_RAY, "HOME": str(private_home)}
    assert run("example.py", cwd=starter, program=[sys.executable], env=environment)[0] == 0


def test_the_sweep_pages_files_are_valid(tmp_path):
    whole, conditional = blocks(PROJECT / "docs/sweeps.md", "yaml")
    for text, searched in ((whole, 2), ("task: grokking\nloop: {epochs: 1}\n" + conditional, 3)):
        (tmp_path / "sweep.yaml").write_text(text)
        assert len(read_sweep(tmp_path / "sweep.yaml").space.dimensions) == searched


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
