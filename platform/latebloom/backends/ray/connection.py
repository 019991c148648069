"""Starting an embedded Ray that stays on loopback, or joining a cluster."""

import logging
import os
import re
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private.services import find_node_ids

from latebloom.backends.ray.environment import variables
from latebloom.errors import InputError
from latebloom.storage.store import Store
from latebloom.worker.task_loading import TaskRef

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on 127.0.0.1 on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    # Tune's actors cannot use the spare workers that Ray would start, one for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def _own_process_groups() -> AbstractContextManager[Any]:
    """`timeout` and batch systems send SIGTERM to a whole process group, and workers must outlive it to save.

    On Linux, Ray's processes still die with the driver. Elsewhere that takes their being in its group.
    """
    if sys.platform != "linux":
        return nullcontext()
    return patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, process_group=0))


@contextmanager
def embedded(**options: Any) -> Iterator[None]:
    """A Ray of our own, which listens on loopback and contacts nothing else."""
    with variables(_PRIVATE), ExitStack() as stack:
        # Ray read that variable when it was imported, which a user's script may have done long ago.
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, whose one remaining
        # job is to ask the cloud metadata address where it runs. No option stops that, so it is not started.
        with patch("ray._private.node.Node.start_api_server"), _own_process_groups():
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **options)
        yield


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
        _check_reachable(address)
        folder, runtime_env = Path(reference.root), None
        if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ and _is_users(reference):
            runtime_env = {"working_dir": str(folder), "excludes": results_inside(folder, results)}
        try:
            with variables({} if sys.stderr.isatty() else {"RAY_COLOR_PREFIX": "0"}):  # for workers' lines in a log
                _join(address, runtime_env)
                yield relative_to(folder, reference) if runtime_env else _in_working_directory(reference)
        finally:
            ray.shutdown()


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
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
    if not find_node_ids():
        raise InputError(
            f"this machine is no node of the Ray cluster at {address}. Run the command on one, or use `ray job submit`."
        )


def _is_users(reference: TaskRef) -> bool:
    """Whether the task lies in a folder of the user's, which workers would not otherwise have."""
    top = Path(reference.root, reference.module if reference.module.endswith(".py") else reference.module.split(".")[0])
    installed = reference.module.startswith("latebloom.") or reference.root.startswith(sysconfig.get_paths()["purelib"])
    return not installed and not reference.pickled and (top.exists() or top.with_suffix(".py").exists())


def results_inside(folder: Path, results: Store) -> list[str]:
    """Patterns for what an upload of the folder leaves out: DIR, and what other sweeps have left near its top."""
    folder = folder.resolve()
    sweeps = [first.parents[1] for depth in ("*", "*/*") for first in folder.glob(f"{depth}/record/00000001.jsonl")]
    left_out = {*sweeps, *(sweep.with_name(name) for sweep in sweeps for name in ("mlflow.db", "mlartifacts"))}
    if results.path and results.path.resolve() != folder:
        left_out.add(results.path.resolve())
    inside = sorted(path.relative_to(folder).as_posix() for path in left_out if path.is_relative_to(folder))
    # MLflow's database may be in the making, under a longer name.
    return ["/" + re.sub(r"[][*?\\]", r"\\\g<0>", path) + "*" * path.endswith("mlflow.db") for path in inside]


def relative_to(uploaded: Path, reference: TaskRef) -> TaskRef:
    """Each node unpacks an upload in a place of its own, where its workers start. Other paths stay as they are."""
    root, home = (
        os.path.relpath(path.resolve(), uploaded.resolve())
        if path.resolve().is_relative_to(uploaded.resolve())
        else path
        for path in (Path(reference.root), Path(reference.home))
    )
    return replace(reference, root=str(root), home=str(home))


def _in_working_directory(reference: TaskRef) -> TaskRef:
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        return reference
    home = Path(reference.home)  # A job's command may have changed to a folder inside.
    return relative_to(next((up for up in home.parents if up.parent.name == "working_dir_files"), home), reference)
