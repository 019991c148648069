"""`search.stack`: each worker has several lanes, and the controller takes every lane for a worker.

So a member of a stack is started, paused, stopped and tried again as any trial is.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from latebloom.search.controller import SearchController
from latebloom.search.worker_state import WorkerState
from latebloom.worker.protocol import (
    Command,
    Failed,
    ForLanes,
    Heartbeat,
    Interrupt,
    LanesWaiting,
    Message,
    Printed,
    Ready,
    Waiting,
    WorkerDied,
)

_SHARED_LOSSES = 2  # Then a trial has a worker to itself, so that one that kills workers takes no other with it.


@dataclass
class _Worker:
    lanes: list[str]  # The first is there from the start, and the others are added as they are needed.
    most: int  # lanes that may be given a job
    is_ready: bool = False
    is_used: bool = False
    is_retiring: bool = False  # It ends once its trials have, as a failure may have left it unfit for more.
    is_training: bool = False  # from a delivery of commands until it says `LanesWaiting`
    unsent: list[tuple[int, Command]] = field(default_factory=list)  # until then
    waiting: dict[str, Waiting] = field(default_factory=dict)  # likewise, by lane
    lane_of: dict[str, str] = field(default_factory=dict)  # by trial
    held: dict[str, list[Command]] = field(default_factory=dict)  # by lane, until the others are idle
    steps: tuple[int, int] = (0, 0)  # of members in stacks, and of stacks


class StackController(SearchController):
    """To a backend it is a controller like any other."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._size = self._sweep.search.stack
        self._hosts: dict[str, _Worker] = {}
        self._past_steps: list[tuple[int, int]] = []
        self._shared_losses: Counter[str] = Counter()
        self._steps_before = self._steps_trained()

    def summary(self) -> str | None:
        steps = [*self._past_steps, *(host.steps for host in self._hosts.values())]
        of_members = sum(count for count, _ in steps)
        if not of_members:
            return None
        share = min(of_members / max(self._steps_trained() - self._steps_before, 1), 1)
        size = of_members / sum(count for _, count in steps)
        return f"{share:.0%} of the steps were taken in stacks, of {size:.3g} trials on average."

    def _steps_trained(self) -> int:
        return sum(trial.evaluations[-1].step for trial in self._state.trials.values() if trial.evaluations)

    # What a backend calls.

    def wants_worker(self) -> bool:
        if self._finished or self.is_stopping or len(self._hosts) >= self.capacity:
            return False
        if self._endings.fresh_retries.waiting and all(host.is_used for host in self._hosts.values()):
            return True
        if self.pool.out_of_jobs and self._hosts:
            return False
        return len(self._hosts) < self._planner.most_useful_workers()

    def is_waiting(self, name: str) -> bool:
        host = self._hosts[name]
        return host.is_ready and not host.is_training

    def on_worker_added(self, name: str) -> None:
        self._hosts[name] = _Worker([f"{name}/0"], self._size)
        super().on_worker_added(f"{name}/0")

    def on_messages(self, name: str, messages: list[Message]) -> list[Command] | None:
        host = self._hosts.get(name)
        if host is None:
            return None
        if why := self._why_lost(host, messages):
            self._deliver(host, [message for message in messages if not _ends_worker(message)])
            self.on_worker_lost(name, why)
            return None
        commands = self._exchange(host, messages)
        self.disk.enforce(self.pool.busy_trials())
        if self._has_ended(host):
            self._remove(name)
            return None
        is_first_news = bool(commands) and not host.unsent
        host.unsent += commands
        if host.is_training:
            return [Interrupt()] if is_first_news else []
        if not (host.unsent or self._busy_lanes(host)):
            return []
        delivery = ForLanes(tuple(host.unsent))
        host.unsent = []
        host.is_training = True
        return [delivery]

    def on_worker_lost(self, name: str, why: str, hung: bool = False) -> None:
        """Nothing tells which of several trials is to blame."""
        if name not in self._hosts:
            super().on_worker_lost(name, why, hung)
            return
        host = self._hosts[name]
        running = [lane for lane in self._busy_lanes(host) if lane not in host.held]
        for lane in host.lanes:
            worker = self._workers.get(lane)
            if worker and worker.job and worker.job_sent and (len(running) > 1 or lane in host.held):
                worker.job_sent = False
                if lane not in host.held and not self.is_stopping and not worker.closing:
                    self._shared_losses[worker.job.trial] += _SHARED_LOSSES if hung else 1
                    self._endings.note_shared_loss(worker.job, why)
            super().on_worker_lost(lane, why, hung and len(running) == 1)
        if len(running) > 1 and not self.is_stopping:
            self._display.say(f"{len(running)} trials lost their worker and go on from their last checkpoints: {why}")
        self._remove(name)

    def poll(self) -> list[str]:
        killed = [name for name, host in self._hosts.items() if self._hangs(host)]
        for name in killed:
            self.on_worker_lost(name, self._why_hung(), hung=True)
        for lane in super().poll():
            name = lane.rpartition("/")[0]
            if name in self._hosts:
                self.on_worker_lost(name, "another of its trials did not stop.")
                killed.append(name)
        return killed

    def _hung_workers(self) -> list[str]:
        return []  # A lane is silent only if its whole worker is.

    def _hangs(self, host: _Worker) -> bool:
        return bool(self._busy_lanes(host)) and self._is_silent(self._workers[host.lanes[0]])

    # One delivery.

    def _why_lost(self, host: _Worker, messages: list[Message]) -> str | None:
        for message in messages:
            if isinstance(message, WorkerDied):
                return message.detail
            if isinstance(message, Failed) and _ends_worker(message) and len(self._busy_lanes(host)) > 1:
                return message.detail
        return None

    def _exchange(self, host: _Worker, messages: list[Message]) -> list[tuple[int, Command]]:
        """All results are in before any trial is judged, as they came at the same moment."""
        self._deliver(host, messages)
        waiting: dict[str, Waiting] = {}
        if not host.is_training:
            waiting, host.waiting = host.waiting, {}
        self._end_released_runs()
        commands: dict[str, list[Command]] = {}
        for lane in host.lanes:
            worker = self._workers[lane]
            if worker.job is not None:
                worker.takes_jobs = self._takes_jobs(host, lane)
                commands[lane] = self._next_commands(worker, waiting.get(lane))
        while lane_with_room := self._free_lane(host):
            worker = self._workers[lane_with_room]
            worker.takes_jobs = True
            commands[lane_with_room] = commands.get(lane_with_room, []) + self._next_commands(worker, None)
            if worker.job is None:
                break
        for lane in commands:
            worker = self._workers[lane]
            if worker.job and worker.job_sent:  # Until then another lane may still be closing its trial.
                host.lane_of[worker.job.trial] = lane
        self._hold_suspects(host, commands)
        return [(host.lanes.index(lane), command) for lane, own in commands.items() for command in own]

    def _deliver(self, host: _Worker, messages: list[Message]) -> None:
        first = self._workers[host.lanes[0]]
        first.started |= bool(messages)
        if any(not isinstance(message, Printed) for message in messages) or (first.ready and not host.is_training):
            self._note_sign_of_life(first)
        for message in messages:
            lane = host.lane_of.get(getattr(message, "trial", None) or "", host.lanes[0])
            if isinstance(message, LanesWaiting):
                host.is_training = False
                host.most = min(message.most_open or self._size, self._size)
                host.steps = message.member_steps, message.stack_steps
            elif isinstance(message, Waiting):
                host.waiting[lane] = message
                self._shared_losses.pop(message.trial, None)
            elif not isinstance(message, Heartbeat):
                host.is_ready |= isinstance(message, Ready)
                host.is_retiring |= self._handle(self._workers[lane], message)

    def _takes_jobs(self, host: _Worker, lane: str) -> bool:
        others = sum(each != lane and self._workers[each].job is not None for each in host.lanes)
        return not (host.is_retiring or self._has_suspect(host, but=lane)) and others < self._share(host)

    def _share(self, host: _Worker) -> int:
        """Trials go side by side on workers before they go into stacks."""
        return min(host.most, math.ceil(self._planner.most_useful_workers() / self.capacity))

    def _free_lane(self, host: _Worker) -> str | None:
        free = [lane for lane in host.lanes if self._workers[lane].job is None]
        if not host.is_ready or self.is_stopping or host.is_retiring or self._has_suspect(host):
            return None
        if len(host.lanes) - len(free) >= self._share(host):
            return None
        if free:
            return free[0]
        lane = f"{host.lanes[0].rpartition('/')[0]}/{len(host.lanes)}"
        host.lanes.append(lane)
        self._workers[lane] = WorkerState(last_heard=0.0, started=True, ready=True, trials_opened=int(host.is_used))
        return lane

    def side_by_side(self) -> tuple[int, int]:
        shares = [self._share(host) for host in self._hosts.values() if host.is_ready]
        return max(len(shares), 1), max(shares, default=1)

    def _is_suspect(self, lane: str) -> bool:
        job = self._workers[lane].job
        return job is not None and self._shared_losses[job.trial] >= _SHARED_LOSSES

    def _has_suspect(self, host: _Worker, but: str | None = None) -> bool:
        return bool(self._shared_losses) and any(lane != but and self._is_suspect(lane) for lane in host.lanes)

    def _hold_suspects(self, host: _Worker, commands: dict[str, list[Command]]) -> None:
        for lane in list(commands):
            if commands[lane] and (lane in host.held or self._is_suspect(lane)):
                host.held.setdefault(lane, []).extend(commands.pop(lane))
        if not host.held:
            host.is_used |= any(commands.values())
            return
        others = [lane for lane in self._busy_lanes(host) if lane not in host.held]
        for lane in list(host.held) if self.is_stopping else [] if others else list(host.held)[:1]:
            commands[lane] = host.held.pop(lane)
        host.is_used = True

    def _busy_lanes(self, host: _Worker) -> list[str]:
        return [lane for lane in host.lanes if lane in self._workers and self._workers[lane].is_busy]

    def _has_ended(self, host: _Worker) -> bool:
        lanes = [self._workers[lane] for lane in host.lanes]
        if host.is_retiring:
            return all(lane.is_idle for lane in lanes)
        return all([self._idle_too_long(lane) for lane in lanes])  # noqa: C419  Each notes since when it is idle.

    def _remove(self, name: str) -> None:
        host = self._hosts.pop(name)
        self._past_steps.append(host.steps)
        for lane in host.lanes:
            self._workers.pop(lane, None)
        self.pool.out_of_jobs = self.pool.out_of_jobs and not host.is_retiring


def _ends_worker(message: Message) -> bool:
    """After a fault on a GPU, whichever trial calls it next gets the error."""
    return isinstance(message, WorkerDied) or (isinstance(message, Failed) and message.device_failed)
