"""Sending a task's folder to a cluster: whether to, what to leave out, and where workers then find the task."""

import re
import sysconfig
from dataclasses import replace
from pathlib import Path

from latebloom.storage.store import Store
from latebloom.worker.task_loading import TaskRef


def needs_upload(reference: TaskRef) -> bool:
    """Whether the task lies in a folder of the user's, which workers would not otherwise have."""
    if reference.command:
        return True
    installed = reference.module.startswith("latebloom.") or reference.root.startswith(sysconfig.get_paths()["purelib"])
    if installed or reference.pickled:
        return False
    top = reference.module if reference.module.endswith(".py") else reference.module.split(".")[0]
    path = Path(reference.root, top)
    return path.exists() or path.with_suffix(".py").exists()


def results_inside(folder: Path, results: Store) -> list[str]:
    """Patterns for what an upload of the folder leaves out: DIR, and what other sweeps have left near its top."""
    folder = folder.resolve()
    left_out = set()
    for depth in ("*", "*/*"):
        for first_record_file in folder.glob(f"{depth}/record/00000001.jsonl"):
            sweep = first_record_file.parents[1]
            left_out |= {sweep, sweep.with_name("mlflow.db"), sweep.with_name("mlartifacts")}
    if results.path and results.path.resolve() != folder:
        left_out.add(results.path.resolve())
    inside = sorted(path.relative_to(folder).as_posix() for path in left_out if path.is_relative_to(folder))
    return [_ignore_pattern(path) for path in inside]


def _ignore_pattern(path: str) -> str:
    pattern = "/" + re.sub(r"[][*?\\]", r"\\\g<0>", path)
    if path.endswith("mlflow.db"):  # It may be in the making, under a longer name.
        return f"{pattern}*"
    return pattern


def relative_to(uploaded: Path, reference: TaskRef) -> TaskRef:
    """Each node unpacks an upload in a place of its own, where its workers start. Other paths stay as they are."""
    uploaded = uploaded.resolve()

    def moved(path: str) -> str:
        resolved = Path(path).resolve()
        return str(resolved.relative_to(uploaded)) if resolved.is_relative_to(uploaded) else path

    return replace(reference, root=moved(reference.root), home=moved(reference.home))
