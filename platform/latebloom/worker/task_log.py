"""What a task logs by itself, collected until it is sent as an event. Imports neither torch nor MLflow."""

import posixpath
import threading
from collections.abc import Callable
from pathlib import Path

from latebloom.storage.events import LoggedMetric, TaskLogged
from latebloom.storage.store import Store

ARTIFACTS = "artifacts"  # the folder of a trial's logged files


class TaskLog:
    """`folder` is the trial's; without one, files are not kept. `warn` takes a topic and a text."""

    def __init__(self, folder: Store | None = None, warn: Callable[[str, str], None] | None = None) -> None:
        self.files = None if folder is None else folder / ARTIFACTS
        self._warn = warn
        self._warned_of: set[str] = set()
        self._lock = threading.Lock()  # A task may log from threads of its own.
        self._params: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._metrics: list[LoggedMetric] = []
        self._artifacts: dict[str, None] = {}

    def add_param(self, name: str, value: object) -> None:
        with self._lock:
            self._params[str(name)] = str(value)

    def add_tag(self, name: str, value: object) -> None:
        with self._lock:
            self._tags[str(name)] = str(value)

    def add_metric(self, name: str, value: float, step: int) -> None:
        with self._lock:
            self._metrics.append(LoggedMetric(str(name), value, step))

    def add_file(self, file: Path, name: str) -> None:
        """Copies it at once, as the caller may be about to delete it."""
        name = posixpath.normpath(name)
        if name.partition("/")[0] in ("", ".."):
            raise ValueError(f'the artifact path "{name}" leads out of the run. Give a relative one, such as "plots".')
        content = file.read_bytes()
        if self.files is None:
            self.drop("a file that the task logs while it is imported or built", "Log it in model() or a callback.")
            return
        try:
            self.files.write(name, content)
        except OSError as error:
            self.drop("a file that the task logged", f"Writing {self.files}/{name} failed: {error}")
            return
        self.note_file(name)

    def note_file(self, name: str) -> None:
        with self._lock:
            self._artifacts[name] = None

    def take_files(self) -> list[str]:
        with self._lock:
            names, self._artifacts = list(self._artifacts), {}
        return names

    def drop(self, what: str, remedy: str) -> None:
        if self._warn and what not in self._warned_of:
            self._warned_of.add(what)
            self._warn(f"not_logged/{what}", f"MLflow does not get {what}. {remedy}")

    def take(self, trial: str) -> TaskLogged | None:
        """All since the last call, if there is anything."""
        with self._lock:
            if not (self._params or self._tags or self._metrics or self._artifacts):
                return None
            logged = TaskLogged(
                trial=trial,
                params=self._params,
                tags=self._tags,
                metrics=tuple(self._metrics),
                artifacts=list(self._artifacts),
            )
            self._params = {}
            self._tags = {}
            self._metrics = []
            self._artifacts = {}
        return logged
