import json
import shutil
from pathlib import Path

import pytest

from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store


class Project:
    """A user's folder, a results folder that all nodes share, and what the task has witnessed."""

    def __init__(self, base):
        self.folder, self.dir, self._witness = base / "my project", base / "shared", base / "witness"
        shutil.copytree(Path(__file__).with_name("project"), self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        self._witness.mkdir()

    def command(self, *more):
        return ["latebloom", "run", "sweep.yaml", f"task_args.witness={self._witness}", "--dir", self.dir, *more]

    def starts(self, **matching):
        """Each time that a rank has started or resumed a trial, in order."""
        found = [json.loads(text) for file in sorted(self._witness.glob("*.json")) if (text := file.read_text())]
        return [start for start in found if matching.items() <= start.items()]

    def crawl(self):
        (self._witness / "crawl").touch()

    def hurry(self):
        (self._witness / "crawl").unlink()

    def state(self):
        return fold(RecordReader(Store(self.dir) / "line"))

    def crawling(self):
        """How many trials have five evaluations and the checkpoint of epoch 4 on record."""
        return sum(trial.epochs == 5 and "epoch_4" in trial.checkpoints for trial in self.state().trials.values())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
