"""Carries out the commands of several lanes on one thread. Each lane is to the controller what a worker is."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from latebloom.training.requests import Request, ScoresWanted, StepsWanted
from latebloom.training.stack.checking import first_losses
from latebloom.training.stack.member import Member
from latebloom.training.stack.memory import free_bytes
from latebloom.training.stack.stacker import Stacker
from latebloom.worker.process_state import ProcessState
from latebloom.worker.protocol import Advance, Closed, Command, ForLanes, Interrupt, LanesWaiting, Open, Waiting
from latebloom.worker.session import Seat, WorkerServices
from latebloom.worker.stack.shared_state import SharedState, TrialValues
from latebloom.worker.task_program import TaskProgram
from latebloom.worker.task_session import TaskSession

_FEWEST_TO_JUDGE_BY = 8  # trials in a row that train alone, before the worker takes one at a time
_MEMORY_KEPT_FREE = 0.5  # of what was free at the start, as other workers open trials too


class Host(Protocol):
    """The worker, which does everything for the trial in its present seat."""

    def take_seat(self, seat: Seat) -> None: ...

    def handle(self, command: Command) -> None: ...

    def attempt(self, work: Callable[[], object]) -> None: ...

    def answer(self, answer: Waiting | Closed) -> None: ...


@dataclass(eq=False)
class _Lane:
    seat: Seat = field(default_factory=lambda: Seat(threading.Event()))
    commands: deque[Command] = field(default_factory=deque)
    values: TrialValues = field(default_factory=TrialValues)
    process: ProcessState | None = None  # if its trial has changed a setting of the process
    member: Member | None = None
    advance: Advance | None = None  # the command that `advancing` carries out
    advancing: Generator[Request, None, Waiting | Closed] | None = None
    request: Request | None = None  # that has not been answered yet


class Lanes:
    def __init__(self, host: Host, services: WorkerServices, program: TaskProgram) -> None:
        self.stacker = Stacker(self._warn, self._is_wanted_elsewhere)
        self._host = host
        self._services = services
        self._program = program
        self._overtaken = services.stop  # set when further commands are on their way
        self._shared = SharedState(program.task)
        self._lanes: dict[int, _Lane] = {}
        self._current: _Lane | None = None
        self._most_open: int | None = None
        self._turns_left = 0  # trials to take one at a time, as stacks have been futile
        self._patience = _FEWEST_TO_JUDGE_BY
        self._least_free_bytes = _MEMORY_KEPT_FREE * free_bytes(services.context.device)
        self._numbers = itertools.count()
        self._warned_of: set[str] = set()
        self._has_answered = False

    @property
    def members(self) -> list[Member]:
        return [lane.member for lane in self._lanes.values() if lane.member]

    @property
    def _limit(self) -> int | None:
        """Of open trials."""
        return 1 if self._turns_left else self._most_open

    @property
    def has_work(self) -> bool:
        return any(lane.commands or lane.request for lane in self._lanes.values())

    def handle(self, delivery: ForLanes) -> None:
        """Trains until a lane has something to tell, and then says `LanesWaiting`."""
        for number, command in delivery.commands:
            lane = self._lanes.setdefault(number, _Lane())
            lane.commands.append(command)
            if isinstance(command, Interrupt):
                lane.seat.stop.set()
        self._has_answered = False
        while True:
            self._follow_commands()
            waiting = [lane for lane in self._lanes.values() if lane.request]
            if self._has_answered or self._overtaken.is_set() or not (waiting or self._can_open()):
                break
            if not waiting:
                continue
            with self._services.capturing(None):
                answered = self._serve(waiting)
            for lane in answered:
                self._go_on(lane)
            self._give_up_if_futile()
        stacker = self.stacker
        self._services.report(LanesWaiting(self._limit, stacker.member_steps, stacker.stack_steps))

    def _follow_commands(self) -> None:
        """Trials are closed first, to make room."""
        for may_open in (False, True):
            for lane in self._lanes.values():
                while lane.commands and lane.advancing is None:
                    if isinstance(lane.commands[0], Open) and not (may_open and self._has_room(lane)):
                        break
                    self._carry_out(lane, lane.commands.popleft())

    def _can_open(self) -> bool:
        return not self.members and any(lane.commands for lane in self._lanes.values())

    def _has_room(self, lane: _Lane) -> bool:
        members = self.members
        if not members:
            return True
        if any(member.learner.task is not self._program.task for member in members):
            return False  # Opening a trial ends the use of an earlier version of the code.
        if lane.seat.stop.is_set() and self._limit != 1:
            return True  # It will close at once.
        if self._most_open is None and free_bytes(self._services.context.device) < self._least_free_bytes:
            self._most_open = len(members)
            self._warn(
                "stack/open", f"Memory holds only {len(members)} of these trials at once, so stacks are smaller."
            )
        return self._limit is None or len(members) < self._limit

    def _carry_out(self, lane: _Lane, command: Command) -> None:
        if isinstance(command, Interrupt):  # All that it was meant to overtake is done.
            lane.seat.stop.clear()
        elif isinstance(command, Advance):
            if isinstance(lane.seat.session, TaskSession):
                lane.advance = command
                lane.advancing = lane.seat.session.advancing(command.until)
                self._go_on(lane)
        elif isinstance(command, Open):
            self._open_beside_others(lane, command)
        else:
            if lane.member is None:
                lane.values = self._shared.new_trial()
            self._enter(lane)
            self._host.handle(command)
            self._note_end(lane)

    def _open_beside_others(self, lane: _Lane, command: Open) -> None:
        """The trial that was opened last shows whether the new one changes anything that it uses."""
        witness = max(self.members, key=lambda member: member.number, default=None)
        with self._services.capturing(None):
            before = witness and first_losses(witness)
            self._open(lane, command)
            after = first_losses(witness) if witness and before else before
            if witness and after != before and after == first_losses(witness):  # Otherwise it differs each time.
                self._open_one_at_a_time()
                self._warn(
                    "stack/shared",
                    f"search.stack has no effect: trials train one at a time, because opening {command.trial} changed "
                    f"what {witness.name} computes. Keep a trial's values in its model, or read them from hp.",
                )

    def _open_one_at_a_time(self) -> None:
        """Every open trial is saved before it takes another step, and opened anew in its turn."""
        self._most_open = 1
        for lane in self._lanes.values():
            if lane.member and isinstance(session := lane.seat.session, TaskSession):
                self._enter(lane)
                if lane.advancing and lane.advance:
                    lane.advancing.close()
                    lane.commands.appendleft(lane.advance)
                self._host.attempt(partial(self._suspend, lane, session))
                lane.member = lane.advancing = lane.request = lane.seat.session = None

    def _suspend(self, lane: _Lane, session: TaskSession) -> None:
        lane.commands.appendleft(session.suspend())

    def _open(self, lane: _Lane, command: Open) -> None:
        lane.values = self._shared.new_trial()
        self._enter(lane)
        self._host.handle(command)
        session = lane.seat.session
        if not isinstance(session, TaskSession):
            self._note_end(lane)
            return
        session.trainer.is_in_stack = True
        lane.process = self._services.changed_process_state()
        own_state = partial(self._own_state, lane)
        lane.member = Member(session.trainer, session.name, next(self._numbers), partial(self._enter, lane), own_state)
        if session.trainer.learner.task is not self._program.task:
            lane.member.obstacle = "it goes on with the code from before an edit"
        self._host.attempt(partial(session.trainer.learner.loader, "val"))  # A task may load it lazily, for all.
        if lane.seat.session is None:
            self._note_end(lane)

    def _own_state(self, lane: _Lane) -> dict[str, tuple[dict[object, object], object, object]]:
        state = self._shared.of_trial(lane.values)
        if lane.process:
            state["a setting of the process"] = {}, None, repr(lane.process)
        return state

    def _enter(self, lane: _Lane) -> None:
        """Before any of the user's code runs for its trial."""
        self._shared.switch_to(lane.values)
        if lane is not self._current:
            self._host.take_seat(lane.seat)
            if lane.process:
                lane.process.restore()
            elif self._current and self._current.process:
                self._services.reset_process()
            self._current = lane
        if lane.member:
            lane.member.learner.task.hp = lane.member.learner.hp

    def _go_on(self, lane: _Lane) -> None:
        """Until its next request, or its answer."""

        def resume() -> None:
            assert lane.advancing is not None
            try:
                lane.request = next(lane.advancing)
            except StopIteration as stop:
                self._host.answer(stop.value)

        lane.request = None
        self._enter(lane)
        self._host.attempt(resume)
        if lane.request is None:
            lane.advancing = None
            self._note_end(lane)

    def _note_end(self, lane: _Lane) -> None:
        """It has told the controller something that needs an answer."""
        self._has_answered = True
        if lane.seat.session is None and lane.member:
            self._note_turn(lane.member)
            lane.member = None

    def _serve(self, waiting: list[_Lane]) -> list[_Lane]:
        """Returns the lanes whose requests are answered."""
        if stopping := [lane for lane in waiting if lane.seat.stop.is_set()]:
            for lane in stopping:
                if isinstance(lane.request, StepsWanted):
                    lane.request.alone = 1  # The trainer looks up after a step.
            return stopping
        lanes = {lane.member: lane for lane in waiting if lane.member}
        if scores := {member: each.request for member, each in lanes.items() if isinstance(each.request, ScoresWanted)}:
            self.stacker.score(scores)
            return [lanes[member] for member in scores]
        steps = {member: each.request for member, each in lanes.items() if isinstance(each.request, StepsWanted)}
        return [lanes[member] for member in self.stacker.take_steps(steps)]

    def _give_up_if_futile(self) -> None:
        """Trials that take turns hold more memory, and give the scheduler its results later."""
        lone = self.stacker.lone
        if self._limit != 1 and len(lone) >= _FEWEST_TO_JUDGE_BY and all(m.number in lone for m in self.members):
            self._turns_left = self._patience
            self._patience *= 2
            ((why, _),) = Counter(lone.values()).most_common(1)
            self._warn(
                f"stack/{why}", f"Trials train one at a time where they cannot share a stack, here because {why}."
            )

    def _note_turn(self, member: Member) -> None:
        """Later trials may be of a kind that stacks, so it tries again, but ever more seldom."""
        if self._turns_left and member.number not in self.stacker.lone:
            self._turns_left -= 1
            if not self._turns_left:
                self.stacker.lone.clear()

    def _is_wanted_elsewhere(self) -> bool:
        self._services.beat()
        return self._overtaken.is_set()

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self._services.warn(topic, text)
