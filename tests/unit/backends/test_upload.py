"""What `--address` sends to a cluster, and how its workers then find the task."""

import zipfile
from pathlib import Path

import pytest
from ray._private.runtime_env.packaging import create_package

from latebloom.backends.ray.upload import relative_to, results_inside
from latebloom.storage.store import Store
from latebloom.worker.task_loading import TaskRef


@pytest.mark.parametrize("dir", [".", "out [1]", "deep/er/runs", "data/../runs"])
def test_an_upload_holds_the_users_files_and_no_results(tmp_path, dir):
    folder = tmp_path / "project"
    own = {"task.py", "data/points.csv"}
    results = [f"{dir}/{name}" for name in ("line/record/00000001.jsonl", "mlflow.db", "mlartifacts/1/model.pt")]
    for name in [*own, *results, "old/first/record/00000001.jsonl", "old/mlflow.db"]:
        Store(folder.joinpath(name).resolve().parent).write(name.rpartition("/")[2], b"x")
    excludes = results_inside(folder, Store(folder / dir))
    create_package(str(folder), tmp_path / "upload.zip", include_gitignore=True, excludes=excludes)
    assert {name for name in zipfile.ZipFile(tmp_path / "upload.zip").namelist() if not name.endswith("/")} == own


@pytest.mark.parametrize(
    ("root", "home", "found"),
    [
        ("/up", "/up", (".", ".")),
        ("/up/tasks", "/up/sweeps", ("tasks", "sweeps")),
        ("/up", "/shared", (".", "/shared")),
    ],
)
def test_only_paths_inside_an_upload_move_with_it(root, home, found):
    moved = relative_to(Path("/up"), TaskRef("task.py", "Line", root, home))
    assert (moved.root, moved.home) == found
