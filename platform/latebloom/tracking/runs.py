"""One MLflow run as it was last written, and how more is written to it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mlflow.entities import Metric, Param, RunTag

from latebloom.tracking.names import DIGEST, EPOCH, safe_key, safe_value


@dataclass
class Run:
    id: str
    artifact_uri: str
    status: str
    epoch: int = -1  # evaluations up to this one are in MLflow
    digest: str = ""  # of what was last written
    params: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, found: Any) -> Self:
        return cls(
            id=found.info.run_id,
            artifact_uri=found.info.artifact_uri,
            status=found.info.status,
            epoch=int(found.data.tags.get(EPOCH, -1)),
            digest=found.data.tags.get(DIGEST, ""),
            params=set(found.data.params),
        )

    def set_status(self, client: Any, status: str, end: float) -> None:
        if status == self.status:
            return
        if status == "RUNNING":
            client.update_run(self.id, status)
        else:
            client.set_terminated(self.id, status, int(end * 1000))
        self.status = status

    def write(
        self,
        client: Any,
        metrics: list[Metric],
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
        progress: Callable[[], None],
    ) -> None:
        """Tags go last, so the marks among them never claim more than MLflow holds."""
        fresh = {safe_key(key): value for key, value in params.items() if safe_key(key) not in self.params}
        listed = [Param(key, safe_value(value)) for key, value in fresh.items()]
        marks = [RunTag(key, safe_value(value)) for key, value in tags.items()]
        while len(metrics) > 800 or len(listed) > 80:  # A batch holds 1,000 entries, 100 of them params.
            client.log_batch(self.id, metrics[:800], listed[:80], synchronous=True)
            metrics = metrics[800:]
            listed = listed[80:]
            progress()
        client.log_batch(self.id, metrics, listed, marks, synchronous=True)
        self.params |= fresh.keys()
        self.epoch = int(tags.get(EPOCH, -1))
        self.digest = tags[DIGEST]
        progress()


def digest(facts: Any) -> str:
    return hashlib.blake2b(repr(facts).encode(errors="replace"), digest_size=12).hexdigest()
