"""Gathers what a user's code reports, in whatever order and by whatever way, into epochs. Imports no torch."""

import time
from collections import deque
from dataclasses import dataclass, field

from latebloom.errors import InputError
from latebloom.worker.own_code.link import Files
from latebloom.worker.task_log import TaskLog

_MOST_NAMES = 1000
_LINGER_SECONDS = 0.02  # for the rest of a first epoch's values, while it is not known whether there are any


@dataclass
class Epoch:
    number: int
    metrics: dict[str, float]  # without the goal's, the epoch has no evaluation
    is_held: bool = False  # The code waits at its end for an order.
    is_final: bool = False  # The code has left its loop, or ended.
    files: Files = field(default_factory=dict)  # of a final one


@dataclass
class Habits:
    """What a program's earlier trials have shown."""

    has_run: bool = False
    trailing: set[str] = field(default_factory=set)  # the names that follow the goal's within an epoch


class Collector:
    """In a loop, the code says where an epoch ends. Otherwise each value of the goal is one.

    Other values then join the next, unless their name first came after the goal's: those belong to the one before.
    """

    def __init__(self, goal: str, has_one_result: bool, patterns: set[str], habits: Habits, log: TaskLog) -> None:
        self.epochs: deque[Epoch] = deque()
        self.count = 0  # the number of the latest
        self.names: dict[str, None] = {}  # all that were reported
        self.has_loop = False
        self._goal = goal
        self._has_one_result = has_one_result
        self._patterns = patterns
        self._habits = habits
        self._log = log
        self._is_loop_over = False
        self._has_emitted_goal = False
        self._source: str | None = "pattern" if goal in patterns else None  # of the goal, which several may give
        self._pending: dict[str, float] = {}
        self._explicit: set[str] = set()  # the pending names that came by `trial.report`
        self._leading: set[str] | None = None  # known once the goal has come
        self._awaited: set[str] = set()  # trailing names that the pending epoch lacks
        self._lingers_until = 0.0

    @property
    def is_lingering(self) -> bool:
        return self._is_streaming and self._goal in self._pending and not self._awaited

    @property
    def _is_streaming(self) -> bool:
        return not self.has_loop and not self._has_one_result

    def begin_loop(self, epoch: int, has_curve: bool) -> None:
        """After that epoch, which is 0 unless it resumes."""
        if self.count or self._goal in self._pending:
            raise InputError(
                f"{self._goal} was given before the loop over epochs began, where it would count as epoch 1. "
                "Give it inside the loop only."
            )
        self.has_loop = True
        self.count = epoch
        self._has_emitted_goal = has_curve

    def end_loop(self) -> None:
        self._is_loop_over = True

    def add(self, metrics: dict[str, float], source: str) -> None:
        metrics = {name: value for name, value in metrics.items() if self._takes(name, source)}
        if self._is_loop_over and self._has_emitted_goal:
            self._log_apart(metrics)
        elif self._is_streaming:
            self._add_to_stream(metrics, source)
        else:
            self._pending |= metrics
            if source == "report":
                self._explicit.update(metrics)

    def end_epoch(self, number: int | None) -> bool:
        """The code waits. Returns whether an epoch has come of that, at whose end it is then held."""
        if number is None and (self._has_one_result or self._source != "report" or self._goal not in self._pending):
            return False
        self._emit(number or self.count + 1).is_held = True
        return True

    def leave_loop(self, number: int, files: Files) -> None:
        if self._goal in self._pending:
            epoch = self._emit(number)
            epoch.is_final = True
            epoch.files = files
        self.count = number
        self.end_loop()

    def settle(self) -> None:
        """Call it often. It ends an epoch whose values have all come."""
        if self.is_lingering and time.monotonic() >= self._lingers_until:
            self._emit(self.count + 1)

    def finish(self, returned: dict[str, float], horizon: int) -> None:
        """The code has ended. What a function has returned is its one result, unless it has reported a curve."""
        has_curve = not self._has_one_result and (self._has_emitted_goal or self._goal in self._pending)
        self.names |= dict.fromkeys(returned)
        if has_curve or self._goal not in returned:
            if self._goal in self._pending:
                number = self.count if self._is_loop_over else self.count + 1
                self._emit(number).is_final = not self._is_streaming
            self._log_apart(self._pending | returned)
        else:
            self._pending |= returned
            self._emit(horizon).is_final = True
        self._pending = {}
        self.end_loop()

    def _takes(self, name: str, source: str) -> bool:
        if name not in self.names and name != self._goal and len(self.names) >= _MOST_NAMES:
            self._log.drop(f"more than {_MOST_NAMES:,} names of metrics", "Report fewer.")
            return False
        self.names[name] = None
        if name in self._patterns:
            return source == "pattern"
        if name == self._goal and self._is_streaming:
            self._source = self._source or source
            return source == self._source
        return source == "report" or name not in self._explicit

    def _add_to_stream(self, metrics: dict[str, float], source: str) -> None:
        if self._leading is not None and self._goal not in metrics:
            trailing = {name: value for name, value in metrics.items() if name not in self._leading}
            metrics = {name: value for name, value in metrics.items() if name in self._leading}
            self._add_trailing(trailing)
        if not metrics:
            return
        if self._goal in self._pending:
            self._habits.trailing -= self._awaited  # They do not come in every epoch.
            self._emit(self.count + 1)
        self._pending |= metrics
        if self._goal not in metrics:
            return
        is_first = not self._habits.has_run
        if is_first:
            self._habits.has_run = True
            self._habits.trailing = self._patterns - self._pending.keys()
        self._leading = (self._leading or set()) | self._pending.keys()
        self._awaited = self._habits.trailing - self._pending.keys()
        self._lingers_until = time.monotonic() + (_LINGER_SECONDS if is_first and source != "pattern" else 0)

    def _add_trailing(self, metrics: dict[str, float]) -> None:
        self._habits.trailing.update(metrics)
        if self._goal in self._pending:
            self._pending |= metrics
            self._awaited -= metrics.keys()
        else:
            self._log_apart(metrics)

    def _emit(self, number: int) -> Epoch:
        has_goal = self._goal in self._pending
        self._has_emitted_goal |= has_goal
        self.count = number
        self.epochs.append(Epoch(number, self._pending if has_goal else {}))
        if not has_goal:
            self._log_apart(self._pending)
        self._pending = {}
        self._explicit = set()
        self._awaited = set()
        return self.epochs[-1]

    def _log_apart(self, metrics: dict[str, float]) -> None:
        """For values that belong to no evaluation. The goal's own curve takes none."""
        for name, value in metrics.items():
            self._log.add_metric(f"final/{name}" if name == self._goal else name, value, self.count)
