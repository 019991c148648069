"""The commands that a worker takes, and the messages that it sends back. Imports no torch."""

import math
from typing import Any, Protocol

from pydantic import InstanceOf
from pydantic.dataclasses import dataclass

from latebloom.config.loop_settings import Goal
from latebloom.storage.blobs import Blob
from latebloom.storage.events import (
    BaselinesScored,
    CheckpointSaved,
    Evaluated,
    ModelBuilt,
    ModelExported,
    ParamsRead,
    PassSummary,
    PausingFound,
    Prose,
    SourcesFound,
    TaskLogged,
    WarningRaised,
    WinnerTested,
)
from latebloom.training.events import Ending


@dataclass(frozen=True, kw_only=True)
class Open:
    """Build a trial, from the first sound checkpoint in `resume` or else from `files`."""

    trial: str
    params: dict[Any, Any]
    loop: dict[str, Any]
    goal: Goal
    folder: str | None = None  # without one, the trial keeps no checkpoints of its own
    resume: tuple[str, ...] = ()
    files: dict[str, InstanceOf[Blob]] | None = None
    baselines: bool = False
    csv_log: bool = False
    watch: tuple[str, ...] = ()  # searched parameters that no trial has read yet
    last_recorded: tuple[int, int] | None = None  # the step and epoch of its last evaluation in the record
    # The rest is for a function or a command, whose checkpoints, if it has any, hold none of it.
    curve: tuple[tuple[int, float], ...] = ()  # the metric in the record, by epoch
    excluded_epochs: frozenset[int] = frozenset()  # those of `curve` that cannot be the best
    parameters: int | None = None  # of its model, as recorded
    seconds_trained: float = 0.0
    timeout: float = math.inf
    has_raised_horizon: bool = False  # since the trial was sampled


@dataclass(frozen=True)
class Advance:
    """Train to `until`, or with None to the next evaluation. Answered by `Waiting` or `Closed`."""

    until: int | None


@dataclass(frozen=True)
class Close:
    """Save the open trial and let it go: paused, or ended by the controller. Answered by `Closed`."""

    ending: Ending | None = None


@dataclass(frozen=True)
class GetCheckpoint:
    """Answered by `CheckpointFiles`, for a caller that stores the open trial's checkpoints itself."""


@dataclass(frozen=True, kw_only=True)
class RunTest:
    """Score a checkpoint on the test split, if there is one. Answered by `WinnerTested`."""

    trial: str
    params: dict[Any, Any]
    loop: dict[str, Any]
    checkpoint: str
    export_to: str | None = None  # a folder for the model, which `ModelExported` reports


@dataclass(frozen=True)
class Interrupt:
    """Overtakes other commands: the open trial stops after its step and is closed."""


@dataclass(frozen=True)
class ForLanes:
    """Under `search.stack`: commands, each with the number of its lane. Answered by `LanesWaiting`."""

    commands: tuple[tuple[int, Any], ...]


Command = Open | Advance | Close | GetCheckpoint | RunTest | Interrupt | ForLanes


@dataclass(frozen=True)
class Ready:
    """The task is built, and the worker takes commands."""


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life from a worker that is training."""


@dataclass(frozen=True, kw_only=True)
class Printed:
    """A trial's output. It is no sign of life, as a trial can print for ever."""

    trial: str
    rank: int
    lines: list[Prose]


@dataclass(frozen=True, kw_only=True)
class CheckpointsDamaged:
    """The trial could not resume from these, and goes on from an earlier state."""

    trial: str
    names: list[str]


@dataclass(frozen=True, kw_only=True)
class Waiting:
    """The trial has trained as far as it was told to, and stays open for the next command."""

    trial: str
    epoch: int
    ending: Ending | None
    # For `Advance(None)`, where the trial ended before any new evaluation: metrics, epoch, step, samples and seconds.
    last_result: dict[str, int | float] | None = None


@dataclass(frozen=True, kw_only=True)
class Closed:
    """The trial is saved. Without an `ending` it can go on later."""

    trial: str
    ending: Ending | None
    passes: tuple[PassSummary, ...] = ()
    left_running: bool = False  # Its thread could not be stopped, so the worker is of no more use.


@dataclass(frozen=True, kw_only=True)
class CheckpointFiles:
    files: dict[str, InstanceOf[Blob]]  # empty if training has diverged
    epoch: int
    step: int


@dataclass(frozen=True, kw_only=True)
class Failed:
    """An exception ended the trial or, if `trial` is None, kept the task from being built."""

    trial: str | None
    detail: str
    traceback: str | None = None
    bad_input: bool = False
    fatal: bool = False  # No other trial could do better, so the search stops.
    out_of_memory: bool = False
    device_failed: bool = False  # Every later CUDA call in that process would fail too.
    left_running: bool = False  # Its thread could not be stopped, so the worker is of no more use.
    is_own: bool = False  # Nothing that earlier trials left on the worker can have caused it.
    ruled_out: str | None = None  # the reason for ending, if this is no error
    lost_peer: bool = False  # The error came from a collective with another rank.


@dataclass(frozen=True)
class WorkerDied:
    """The worker is beyond use. Its handle sends this in its place."""

    detail: str


@dataclass(frozen=True)
class LanesWaiting:
    """Some lanes have answered, or an `Interrupt` has come. The others go on with the next `ForLanes`."""

    most_open: int | None  # trials, if it has found that it should hold fewer than it is given
    member_steps: int  # that trials have taken in its stacks so far
    stack_steps: int


# These messages are events, and go into the record as they are.
RecordedMessage = (
    ModelBuilt
    | BaselinesScored
    | Evaluated
    | CheckpointSaved
    | ModelExported
    | WinnerTested
    | TaskLogged
    | ParamsRead
    | PausingFound
    | SourcesFound
    | WarningRaised
)
# Someone waits for these. The others can travel in bulk.
UrgentMessage = Ready | Waiting | Closed | CheckpointFiles | WinnerTested | Failed | WorkerDied | LanesWaiting
Message = RecordedMessage | UrgentMessage | Heartbeat | Printed | CheckpointsDamaged


class WorkerHandle(Protocol):
    """One worker, or a group of ranks that acts as one."""

    def send(self, command: Command) -> None: ...

    def receive(self, seconds: float) -> list[Message]:
        """All messages so far, once there is an urgent one, and after `seconds` at the latest."""

    def close(self) -> None: ...
