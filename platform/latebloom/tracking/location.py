"""Where a results folder's MLflow is. Imports no MLflow."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from latebloom.errors import InputError
from latebloom.storage.store import Store

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}  # else four minutes a call
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SERVERS = ("http", "https", "databricks")


@dataclass(frozen=True)
class Tracker:
    uri: str
    artifacts: str | None  # for new experiments; None leaves it to the server

    @property
    def database(self) -> Path | None:
        """The file, if it is SQLite."""
        return Path(unquote(self.uri.removeprefix("sqlite:///"))) if self.uri.startswith("sqlite:///") else None

    @property
    def shown(self) -> str:
        return re.sub(r"//[^/@]*@", "//", self.uri)


def locate_tracker(root: Store, uri: str | None) -> Tracker:
    local = root.path
    if local is None:  # SQLite cannot live in an object store, and `sync` can always rebuild it.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        local = cache / "latebloom" / hashlib.sha256(root.location.encode()).hexdigest()[:16]
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or _sqlite(local / "mlflow.db")
    scheme = re.split(r"[:+]", uri)[0]
    if scheme not in (*_DATABASES, *_SERVERS) or (scheme != "databricks" and "://" not in uri):
        raise InputError(
            f'"{Tracker(uri, None).shown}" is not an MLflow server or database. '
            "Give --tracking-uri or MLFLOW_TRACKING_URI as http://host:5000 or sqlite:///path/mlflow.db."
        )
    if scheme in _SERVERS:
        return Tracker(uri, None)
    database = Tracker(uri, None).database
    return Tracker(_sqlite(database.absolute()) if database else uri, (local / "mlartifacts").as_uri())


def _sqlite(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?]", lambda found: quote(found[0]), str(path))
