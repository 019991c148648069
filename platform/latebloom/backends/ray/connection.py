"""Starting an embedded Ray that stays on loopback, or joining a cluster."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from latebloom.backends.ray import _compat
from latebloom.backends.ray.environment import variables
from latebloom.backends.ray.upload import needs_upload, relative_to, results_inside
from latebloom.errors import InputError
from latebloom.logs import is_verbose
from latebloom.storage.store import Store
from latebloom.worker.task_loading import TaskRef

logger = logging.getLogger(__name__)

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EMBEDDED_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    **_compat.NO_SPARE_WORKERS,
    **_compat.NO_METRICS,
}


def _ray_log_level() -> int:
    return logging.INFO if is_verbose() else logging.ERROR


@contextmanager
def embedded(**options: Any) -> Iterator[None]:
    """A Ray of our own, which listens on loopback and contacts nothing else."""
    logger.info("Starting an embedded Ray.")
    with variables(_EMBEDDED_SETTINGS), _compat.loopback_only(), _compat.tune_variables_inherited():
        try:
            with (
                _compat.no_dashboard_process(),
                _compat.no_autoscaler_process(),
                _compat.no_dashboard_agent(),
                _compat.prompt_start(),
                _compat.own_process_groups(),
            ):
                ray.init("local", include_dashboard=False, logging_level=_ray_log_level(), **options)
            yield
        finally:
            ray.shutdown()


@contextmanager
def connect(address: str | None, reference: TaskRef, results: Store) -> Iterator[TaskRef]:
    """Yields the task as this cluster's workers can find it."""
    address = address or os.environ.get("RAY_ADDRESS")
    if ray.is_initialized():
        yield _in_working_directory(reference)
    elif not address or address == "local":
        with embedded():
            yield reference
    else:
        with _joined(address, reference, results) as found:
            yield found


@contextmanager
def _joined(address: str, reference: TaskRef, results: Store) -> Iterator[TaskRef]:
    logger.info("Joining the Ray cluster at %s.", address)
    _check_reachable(address)
    folder = Path(reference.root)
    runtime_env = None
    if not _compat.runs_as_job() and needs_upload(reference):
        runtime_env = {"working_dir": str(folder), "excludes": results_inside(folder, results)}
    # For workers' lines in a log, the last of which Ray prints as it shuts down.
    with variables({} if sys.stderr.isatty() else {"RAY_COLOR_PREFIX": "0"}):
        try:
            _join(address, runtime_env)
            yield relative_to(folder, reference) if runtime_env else _in_working_directory(reference)
        finally:
            ray.shutdown()


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    try:
        ray.init(address, runtime_env=runtime_env, logging_level=_ray_log_level())
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        said = " ".join(str(error).split())[:600]
        if runtime_env and isinstance(error, ray.exceptions.RuntimeEnvSetupError):
            raise InputError(
                f"cannot upload {runtime_env['working_dir']}: {said}\n"
                "Move large files to shared storage, or list them in a .rayignore in that folder."
            ) from None
        raise InputError(
            f"cannot join the Ray cluster at {address}: {said}\n"
            "Check the address, RAY_AUTH_TOKEN and Ray's version, or use `ray job submit`."
        ) from None


def _check_reachable(address: str) -> None:
    """Ray would retry for minutes."""
    if "://" in address:
        raise InputError(
            f"{address} is not the address of a cluster's head, such as 10.0.0.1:6379. Use that from one of its "
            "nodes, `ray job submit` from elsewhere, or --address local for an embedded Ray."
        )
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"no Ray cluster answers at {address} ({error}). Give --address as host:port.") from None
    if not _compat.machine_runs_a_node():
        raise InputError(
            f"this machine is no node of the Ray cluster at {address}. Run the command on one, or use `ray job submit`."
        )


def _in_working_directory(reference: TaskRef) -> TaskRef:
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        return reference
    home = Path(reference.home)
    for folder in home.parents:  # A job's command may have changed to a folder inside the upload.
        if folder.parent.name == _compat.UPLOADS_FOLDER:
            return relative_to(folder, reference)
    return relative_to(home, reference)
