"""Whether an error is the trial's own, or may come from what earlier trials left on its worker."""

from collections import deque

from latebloom.results.failures import signature
from latebloom.search.planner import Assignment
from latebloom.search.worker_state import WorkerState
from latebloom.worker.protocol import Failed


class FreshRetries:
    """A suspect error is tried again on a fresh worker. That takes seconds, so each kind is tested only until it
    has proved to be the trial's own."""

    def __init__(self) -> None:
        self.waiting: deque[Assignment] = deque()  # for a worker that has run nothing
        self._first_errors: dict[str, Failed] = {}  # by trial, until its retry has shown whose they were
        self._own_errors: set[tuple[str, ...]] = set()

    def suspects(self, worker: WorkerState, failed: Failed) -> bool:
        if worker.trials_opened < 2 or failed.is_own:
            return False
        if failed.out_of_memory:
            return True
        return not worker.has_evaluated and signature(failed.detail, failed.traceback) not in self._own_errors

    def add(self, job: Assignment, failed: Failed) -> None:
        self.waiting.append(job)
        self._first_errors[job.trial] = failed

    def withdraw(self, trial: str) -> None:
        self.waiting = deque(job for job in self.waiting if job.trial != trial)
        self._first_errors.pop(trial, None)

    def failed_again(self, trial: str) -> None:
        if first := self._first_errors.pop(trial, None):
            self._own_errors.add(signature(first.detail, first.traceback))

    def worked(self, trial: str) -> str | None:
        """The trial has done a job. Returns a warning if that was its retry."""
        first = self._first_errors.pop(trial, None)
        if first is None:
            return None
        left = "memory" if first.out_of_memory else "changed state"
        return (
            f"{trial} failed on a worker that had run other trials ({first.detail[:200]}), and works on a fresh one. "
            f"Trials may be leaving {left} behind, in a global or on the task. Keep a trial's state in its model "
            "and callbacks."
        )
