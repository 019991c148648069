"""A trial's status, the events that change it, and the changes that are allowed."""

from enum import Enum
from typing import Literal

from latebloom.storage.events import Event, TrialEnded, TrialPaused, TrialStarted

SKIPPED = "skipped"
INFEASIBLE = "infeasible"
STOPPED_BY_USER = "by `latebloom stop`."  # the detail, which the record keeps
FAILURES = ("error", "diverged", SKIPPED, INFEASIBLE)  # the reasons for ending that keep a trial from winning


class TrialStatus(Enum):
    WAITING = "waiting"  # sampled, and not yet given to a worker
    RUNNING = "running"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"  # the search was stopped while it ran
    COMPLETED = "completed"  # it reached the horizon
    STOPPED = "stopped"  # by one of the loop's rules, or by a callback
    PRUNED = "pruned"
    RULED_OUT = "ruled_out"  # it was skipped, or its size breaks a constraint
    DIVERGED = "diverged"
    ERROR = "error"

    @property
    def state(self) -> Literal["running", "paused", "ended"]:
        """The coarser word that the tables, MLflow and `lb.load` give beside the reason for ending."""
        if self.is_active:
            return "running"
        return "paused" if self is TrialStatus.PAUSED else "ended"

    @property
    def is_active(self) -> bool:
        """Whether the present run of the search still has it in hand."""
        return self in (TrialStatus.WAITING, TrialStatus.RUNNING)

    @property
    def is_finished(self) -> bool:
        """Whether it needs no more training, unless the horizon is raised or its error is retried."""
        return self.state == "ended" and self is not TrialStatus.INTERRUPTED

    @property
    def is_failed(self) -> bool:
        return self in (TrialStatus.RULED_OUT, TrialStatus.DIVERGED, TrialStatus.ERROR)


_BY_REASON = {
    "max_epochs": TrialStatus.COMPLETED,
    "interrupted": TrialStatus.INTERRUPTED,
    "pruned": TrialStatus.PRUNED,
    "diverged": TrialStatus.DIVERGED,
    "error": TrialStatus.ERROR,
}

_ORDERED = {TrialStatus.STOPPED, TrialStatus.PRUNED, TrialStatus.ERROR}  # The controller can end a trial that waits.

# ERROR can follow whatever closes a trial, because one rank can fail after the first has reported it closed.
ALLOWED_CHANGES: dict[TrialStatus, set[TrialStatus]] = {
    TrialStatus.WAITING: {TrialStatus.RUNNING, TrialStatus.PAUSED, TrialStatus.INTERRUPTED, *_ORDERED},
    TrialStatus.RUNNING: set(TrialStatus) - {TrialStatus.WAITING},
    TrialStatus.PAUSED: {TrialStatus.RUNNING, TrialStatus.PAUSED, *_ORDERED},
    TrialStatus.INTERRUPTED: {TrialStatus.RUNNING, TrialStatus.PAUSED, *_ORDERED},
    TrialStatus.COMPLETED: {TrialStatus.RUNNING, TrialStatus.PAUSED, TrialStatus.ERROR},  # The horizon can rise.
    TrialStatus.STOPPED: {TrialStatus.ERROR},
    TrialStatus.PRUNED: {TrialStatus.ERROR},
    TrialStatus.RULED_OUT: {TrialStatus.ERROR},
    TrialStatus.DIVERGED: {TrialStatus.ERROR},
    TrialStatus.ERROR: {TrialStatus.RUNNING, TrialStatus.ERROR},  # Only training again can clear an error.
}


class IllegalStatusChange(RuntimeError):
    """A fault in latebloom itself. The event is not recorded."""


def status_after(event: Event) -> TrialStatus | None:
    """None for an event that leaves the status as it is."""
    match event:
        case TrialStarted():
            return TrialStatus.RUNNING
        case TrialPaused():
            return TrialStatus.PAUSED
        case TrialEnded():
            return TrialStatus.RULED_OUT if event.ruled_out else _BY_REASON.get(event.reason, TrialStatus.STOPPED)
    return None


def check_change(trial: str, before: TrialStatus, after: TrialStatus) -> None:
    if after not in ALLOWED_CHANGES[before]:
        raise IllegalStatusChange(
            f"{trial} cannot go from {before.value} to {after.value}. The fault is latebloom's; the record is sound."
        )
