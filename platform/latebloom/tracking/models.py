"""The winner's exported model as a logged model, and as a registered version. Each is made once for a winner."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from latebloom.storage.store import Store
from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.runs import Run, pages
from latebloom.worker.model_folder import DESCRIPTION, read_description

_WINNER = "latebloom.winner"
_REGISTERED = "latebloom.registered"


def log_model(client: Any, experiment_id: str, run: Run, source: Store, params: Mapping[str, str]) -> Any:
    description = read_description(source)
    facts = description["metadata"]
    winner = f"{run.id}/{facts['checkpoint']}"
    found = client.search_logged_models([experiment_id], f"tags.`{_WINNER}` = '{winner}'")
    tags = {_WINNER: winner, "trial": facts["trial"], "checkpoint": facts["checkpoint"]}
    model = found[0] if found else client.create_logged_model(experiment_id, "model", run.id, tags, dict(params))
    folder = local_folder(model.artifact_location)
    if str(model.status) == "READY" and (folder is None or (folder / DESCRIPTION).exists()):
        return model
    ids = {"model_id": model.model_id, "model_uuid": model.model_id, "run_id": run.id}
    described = json.dumps({**description, **ids, "artifact_path": model.artifact_location}, indent=1).encode()
    if folder:
        _fill(folder, source, facts["files"], described)
    else:
        with tempfile.TemporaryDirectory(prefix="latebloom-") as copy:
            _fill(Path(copy), source, facts["files"], described)
            client.log_model_artifacts(model.model_id, copy)
    outputs = client.get_run(run.id).outputs
    if not any(output.model_id == model.model_id for output in (outputs.model_outputs if outputs else ())):
        client.log_outputs(run.id, [LoggedModelOutput(model.model_id, facts["epoch"])])
    return client.finalize_logged_model(model.model_id, "READY")


def _fill(folder: Path, source: Store, names: list[str], description: bytes) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(f"{source}/{name}", folder / name)
        except OSError:
            Store(folder).write(name, source.read(name))
    Store(folder).write(DESCRIPTION, description)


def register(client: Any, model: Any, name: str) -> str:
    """Returns the version's URI."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    winner = model.tags[_WINNER]
    if _REGISTERED not in model.tags:  # The registry may be out of sight when the sweep's files are freed.
        client.set_logged_model_tags(model.model_id, {_REGISTERED: "true"})
    for version in client.search_model_versions(f"run_id = '{model.source_run_id}'"):
        if version.name == name and version.tags.get(_WINNER) == winner and not _was_left_behind(version, model):
            return f"models:/{name}/{version.version}"
    # By its location: given a models:/ URI, MLflow would look for it in the process's default database.
    version = client.create_model_version(
        name, model.artifact_location, model.source_run_id, {_WINNER: winner}, model_id=model.model_id
    )
    return f"models:/{name}/{version.version}"


def _was_left_behind(version: Any, model: Any) -> bool:
    """A registry of its own does not learn that the results folder has moved."""
    folder = local_folder(version.source)
    return folder is not None and version.source != model.artifact_location and not folder.exists()


def remove_unregistered(client: Any, experiment_id: str, run_ids: Collection[str]) -> None:
    """The winners' models of these runs, where they are on this disk."""
    for model in list(pages(partial(client.search_logged_models, [experiment_id]))):
        folder = local_folder(model.artifact_location)
        if not folder or model.source_run_id not in run_ids or _WINNER not in model.tags or _REGISTERED in model.tags:
            continue
        versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
        if all(version.tags.get(_WINNER, model.tags[_WINNER]) != model.tags[_WINNER] for version in versions):
            shutil.rmtree(folder, ignore_errors=True)
            client.delete_logged_model(model.model_id)
