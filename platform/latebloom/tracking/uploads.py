"""Sends runs' files apart from their metrics, so that a slow or failing artifact store holds up nothing else."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from latebloom.tracking.artifacts import local_folder
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import FILES
from latebloom.tracking.runs import Run

logger = logging.getLogger(__name__)

_THREADS = 4
_RETRY_SECONDS = 60.0
_PATIENCE_SECONDS = 60.0  # spent on failures since the last success. After that the rest would fail as slowly.


class Upload(NamedTuple):
    name: str
    version: str  # It is sent again when this changes.
    send: Callable[[], None]


class Uploads:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="upload")
        self._jobs: dict[str, Future[None]] = {}  # by run
        self._failed: dict[tuple[str, str], str] = {}  # the reason, by run and name
        self._wasted_seconds = 0.0
        self._retry_at = 0.0

    @property
    def problem(self) -> str | None:
        reasons = list(self._failed.values())
        if not reasons:
            return None
        others = f", nor {len(reasons) - 1} more" if len(reasons) > 1 else ""
        return (
            f"MLflow at {self._tracker.shown} gets the metrics and statuses, but did not take {reasons[0]}{others}. "
            "The files are in the sweep's folder, and `latebloom sync` sends them once the artifact store takes them."
        )

    def retry(self, at_once: bool) -> None:
        if at_once or time.monotonic() >= self._retry_at:
            self._failed = {}
            self._wasted_seconds = 0.0
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def is_sending(self, run: Run) -> bool:
        return run.id in self._jobs and not self._jobs[run.id].done()

    def send(self, client: Any, run: Run, owner: str, uploads: Iterable[Upload]) -> bool:
        """Returns whether the run has them all. If not, ask again later."""
        missing = [upload for upload in uploads if run.files.get(upload.name) != upload.version]
        due = [upload for upload in missing if (run.id, upload.name) not in self._failed]
        if due and local_folder(run.artifact_uri):
            self._send_each(client, run, owner, due)
        elif due and not self.is_sending(run):
            self._jobs[run.id] = self._pool.submit(self._send_each, client, run, owner, due)
        return all(run.files.get(upload.name) == upload.version for upload in missing)

    def finish(self) -> None:
        wait(self._jobs.values())
        self._jobs = {}

    def _send_each(self, client: Any, run: Run, owner: str, uploads: list[Upload]) -> None:
        for upload in uploads:
            if self._wasted_seconds > _PATIENCE_SECONDS:
                self._failed[run.id, upload.name] = f"{upload.name} of {owner}"
                continue
            begun = time.monotonic()
            try:
                upload.send()
                if not local_folder(run.artifact_uri):  # Files on a disk are cheap to check, and may have gone.
                    client.set_tag(run.id, FILES, json.dumps({**run.files, upload.name: upload.version}))
            except Exception as error:
                reason = f"{upload.name} of {owner} ({self._tracker.explain(error)})"
                logger.info("MLflow did not take %s.", reason)
                self._failed[run.id, upload.name] = reason
                self._wasted_seconds += time.monotonic() - begun
            else:
                run.files[upload.name] = upload.version
                self._wasted_seconds = 0.0
