"""What a process on any node needs in order to become a worker."""

from dataclasses import dataclass, field

from latebloom.backends.ray.preflight import StorageProbe
from latebloom.config.sweep import Resources
from latebloom.logs import is_verbose
from latebloom.worker.task_loading import TaskRef


@dataclass(frozen=True)
class WorkerSpec:
    reference: TaskRef
    resources: Resources
    probe: StorageProbe | None = None
    verbose: bool = field(default_factory=is_verbose)
    # Has Train free a group's placement group if the group's owner dies, for callers whose driver does not.
    train_cleans_up: bool = False
    in_search: bool = False  # In a user's own Tuner, no record would take a task's MLflow calls or prints.

    def storage_problem(self) -> str | None:
        return self.probe.problem() if self.probe else None
