"""The code that a result came from: the git commit and the packages' versions."""

import platform
import subprocess
from importlib import metadata
from typing import Any

_PACKAGES = ("latebloom", "torch", "ray", "mlflow", "numpy", "optuna")


def provenance(folder: str) -> dict[str, Any]:
    return {"git": _git_commit(folder), "versions": _versions()}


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
