"""The samples that commit 2573fcb stored (tests/samples/released_v1), and the numbers that it gave for them."""

import hashlib
import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

import latebloom as lb

SAMPLES = Path(__file__).parents[1] / "samples/released_v1"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
FROZEN_AT = "/tmp/latebloom-sample-frozenv1"
# Pickles hold code that only the Python that made them can run.
needs_the_samples_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample is of Python 3.11")


def _tuner_id(folder):
    return hashlib.sha256(f"{folder}/tuned/own".encode()).hexdigest()[:32]


@contextmanager
def unpack():
    """Yields a working directory that holds the samples, as if they had been made there.

    Databases and pickles hold absolute paths, so the new path is as long as the old and replaces it byte for byte.
    """
    with tempfile.TemporaryDirectory(prefix="latebloom-sample-", dir="/tmp") as folder, chdir(folder):
        assert len(folder) == len(FROZEN_AT)
        shutil.copytree(SAMPLES / "project", folder, dirs_exist_ok=True)
        shutil.copy(SAMPLES / "trainable.pkl", folder)
        with tarfile.open(SAMPLES / "stored.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        swaps = [
            (FROZEN_AT, folder),
            (FROZEN_AT.encode().hex(), folder.encode().hex()),  # Tune keeps pickles as hex in JSON.
            (_tuner_id(FROZEN_AT), _tuner_id(folder)),
        ]
        for file in Path(folder).rglob("*"):
            if file.is_file() and file.suffix not in (".pt", ".pth", ".parquet"):  # These have checksums.
                content = file.read_bytes()
                for old, new in swaps:
                    content = content.replace(old.encode(), new.encode())
                file.write_bytes(content)
        modules, path = set(sys.modules), list(sys.path)
        try:
            yield Path(folder)
        finally:
            sys.path[:] = path
            for name in [name for name in sys.modules.keys() - modules if name.startswith("released_task")]:
                del sys.modules[name]


# Which trials are sampled next, and which go on, is for today's algorithms to choose.
JUST_THE_STORED = ["search.scheduler=none", "search.trials=13"]


def assert_sweep_is(expected, dir="runs"):
    """The same trials in the same order. Another processor may round training differently."""
    result = lb.load("sweep", dir)
    assert [trial.name for trial in result.trials] == list(expected["trials"])
    for trial in result.trials:
        wanted = expected["trials"][trial.name]
        assert (trial.state, trial.reason) == (wanted["state"], wanted["reason"])
        assert trial.params == pytest.approx(wanted["params"], rel=1e-9)
        curve = [[row["epoch"], row["val/loss"], row["val/noise"]] for row in trial.history]
        assert curve == [pytest.approx(row, rel=1e-4) for row in wanted["curve"]]
    assert [finalist.trial for finalist in result.finalists] == list(expected["finalists"])
    for finalist in result.finalists:
        assert finalist.values == pytest.approx(expected["finalists"][finalist.trial], rel=1e-4)
    assert result.best.test == pytest.approx(expected["test"], rel=1e-4)


def assert_sweep_goes_on(dir="runs"):
    """After a resume with `JUST_THE_STORED`: its trials, their reruns and the test give the release's numbers."""
    result = lb.load("sweep", dir)
    trials = {trial.name: trial for trial in result.trials}
    assert trials.keys() == EXPECTED["interrupted"]["trials"].keys()
    for name in EXPECTED["interrupted"]["trials"]:
        wanted = EXPECTED["resumed"]["trials"][name]
        assert trials[name].params == pytest.approx(wanted["params"], rel=1e-9)
        curve = [[row["epoch"], row["val/loss"], row["val/noise"]] for row in trials[name].history]
        assert curve[: len(wanted["curve"])] == [pytest.approx(row, rel=1e-4) for row in wanted["curve"]]
    assert {each.trial: each.values for each in result.finalists} == {
        name: pytest.approx(values, rel=1e-4) for name, values in EXPECTED["resumed"]["finalists"].items()
    }
    assert result.best.test == pytest.approx(EXPECTED["resumed"]["test"], rel=1e-4)
