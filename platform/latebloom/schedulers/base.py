"""The contract between a scheduler and whatever drives it: a live search or a replay.

A scheduler sees nothing but these calls, and lower is always better. `spend`, `observe`, `fail` and `end` alone must
rebuild its knowledge, because a resumed search makes a new scheduler and repeats just those from the record.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """Train `trial` up to epoch `until`, which always gets an evaluation."""

    trial: str
    until: int


@dataclass(frozen=True)
class NewTrial:
    """Sample a new configuration, and train it up to epoch `until`."""

    until: int


@dataclass(frozen=True)
class Prune:
    """End the trial for good. `why` is a sentence with the numbers behind it."""

    why: str


@dataclass(frozen=True)
class RemainingBudget:
    """What the budget still permits. None is no limit."""

    trials: int | None  # new configurations
    epochs: float | None  # over all workers, less those promised to running jobs
    workers: int
    elapsed: float = 0.0  # the search's wall time so far, in epochs of one worker; known only where pauses cost time
    is_wall_time: bool = True  # so that one trial can use only one worker's part of `epochs`
    stack: int = 1  # trials that each worker trains at once. Unlike an idle worker, an empty place costs nothing.


class Scheduler(ABC):
    def __init__(self, epochs: int) -> None:
        self.epochs = epochs  # the horizon
        self.restarts = False  # True if trials cannot be saved, so that a paused one would train again from its start
        self.pause_cost = 0.0  # in epochs: the time that it takes to pause a trial and go on with it later

    @property
    def avoids_pauses(self) -> bool:
        """Whether `pause_cost` changes its decisions."""
        return False

    def spend(self, trial: str, epochs: int, seconds: float) -> None:  # noqa: B027
        """The trial took `seconds` over `epochs`, at least 1, on the way to the evaluation that `observe` gives next.

        Seconds differ from run to run, so they must decide nothing unless time is the limit.
        """

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:  # noqa: B027
        """Take in an evaluation, each once and in order of epoch.

        Epochs may be sparse. `value` may be NaN or infinite. `train` is the metric's full-train twin, if any.
        """

    def end(self, trial: str) -> None:  # noqa: B027
        """The trial will never train again: it finished, diverged, failed or was pruned."""

    def fail(self, trial: str) -> None:  # noqa: B027
        """The trial has diverged or ended in an error, so it cannot win. `end` follows."""

    def lose(self, trial: str, kept_epochs: int) -> None:  # noqa: B027
        """The paused trial has lost its checkpoint, and would train again from that epoch. A resume repeats this."""

    @abstractmethod
    def review(self, trial: str, epoch: int) -> Job | Prune | None:
        """The trial has done its job, short of the horizon. Go on in place, prune it, or (None) pause it.

        A paused trial may be named by a later `choose`, even the very next. A resumed search also calls
        this for every trial that is paused, or that finished a shorter horizon.
        """

    @abstractmethod
    def choose(self, budget: RemainingBudget) -> Job | NewTrial | None:
        """Give a free worker a new or a paused trial, or None. With None and nothing running, the search ends."""

    def resume(self, trial: str, epoch: int) -> Job:
        """The trial goes on from `epoch` for a reason of the caller's, although `review` has paused or pruned it."""
        return Job(trial, min(max(2 * epoch, 1), self.epochs))

    def rivals_ahead(self, trial: str) -> float:
        """From 0, for a paused trial that goes on next, to about 1 for the least likely to."""
        return 0.0

    def epochs_to_finish(self, budget: RemainingBudget) -> float | None:
        """A guess at what the search has still to train. None takes the trials to come to be like those so far.

        It is asked at odd times, so it must change no decision. `budget.trials` includes those with no result yet.
        """
        return None

    def why_paused(self, trial: str) -> str:
        """A sentence with the numbers that keep this trial waiting."""
        return "waiting for a worker"

    def findings(self) -> str | None:
        """What the search has shown so far about trusting early results, as a sentence."""
        return None
