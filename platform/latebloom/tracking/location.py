"""Where a results folder's MLflow is. Imports no MLflow."""

import hashlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from latebloom.config.passwords import passwords_in, without_passwords
from latebloom.errors import InputError
from latebloom.storage.store import Store
from latebloom.tracking.names import storable

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}  # else a dead server costs four minutes a call
ARTIFACTS = "mlartifacts"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SERVERS = ("http", "https", "databricks")
_SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN")
_REFUSALS = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED")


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
        if self.database:
            return self.uri
        address = without_passwords(self.uri) if "?" in self.uri else self.uri  # A query's password may hold an @.
        return re.sub(r"^([\w+]+://)?.*@", r"\1", address)

    @property
    def is_server(self) -> bool:
        return self.artifacts is None

    @property
    def is_databricks(self) -> bool:
        return self.uri.startswith("databricks")

    @property
    def registry_database(self) -> str:
        """The registry that `latebloom ui` can serve."""
        registry = os.environ.get("MLFLOW_REGISTRY_URI", "")
        return registry if registry.startswith(_DATABASES) else self.uri

    def censored(self, text: str) -> str:
        secrets = passwords_in(self.uri) | passwords_in(os.environ.get("MLFLOW_REGISTRY_URI", ""))
        secrets |= {os.environ.get(name, "") for name in _SECRETS}
        return storable(without_passwords(text.replace(self.uri, self.shown), secrets))

    def explain(self, error: BaseException) -> str:
        """One line that is safe to show."""
        reason = (
            " ".join(self.censored(str(_network_cause(error) or error)).split())[:300].rstrip(".")
            or type(error).__name__
        )
        if getattr(error, "error_code", None) in _REFUSALS:
            return f"it refused access ({reason}). Check MLFLOW_TRACKING_TOKEN, or the user name and password"
        return reason


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latebloom"


def locate_tracker(root: Store, uri: str | None) -> Tracker:
    local = root.path
    if local is None:  # SQLite cannot live in an object store, and `sync` can always rebuild it.
        local = cache_folder() / hashlib.sha256(root.location.encode()).hexdigest()[:16]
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
    return Tracker(_sqlite(database.absolute()) if database else uri, (local / ARTIFACTS).as_uri())


def _network_cause(error: BaseException) -> BaseException | None:
    """MLflow names it only after several hundred characters."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error if isinstance(error, ConnectionError | TimeoutError | socket.gaierror) else None


def _sqlite(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?]", lambda found: quote(found[0]), str(path))
