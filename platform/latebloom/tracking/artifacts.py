"""A trial's checkpoints among its run's artifacts: hard links where possible, and otherwise their addresses."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.store import Store

FOLDER = "checkpoints"


def wanted(state: SweepState, trial: TrialState) -> dict[str, str]:
    """Artifact name to the checkpoint's folder. Best and last wait until the trial rests, as they keep changing."""
    names = {name: name for name in trial.checkpoints if name.startswith("epoch_")}
    if not trial.status.is_active:
        roles = {"best": trial.best_checkpoint, "last": trial.last_checkpoint}
        names |= {role: name for role, name in roles.items() if name}
    return {role: str(state.checkpoint_path(trial, name)) for role, name in names.items()}


def local_folder(artifact_uri: str) -> Path | None:
    parsed = urlparse(artifact_uri)
    if parsed.scheme == "file":
        return Path(url2pathname(parsed.path))
    return None if parsed.scheme else Path(artifact_uri)


def put_text(client: Any, run: Any, name: str, text: str) -> None:
    if folder := local_folder(run.artifact_uri):
        Store(folder).write(name, text.encode(errors="replace"))
    else:
        client.log_text(run.id, text, name)


def publish(client: Any, run: Any, checkpoints: dict[str, str], upload: str | None) -> None:
    """`upload` names the one to copy if they cannot be linked."""
    folder = local_folder(run.artifact_uri)
    if folder and _link(folder / FOLDER, checkpoints):
        return
    put_text(client, run, f"{FOLDER}/manifest.json", json.dumps(checkpoints, indent=1, ensure_ascii=False))
    if upload in checkpoints:
        source = Store(checkpoints[str(upload)])
        with tempfile.TemporaryDirectory(prefix="latebloom-") as copy:
            if source.path is None:
                for name in source.names():
                    Path(copy, name).write_bytes(source.read(name))
            client.log_artifacts(run.id, str(source.path or copy), f"{FOLDER}/{upload}")


def _link(folder: Path, checkpoints: dict[str, str]) -> bool:
    """Links to checkpoints that have been removed go too, or they would keep the disk full."""
    for present in folder.glob("*"):
        if present.name not in checkpoints and present.is_dir():
            shutil.rmtree(present)
    for role, location in checkpoints.items():
        source = Store(location).path
        target = folder / role
        if source is None:
            return False
        try:
            if (target / "manifest.json").exists() and (target / "manifest.json").samefile(source / "manifest.json"):
                continue
            shutil.rmtree(target, ignore_errors=True)
            files = sorted(source.iterdir(), key=lambda file: file.name == "manifest.json")
            target.mkdir(parents=True)
            for file in files:
                os.link(file, target / file.name)
        except FileNotFoundError:  # It has just been superseded; the record will say so.
            shutil.rmtree(target, ignore_errors=True)
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            return False
    return True
