"""A run's files in MLflow: hard links where its artifacts are on this disk, and otherwise uploads."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from latebloom.storage.checkpoints import MANIFEST, DamagedCheckpoint, read_manifest
from latebloom.storage.frozen_files import FROZEN, frozen_folder_of
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState
from latebloom.tracking.names import as_json_data, storable

FOLDER = "checkpoints"
CONFIG = "config.json"
TRACEBACK = "traceback.txt"
_LINKED = "linked.json"  # beside a run's artifacts: which of them are the task's own files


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
    content = text.encode(errors="backslashreplace")
    folder = local_folder(run.artifact_uri)
    if folder is None:
        client.log_text(run.id, content.decode(), name)
    elif not (folder / name).exists() or (folder / name).read_bytes() != content:
        Store(folder).write(name, content)


def put_json(client: Any, run: Any, name: str, data: Any) -> None:
    put_text(client, run, name, json.dumps(as_json_data(data), indent=1, ensure_ascii=False))


def publish(client: Any, run: Any, checkpoints: Mapping[str, str], upload: str | None) -> None:
    """`upload` names the one to copy if they cannot be linked."""
    folder = local_folder(run.artifact_uri)
    if folder and _link(folder / FOLDER, checkpoints):
        return
    put_json(client, run, f"{FOLDER}/manifest.json", checkpoints)
    if upload in checkpoints:
        source = Store(checkpoints[str(upload)])
        manifest = read_manifest(source)
        _upload_frozen(client, run, _frozen_files(source, manifest))
        for name in _own_files(manifest):
            _upload_file(client, run, source, name, PurePosixPath(FOLDER, str(upload), name))


def _own_files(manifest: Mapping[str, Any]) -> list[str]:
    """The manifest comes last, so that a copy exists only once it is whole."""
    return [*manifest["files"], MANIFEST]


def _frozen_files(checkpoint: Store, manifest: Mapping[str, Any]) -> dict[str, Store]:
    """The folder of each shared file that it needs. A run has them once, beside its checkpoints."""
    try:
        return {name: frozen_folder_of(checkpoint, name) for name in manifest.get(FROZEN, ())}
    except DamagedCheckpoint:  # It has just been superseded.
        return {}


def _upload_frozen(client: Any, run: Any, files: Mapping[str, Store]) -> None:
    present = {each.path for each in client.list_artifacts(run.id, f"{FOLDER}/{FROZEN}")} if files else set()
    for name, folder in files.items():
        target = PurePosixPath(FOLDER, FROZEN, name)
        if str(target) not in present:
            _upload_file(client, run, folder, name, target)


def _link_frozen(folder: Path, sources: Mapping[str, Path]) -> bool:
    for present in folder.glob("*"):
        if present.name not in sources:
            present.unlink(missing_ok=True)  # The driver removes stale links too.
    for name, source in sources.items():
        try:
            if not ((folder / name).exists() and (folder / name).samefile(source)):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / name).unlink(missing_ok=True)
                os.link(source, folder / name)
        except FileNotFoundError:
            continue
        except OSError:
            return False
    return True


def _link(folder: Path, checkpoints: Mapping[str, str]) -> bool:
    """Links to checkpoints that have been removed go too, or they would keep the disk full."""
    present = Store(folder).names()
    for name in set(present) - {*checkpoints, FROZEN}:
        shutil.rmtree(folder / name, ignore_errors=True)
    frozen: dict[str, Path] = {}
    for role, location in checkpoints.items():
        source = Store(location)
        if source.path is None:
            return False
        target = f"{folder}/{role}"  # Text, as pathlib would take longer than the links do.
        try:
            manifest = read_manifest(source)
            if role not in present or not _is_linked(source, target):
                _link_checkpoint(source, _own_files(manifest), target)
            frozen |= {name: Path(str(found), name) for name, found in _frozen_files(source, manifest).items()}
        except (FileNotFoundError, DamagedCheckpoint):  # It has just been superseded; the record will say so.
            shutil.rmtree(target, ignore_errors=True)
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            return False
    return _link_frozen(folder / FROZEN, frozen)


def _is_linked(source: Store, target: str) -> bool:
    return os.path.exists(f"{target}/{MANIFEST}") and os.path.samefile(f"{target}/{MANIFEST}", f"{source}/{MANIFEST}")


def _link_checkpoint(source: Store, names: list[str], target: str) -> None:
    if os.path.exists(target):
        shutil.rmtree(target, ignore_errors=True)
    for parent in {os.path.dirname(f"{target}/{name}") for name in names}:
        os.makedirs(parent, exist_ok=True)
    for name in names:
        os.link(f"{source}/{name}", f"{target}/{name}")


def put_task_files(client: Any, run: Any, source: Store, paths: list[str]) -> None:
    """Files or folders within `source`. Each is tried, and then the first error is raised."""
    inside = [path for path in dict.fromkeys(paths) if not path.startswith("/") and ".." not in path.split("/")]
    targets = {name: _task_target(name) for path in inside for name in _files_under(source, path)}
    folder = local_folder(run.artifact_uri)
    if folder:
        Store(folder.parent).write(_LINKED, json.dumps(sorted({*_linked(folder), *targets.values()})).encode())
    errors = []
    for name, target in targets.items():
        try:
            if folder:
                _link_file(source, name, folder / target)
            else:
                _upload_file(client, run, source, name, PurePosixPath(target))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _files_under(source: Store, path: str) -> Iterator[str]:
    if source.path and (source.path / path).is_dir():
        for name in source.names(path):
            yield from _files_under(source, f"{path}/{name}")
    else:
        yield str(PurePosixPath(path))


def _task_target(name: str) -> str:
    shown = storable(name).replace("\\", "_")
    return f"task/{shown}" if shown.partition("/")[0] in (FOLDER, CONFIG, TRACEBACK) else shown


def _link_file(source: Store, name: str, target: Path) -> None:
    if source.path:
        with suppress(OSError):
            if target.exists() and target.samefile(source.path / name):
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            os.link(source.path / name, target)
            return
    source.copy_out(name, target)


def _upload_file(client: Any, run: Any, source: Store, name: str, target: PurePosixPath) -> None:
    with tempfile.TemporaryDirectory(prefix="latebloom-") as scratch:
        file = Path(scratch, target.name)
        if source.path:
            file.symlink_to(source.path / name)
        else:
            source.copy_out(name, file)
        client.log_artifact(run.id, str(file), str(target.parent) if target.parent.name else None)


def _linked(folder: Path) -> list[str]:
    listing = folder.parent / _LINKED
    return json.loads(listing.read_text()) if listing.exists() else []


def free(run: Any) -> None:
    """Remove what a run shares with its sweep's folder. What people added in MLflow stays."""
    if folder := local_folder(run.artifact_uri):
        shutil.rmtree(folder / FOLDER, ignore_errors=True)
        for name in _linked(folder):
            (folder / name).unlink(missing_ok=True)
