"""What a driver tells a worker, and what it hears back. Imports no torch.

A report is a dict with a `kind`. These pass into the record as they are: `built`, `baselines`, `evaluated`,
`saved`, `packaged`, `tested`. These steer: `ready`, `pulse`, `damaged`, `waiting`, `closed`, `exported`, `failed`,
and from a group of workers `broken`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from latebloom.config.loop_settings import Goal
from latebloom.training.events import Ending

Message = dict[str, Any]
PROMPT = frozenset({"ready", "waiting", "closed", "tested", "exported", "failed", "broken"})
"""The reports that someone is waiting on. The others can travel in bulk."""


@dataclass(frozen=True)
class Open:
    """Build a trial, from the first sound checkpoint in `resume` or else from `files`."""

    trial: str
    params: dict[str, Any]
    loop: dict[str, Any]
    goal: Goal
    folder: str | None = None  # without one, the trial keeps no checkpoints of its own
    resume: tuple[str, ...] = ()
    files: dict[str, bytes] | None = None
    baselines: bool = False
    csv_log: bool = False


@dataclass(frozen=True)
class Advance:
    """Train to `until`, or with None to the next evaluation. Answered by `waiting` or `closed`."""

    until: int | None


@dataclass(frozen=True)
class Close:
    """Save the open trial and let it go: paused, or ended by the driver. Answered by `closed`."""

    ending: Ending | None = None


@dataclass(frozen=True)
class Export:
    """Answered by `exported`, with the files of a checkpoint of the open trial."""


@dataclass(frozen=True)
class Test:
    """Score a checkpoint on the test split, if there is one. Answered by `tested`."""

    trial: str
    params: dict[str, Any]
    loop: dict[str, Any]
    checkpoint: str
    model: str | None = None  # a folder to export it to as well, which `packaged` reports


@dataclass(frozen=True)
class Interrupt:
    """Overtakes other orders: the open trial stops after its step and is closed."""


Command = Open | Advance | Close | Export | Test | Interrupt


class WorkerHandle(Protocol):
    """One worker, or a group of them that acts as one."""

    def send(self, order: Command) -> None: ...

    def receive(self, seconds: float) -> list[Message]:
        """All reports so far, as soon as there is a prompt one or the time is up."""

    def close(self) -> None: ...
