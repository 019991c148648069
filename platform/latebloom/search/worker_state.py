"""What the controller knows of its workers, each of which may be a group of ranks."""

from dataclasses import dataclass, field

from latebloom.search.pause_meter import Opening
from latebloom.search.planner import Assignment
from latebloom.training.events import Ending


@dataclass
class WorkerState:
    last_heard: float
    started: bool = False  # It has its place on a machine, and is building the task.
    ready: bool = False
    job: Assignment | None = None
    job_sent: bool = False  # false while another worker is still saving the job's trial
    opening: Opening | None = None  # of the last trial that it was told to open
    until: int = 0  # of the last `Advance`, which may stop short of the job's
    interrupted: bool = False
    closing: dict[str, Ending | None] = field(default_factory=dict)  # the trials that it was told to close
    idle_since: float | None = None
    trials_opened: int = 0
    has_evaluated: bool = False  # since it last opened a trial
    takes_jobs: bool = True  # A lane may be told to finish its own, and take no other.
    uncounted_since: float = 0.0  # when its job began, or last gave an evaluation

    @property
    def is_busy(self) -> bool:
        return self.job_sent or bool(self.closing)

    @property
    def is_idle(self) -> bool:
        return self.ready and self.job is None and not self.closing

    def has_job_for(self, trial: str) -> bool:
        return self.job is not None and self.job.trial == trial

    def has_open(self, trial: str) -> bool:
        return trial in self.closing or (self.job_sent and self.has_job_for(trial))

    def uncounted_seconds(self, trial: str, now: float) -> float:
        """What a job that fails has cost since its last evaluation, which the budget must count too."""
        if not self.job_sent or not self.has_job_for(trial):
            return 0.0
        return now - self.uncounted_since

    def clear_job(self) -> None:
        self.job = None
        self.job_sent = False
        self.interrupted = False

    def release(self, trial: str) -> None:
        """It is done with this trial. It may have been given its next job already."""
        if trial in self.closing:
            del self.closing[trial]
        elif self.has_job_for(trial):
            self.clear_job()


@dataclass
class WorkerPool:
    workers: dict[str, WorkerState] = field(default_factory=dict)
    capacity: int = 1  # workers that the backend can hold
    out_of_jobs: bool = False  # for now: the planner had none when it was last asked

    def busy_trials(self) -> set[str]:
        workers = self.workers.values()
        return {worker.job.trial for worker in workers if worker.job}.union(*(worker.closing for worker in workers))

    def is_any_busy(self) -> bool:
        return any(worker.is_busy for worker in self.workers.values())

    def ready_count(self) -> int:
        return sum(worker.ready for worker in self.workers.values())
