"""MLflow's web UI on loopback. It runs in this process, so however that ends, nothing is left behind."""

import os
import signal
import socket
import warnings
from collections.abc import Callable

from latebloom.errors import InputError
from latebloom.tracking.location import QUIET, Tracker

_HOST = "127.0.0.1"
_USUAL_PORT = 5000


def listen(port: int | None) -> socket.socket:
    """Without a port, MLflow's usual one or else any that is free."""
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {reason}. Give another --port, or none.") from None


def serve(tracker: Tracker, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Call `ready` with the address, and serve until SIGINT or SIGTERM."""
    # What `mlflow server` sets for its worker. MLflow reads these as its server modules are imported.
    os.environ |= {
        **QUIET,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",  # else fetched from GitHub
        "_MLFLOW_SERVER_FILE_STORE": tracker.uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": tracker.registry_database,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(tracker.artifacts),
        "_MLFLOW_SGI_NAME": "uvicorn",
    }
    import uvicorn

    with warnings.catch_warnings(action="ignore"):  # of MLflow's use of Starlette
        from mlflow.server.fastapi_app import app

    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=2))
    for number in (signal.SIGINT, signal.SIGTERM):  # Uvicorn raises the signal again once it has shut down.
        signal.signal(number, server.handle_exit)
    ready(f"http://{_HOST}:{listener.getsockname()[1]}")
    server.run([listener])
