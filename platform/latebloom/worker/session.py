"""What a worker needs of each kind of code that it can train, and what it offers in return."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Protocol

from latebloom.storage.events import CheckpointSaved, WarningRaised
from latebloom.storage.store import Store
from latebloom.training.checkpoint_writer import Written
from latebloom.training.events import Ending
from latebloom.training.held_tensors import HeldTensor
from latebloom.training.parallel import DistributedContext
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.printed import PrintedLines
from latebloom.worker.process_state import ProcessState
from latebloom.worker.protocol import Closed, Failed, Heartbeat, Message, Open, Waiting
from latebloom.worker.task_log import TaskLog

_HEARTBEAT_SECONDS = 0.5


class TrialSession(Protocol):
    """One open trial: of a `Task` in our loop, of a function, or of a command. Every rank makes the same calls."""

    name: str

    def start(self) -> None: ...

    def advance(self, until: int | None) -> Waiting | Closed:
        """Reports each evaluation and checkpoint on the way."""

    def close(self, ending: Ending | None) -> Closed:
        """Without an `ending`, the trial can go on later."""

    def abandon(self, failed: Failed) -> Failed:
        """After an error: keep what is sound, and raise nothing. Returns what to report."""


class Program(Protocol):
    """The user's code, loaded once for a worker's life."""

    def open(self, command: Open) -> TrialSession: ...

    def close(self) -> None: ...


@dataclass
class Seat:
    """The trial that a worker has in hand. Under `search.stack` each lane has one, and they take turns."""

    stop: threading.Event
    log: TaskLog = field(default_factory=TaskLog)  # of the command at hand
    session: TrialSession | None = None
    trial: str | None = None  # the one that an error is charged to


class WorkerServices:
    def __init__(
        self, context: DistributedContext, send: Callable[[Message], None], stop: threading.Event, in_search: bool
    ) -> None:
        """Outside a search, no record would take a trial's MLflow calls or what it prints."""
        self.context = context
        self.seat = Seat(stop)
        self.printed = PrintedLines(send, context.rank)
        self.held: list[HeldTensor] = []  # the last trial's frozen weights, so that the next need not read or hash them
        self._send = send
        self._in_search = in_search
        self._next_heartbeat = 0.0
        self._state_when_built: ProcessState | None = None

    @property
    def stop(self) -> threading.Event:
        return self.seat.stop

    @property
    def log(self) -> TaskLog:
        return self.seat.log

    def report(self, message: Message) -> None:
        if self.context.rank == 0:
            self._send(message)

    def report_saved(self, trial: str, written: Written) -> None:
        self.report(CheckpointSaved(trial=trial, **asdict(written)))

    def warn(self, topic: str, text: str) -> None:
        self.report(WarningRaised(topic=topic, text=text))

    def beat(self) -> None:
        """Sends a heartbeat if one is due."""
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self.report(Heartbeat())

    def new_log(self, folder: Store | None) -> TaskLog:
        return TaskLog(folder, self.warn) if self.context.rank == 0 else TaskLog()

    def capturing(self, log: TaskLog | None) -> AbstractContextManager[None]:
        return capture_mlflow(log) if self._in_search else nullcontext()

    def note_process_state(self) -> None:
        self._state_when_built = ProcessState()

    def changed_process_state(self) -> ProcessState | None:
        """The present one, if a trial has changed one of torch's or the process's settings."""
        return ProcessState() if self._state_when_built and self._state_when_built.has_changed() else None

    def reset_process(self) -> None:
        """Undo what the last trial did to the process, and to the calling thread."""
        if self._state_when_built:
            self._state_when_built.restore()
