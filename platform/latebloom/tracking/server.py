"""MLflow's web UI and the reports, on loopback. It runs in this process, so however that ends, nothing is left."""

import os
import signal
import socket
import warnings
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from latebloom.errors import InputError, encodable
from latebloom.results.report import FILE as REPORT
from latebloom.tracking.location import QUIET, Tracker

if TYPE_CHECKING:
    from starlette.routing import Route

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
_REPORTS = "reports"


def report_link(address: str, name: str) -> str:
    """The pages lie as in the results folder, so that a ladder's links to its steps hold."""
    return f"{address}/{_REPORTS}/{quote(name, safe='')}/{REPORT}"


def listen(port: int | None) -> socket.socket:
    """Without a port, MLflow's usual one or else any that is free."""
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {reason}. Give another --port, or none.") from None


def serve(
    tracker: Tracker, listener: socket.socket, ready: Callable[[str], None], report: Callable[[str], str]
) -> None:
    """Call `ready` with the address, and serve until SIGINT or SIGTERM. `report` renders the page of a sweep's name."""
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

    app.router.routes[:0] = _own_routes(
        report
    )  # before MLflow's route for every path, and behind its check of the host
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=2))
    for number in (signal.SIGINT, signal.SIGTERM):  # Uvicorn raises the signal again once it has shut down.
        signal.signal(number, server.handle_exit)
    ready(f"http://{_HOST}:{listener.getsockname()[1]}")
    server.run([listener])


def _own_routes(report: Callable[[str], str]) -> "list[Route]":
    from mlflow.server import app as flask_app
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, PlainTextResponse, Response
    from starlette.routing import Route

    def report_page(request: Request) -> Response:
        try:
            page = report(request.path_params["name"])
        except InputError as error:
            return PlainTextResponse(encodable(str(error)), status_code=404)
        return HTMLResponse(encodable(page), headers={"Cache-Control": "no-store"})

    def mlflow_page(_: Request) -> Response:
        page = Path(str(flask_app.static_folder), "index.html").read_text(encoding="utf-8")
        script = (files(__package__) / "keep_view.js.txt").read_text(encoding="utf-8")
        return HTMLResponse(page.replace("</head>", f"<script>{script}</script></head>"))

    return [Route(f"/{_REPORTS}/{{name}}/{REPORT}", report_page), Route("/", mlflow_page)]
