"""One MLflow run as it was last written, and how more is written to it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from mlflow.entities import Metric, Param, RunTag, ViewType

from latebloom.tracking.names import DIGEST, EPOCH, FILES, LOGGED, safe_key, safe_value

# A batch holds 1,000 entries, with up to 100 params and 100 tags, and 1 MB.
_METRICS = 800
_TEXTS = 60


@dataclass
class Run:
    id: str
    artifact_uri: str
    status: str
    deleted: bool = False
    params: set[str] = field(default_factory=set)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each; kept up for the parent alone
    files: dict[str, str] = field(default_factory=dict)  # the version of each upload that has arrived

    @classmethod
    def of(cls, found: Any) -> Self:
        return cls(
            id=found.info.run_id,
            artifact_uri=found.info.artifact_uri,
            status=found.info.status,
            deleted=found.info.lifecycle_stage != "active",
            params=set(found.data.params),
            tags=dict(found.data.tags),
            metrics=dict(found.data.metrics),
            files=json.loads(found.data.tags.get(FILES, "{}")),
        )

    @property
    def epoch(self) -> int:
        """Evaluations up to this one are in MLflow."""
        return int(self.tags.get(EPOCH, -1))

    @property
    def logged(self) -> int:
        """How many of the task's own events are in MLflow."""
        return int(self.tags.get(LOGGED, 0))

    @property
    def digest(self) -> str:
        """Of what was last written."""
        return self.tags.get(DIGEST, "")

    def set_status(self, client: Any, status: str, end: float) -> None:
        if status == self.status:
            return
        if status == "RUNNING":
            client.update_run(self.id, status)
        else:
            client.set_terminated(self.id, status, int(end * 1000))
        self.status = status

    def write(self, client: Any, metrics: Sequence[Metric], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """The last tags go in the last batch, so marks among them never claim more than MLflow holds."""
        fresh = {safe_key(key): value for key, value in params.items() if safe_key(key) not in self.params}
        texts = {safe_key(key): safe_value(value) for key, value in tags.items()}
        listed = [Param(key, safe_value(value)) for key, value in fresh.items()]
        marks = [RunTag(key, text) for key, text in texts.items() if text != self.tags.get(key)]
        while len(marks) > _TEXTS:
            early = min(_TEXTS, len(marks) - _TEXTS)
            client.log_batch(self.id, tags=marks[:early], synchronous=True)
            marks = marks[early:]
        sent = 0
        while len(metrics) - sent > _METRICS or len(listed) > _TEXTS:
            client.log_batch(self.id, metrics[sent : sent + _METRICS], listed[:_TEXTS], synchronous=True)
            sent += _METRICS
            listed = listed[_TEXTS:]
        client.log_batch(self.id, metrics[sent:], listed, marks, synchronous=True)
        self.params |= fresh.keys()
        self.tags |= texts


def digest(facts: Any) -> str:
    return hashlib.blake2b(repr(facts).encode(errors="replace"), digest_size=12).hexdigest()


def pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


def search_runs(client: Any, experiment_ids: list[str], tag: str, value: str) -> list[Any]:
    """Deleted ones too, the oldest first."""
    condition = f"tags.`{tag}` = '{value}'"
    return list(pages(partial(client.search_runs, experiment_ids, condition, ViewType.ALL, 500, ["start_time ASC"])))
