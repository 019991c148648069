"""The code that a result came from: the git commit and the packages' versions."""

import platform
import subprocess
from collections.abc import Sequence
from importlib import metadata

from latebloom.storage.events import Environment

_PACKAGES = ("latebloom", "torch", "ray", "mlflow", "numpy", "optuna")


def describe_environment(task_folder: str, arguments: Sequence[str] = ()) -> Environment:
    return Environment(arguments=list(arguments), git=_git_commit(task_folder), versions=_versions())


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _git_commit(folder: str) -> str | None:
    """With `-dirty` after it if tracked files have changed."""
    try:
        command = ["git", "-C", folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
