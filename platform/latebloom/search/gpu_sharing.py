"""Running out of memory on a shared GPU may be a neighbour's fault. This says when such a trial is tried again."""

from collections import deque

from latebloom.config.sweep import Resources
from latebloom.search.planner import Assignment
from latebloom.worker.gpu_errors import tells_of_full_gpu
from latebloom.worker.protocol import Failed


class MemoryRetries:
    """First once the trials that ran beside it have left, and then alone. Failing alone, it is too large.

    Until the first retry its place stays empty, or trial after trial would run into the same full GPU. The second
    waits until the search has nothing else to do, so that a large trial never holds up the others.
    """

    def __init__(self, resources: Resources) -> None:
        self._is_shared = 0 < resources.gpus <= 0.5
        self._crowded_out: list[tuple[Assignment, set[str]]] = []  # each with the neighbours that still run
        self._to_run_alone: deque[Assignment] = deque()
        self._retried: dict[str, Assignment] = {}  # by trial; one that has got further since starts afresh
        self._alone: str | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self._crowded_out or self._to_run_alone)

    def suspects(self, failed: Failed, capacity: int) -> bool:
        is_full = failed.out_of_memory or tells_of_full_gpu(failed.traceback or failed.detail)
        return is_full and self._is_shared and capacity > 1 and failed.trial != self._alone

    def add(self, job: Assignment, running: set[str]) -> str:
        """Returns what to tell the user."""
        if self._retried.get(job.trial) == job:
            self._to_run_alone.append(job)
            return f"{job.trial} ran out of memory again, and is tried alone once the other trials are done."
        self._retried[job.trial] = job
        self._crowded_out.append((job, set(running)))
        return f"{job.trial} ran out of memory on a shared GPU, and is tried again once its neighbours have left."

    def withdraw(self, trial: str) -> None:
        self._crowded_out = [(job, neighbours) for job, neighbours in self._crowded_out if job.trial != trial]
        self._to_run_alone = deque(job for job in self._to_run_alone if job.trial != trial)

    def due(self, running: set[str]) -> Assignment | None:
        """Call it whenever a worker is free, before anything else is started."""
        if self._alone not in running:
            self._alone = None
        for _, neighbours in self._crowded_out:
            neighbours.intersection_update(running)
        for index, (job, neighbours) in enumerate(self._crowded_out):
            if not neighbours:
                del self._crowded_out[index]
                return job
        return None

    def leaves_no_room(self, running: set[str], capacity: int) -> bool:
        """Whether no other job may start now."""
        is_full = bool(self._crowded_out) and len(running) + len(self._crowded_out) >= capacity
        return is_full or self._alone is not None

    def last_resort(self, running: set[str]) -> Assignment | None:
        """Call it when there is no other job."""
        if running or not self._to_run_alone:
            return None
        job = self._to_run_alone.popleft()
        self._alone = job.trial
        return job
