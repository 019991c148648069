"""Carries out commands on one rank. It loads the user's code once, so a start, a pause or a resume is cheap."""

import gc
import logging
import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from latebloom.errors import InputError
from latebloom.storage.events import SourcesFound
from latebloom.storage.outages import on_storage_wait
from latebloom.storage.store import Store
from latebloom.training.parallel import DistributedContext
from latebloom.worker.failures import describe_failure
from latebloom.worker.gpu import is_gpu_spoilt, release_gpu_memory
from latebloom.worker.late_imports import LateImports
from latebloom.worker.library_imports import collector_paused
from latebloom.worker.own_code.command import CommandProgram
from latebloom.worker.own_code.function import FunctionProgram, keeping_process_group
from latebloom.worker.process_state import ProcessState
from latebloom.worker.protocol import (
    Advance,
    Close,
    Closed,
    Command,
    Failed,
    ForLanes,
    GetCheckpoint,
    Heartbeat,
    Message,
    Open,
    Ready,
    RunTest,
    Waiting,
)
from latebloom.worker.session import Program, Seat, WorkerServices
from latebloom.worker.stack.lanes import Lanes
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.task_program import TaskProgram
from latebloom.worker.task_session import TaskSession

logger = logging.getLogger(__name__)


class Worker:
    """Every rank gets every command. Rank 0 reports; any rank reports its own failure, and what it prints."""

    def __init__(
        self,
        reference: TaskRef,
        context: DistributedContext,
        send: Callable[[Message], None],
        stop: threading.Event,
        in_search: bool = True,
    ) -> None:
        self._reference = reference
        self._context = context
        self._send = send
        self._in_search = in_search
        self._services = WorkerServices(context, send, stop, in_search)
        self._until_closed = ExitStack()
        self._late_imports: LateImports | None = None
        self._program: Program | None = None
        self._lanes: Lanes | None = None
        # A command's GPU work is in its own process. A rank has its GPU to itself, and must not wait for it after an
        # error, when it may be stuck in a collective.
        self._tends_gpu = context.device.type == "cuda" and not reference.command and not context.is_distributed

    def prepare(self, cpus: float, storage_problem: Callable[[], str | None] | None = None) -> None:
        """Load the code, and say `Ready` or why not. `storage_problem` tells if this process cannot use storage."""
        try:
            torch.set_num_threads(max(math.floor(cpus), 1))
            if storage_problem and (problem := storage_problem()):
                raise InputError(problem)
            if os.path.isdir(self._reference.home):
                os.chdir(self._reference.home)
            self._send(Heartbeat())  # From here on, silence is a constructor that hangs.
            self._program = self._load_program()
            self._services.note_process_state()
            gc.freeze()  # All this lives as long as the worker, and would make every full collection slow.
        except (Exception, SystemExit) as error:
            self._fail(error)
        else:
            # Not INFO: Ray Train puts its workers' root logger at that level, so the line would show unasked.
            logger.debug("Rank %d built %s on %s.", self._context.rank, self._reference.qualname, self._context.device)
            self._send(Ready())

    def handle(self, command: Command) -> None:
        if isinstance(command, ForLanes):
            self.lanes().handle(command)
            return
        if isinstance(command, Open):
            self._begin(command.trial, command.folder)
        elif isinstance(command, RunTest):
            self._begin(command.trial, command.checkpoint.rpartition("/")[0])
        self.attempt(partial(self._carry_out, command), is_new=isinstance(command, Open) and not command.resume)

    def attempt(self, work: Callable[[], object], is_new: bool = False) -> None:
        """An error fails the trial at hand. `is_new` is for one that is being opened for the first time."""
        services = self._services
        with services.capturing(services.log), on_storage_wait(services.beat):  # Waiting for storage is no hang.
            try:
                work()
            except (Exception, SystemExit) as error:
                if is_new and self._seat.session is None and (logged := services.log.take(str(self._seat.trial))):
                    services.report(logged)
                self._fail(error)
        if self._tends_gpu and self._seat.session is None:
            release_gpu_memory()  # Only here have the error and its frames let go of the trial.

    def lanes(self) -> Lanes:
        if self._lanes is None:
            assert isinstance(self._program, TaskProgram)
            self._lanes = Lanes(self, self._services, self._program)
        return self._lanes

    def take_seat(self, seat: Seat) -> None:
        self._services.seat = seat
        self._services.printed.turn_to(seat.trial if seat.session else None)

    @property
    def _seat(self) -> Seat:
        return self._services.seat

    def close(self) -> None:
        """For a process that lives on, perhaps to hold another worker."""
        session, self._seat.session = self._seat.session, None
        if session and not isinstance(session, TaskSession):  # It has a thread or a process.
            session.abandon(Failed(trial=session.name, detail="its worker was dismissed."))
        self._services.printed.end()
        if self._program:
            self._program.close()
        self._program = None
        self._lanes = None
        self._until_closed.close()
        gc.unfreeze()

    def _load_program(self) -> Program:
        reference = self._reference
        services = self._services
        if reference.command:
            return CommandProgram(reference, services)
        if self._in_search:
            self._late_imports = LateImports(reference)
            self._until_closed.enter_context(services.printed.taking_standard_streams())
        self._until_closed.enter_context(reference.recorded_code())
        services.seat.log = services.new_log(None)
        with services.capturing(services.log), ExitStack() as for_a_function:
            if self._context.is_distributed:
                for_a_function.enter_context(keeping_process_group())
            code = reference.code()
            if not isinstance(code, type):
                self._until_closed.enter_context(for_a_function.pop_all())
            # Only now, as the next worker in this process would not import it again.
            self._until_closed.callback(ProcessState().restore)
            program = (TaskProgram if isinstance(code, type) else FunctionProgram)(reference, services)
        # A first optimizer imports much of torch's compiler, which should not count against a first trial.
        with collector_paused():
            torch.optim.SGD([torch.zeros(1)])
        return program

    def _begin(self, trial: str, folder: str | None) -> None:
        self._seat.trial = trial
        self._seat.session = None
        self._services.seat.log = self._services.new_log(None if folder is None else Store(folder))
        self._services.printed.begin(trial)
        self._services.reset_process()

    def _carry_out(self, command: Command) -> None:
        program = self._program
        session = self._seat.session
        if isinstance(command, Open) and program:
            self._seat.session = program.open(command)
            self._report_late_imports()
            self._seat.session.start()
        elif isinstance(command, RunTest) and isinstance(program, TaskProgram):
            tested = program.test(command)
            self._services.printed.end()
            self._services.report(tested)
        elif session is None:
            return  # The trial failed before this command arrived.
        elif isinstance(command, Advance):
            self.answer(session.advance(command.until))
        elif isinstance(command, Close):
            self.answer(session.close(command.ending))
        elif isinstance(command, GetCheckpoint) and isinstance(session, TaskSession):
            self._services.report(session.checkpoint_files())

    def answer(self, answer: Waiting | Closed) -> None:
        self._report_late_imports()
        if isinstance(answer, Closed):
            self._seat.session = None
            self._services.printed.end()
        self._services.report(answer)

    def _report_late_imports(self) -> None:
        if self._late_imports and (sources := self._late_imports.take()):
            self._services.report(SourcesFound(sources=sources))

    def _fail(self, error: BaseException) -> None:
        failed = describe_failure(self._seat.trial, error)
        session, self._seat.session = self._seat.session, None
        if session:
            failed = session.abandon(failed)
        if self._tends_gpu and not failed.left_running and is_gpu_spoilt():
            failed = replace(failed, device_failed=True)
        self._services.printed.end()
        logger.debug("Rank %d failed in %s.", self._context.rank, self._seat.trial, exc_info=error)
        self._send(failed)
