"""Keeps track of the workers, and turns the planner's jobs into their commands. It knows nothing of Ray."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from latebloom.config.sweep import Sweep
from latebloom.errors import SearchError
from latebloom.schedulers.base import Job
from latebloom.search.closing import FinalTest, Restore
from latebloom.search.commands import OpeningCommands
from latebloom.search.disk_bound import DiskBound
from latebloom.search.display import Display
from latebloom.search.endings import Endings
from latebloom.search.failures import storage_error
from latebloom.search.pause_meter import Opening
from latebloom.search.pause_watch import PauseWatch
from latebloom.search.planner import Planner
from latebloom.search.recorder import Recorder
from latebloom.search.retraining import next_stop
from latebloom.search.trial_output import TrialOutput
from latebloom.search.worker_state import WorkerPool, WorkerState
from latebloom.storage.events import Evaluated, TrialStarted
from latebloom.storage.journal import Journal
from latebloom.training.events import Ending
from latebloom.worker import debugger
from latebloom.worker.protocol import (
    Advance,
    Close,
    Closed,
    Command,
    Failed,
    Heartbeat,
    Interrupt,
    Message,
    Printed,
    Ready,
    Waiting,
    WorkerDied,
)

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 30.0  # then a worker is let go, so that an autoscaler can have its machine back
_SAVE_SECONDS = 30.0  # for workers to save after an interruption
_FAILED_STARTS = 5
_LEAST_BUILD_SECONDS = 60.0  # A short `search.timeout` suits batches, and would not let a task import its libraries.


@dataclass(frozen=True)
class _EndOrder:
    ending: Ending
    deadline: float  # for its worker to save it


class SearchController:
    """A backend calls `on_worker_added`, `on_messages`, `on_worker_lost` and `poll` from one thread, until `done`."""

    def __init__(
        self,
        sweep: Sweep,
        journal: Journal,
        planner: Planner,
        display: Display,
        on_poll: Callable[[], None],
        csv_log: bool = False,
    ) -> None:
        self.pool = WorkerPool()
        self.is_patient: Callable[[], bool] = lambda: False  # whether saving may last until a second signal
        self.stops: Sequence[int] = ()  # further epochs at which a job halts, which evaluates its trial
        self.error: Exception | None = None
        self.has_lost_a_worker = False
        self.output = TrialOutput(journal.state, display)
        self.disk = DiskBound(journal, planner, sweep.keep, display)
        self._sweep = sweep
        self._journal = journal
        self._state = journal.state
        self._planner = planner
        self._display = display
        self._on_poll = on_poll
        self._opening_commands = OpeningCommands(sweep, journal.state, csv_log)
        self._workers = self.pool.workers
        self._stop_deadline: float | None = None
        self._to_end: dict[str, _EndOrder] = {}  # the runs that a worker must let go of first
        self._finished = False
        self._pause_watch = PauseWatch(journal, planner, display)
        self._failed_starts = 0
        self._recorder = Recorder(sweep, journal, planner, display, self.disk, self.output)
        self._endings = Endings(
            sweep,
            journal,
            planner,
            display,
            pool=self.pool,
            disk=self.disk,
            recorder=self._recorder,
            opening_commands=self._opening_commands,
            stop=self.stop,
            end_run=self.end_run,
        )

    @property
    def capacity(self) -> int:
        return self.pool.capacity

    @capacity.setter
    def capacity(self, workers: int) -> None:
        self.pool.capacity = workers

    @property
    def done(self) -> bool:
        if self._stop_deadline is None:
            return self._finished
        return not self.pool.is_any_busy() or time.monotonic() >= self._stop_deadline

    @property
    def is_stopping(self) -> bool:
        return self._stop_deadline is not None

    def stop(self, error: Exception | None = None) -> None:
        """Have the workers save and leave off. Safe in a signal handler; a second signal stops waiting for them."""
        self.error = self.error or error
        if not self.is_stopping:
            self._stop_deadline = math.inf if self.is_patient() and not error else time.monotonic() + _SAVE_SECONDS
        elif error is None:
            self._stop_deadline = time.monotonic()

    def end_run(self, name: str, ending: Ending) -> None:
        """End a run for good, in whatever state. It may be called while a message is being handled.

        One that a worker has in hand is saved first, so its event follows later. One that has ended, or ends by itself
        meanwhile, keeps its own reason, and is not tried again in this run of the search.
        """
        self._planner.withdraw(name)
        self._endings.fresh_retries.withdraw(name)  # Its closing is no sign that a retry has worked.
        self._to_end.setdefault(name, _EndOrder(ending, time.monotonic() + _SAVE_SECONDS))

    def wants_worker(self) -> bool:
        if self._finished or self.is_stopping or len(self._workers) >= self.pool.capacity:
            return False
        if len(self._endings.fresh_retries.waiting) > sum(
            not worker.trials_opened for worker in self._workers.values()
        ):
            return True
        if self.pool.out_of_jobs and self._workers:
            return False
        return len(self._workers) < self._planner.most_useful_workers()

    def is_waiting(self, name: str) -> bool:
        """Whether the worker has nothing to do until it is told something."""
        worker = self._workers[name]
        return worker.ready and not worker.job_sent

    def on_worker_added(self, name: str) -> None:
        logger.info("Starting worker %s.", name)
        self._workers[name] = WorkerState(last_heard=time.monotonic())

    def on_messages(self, name: str, messages: list[Message]) -> list[Command] | None:
        """Take a worker's messages, if any, and give its next commands. None lets it go."""
        commands = self._answer(name, messages)
        self.disk.enforce(self.pool.busy_trials())
        return commands

    def _answer(self, name: str, messages: list[Message]) -> list[Command] | None:
        worker = self._workers.get(name)
        if worker is None:
            return None
        if messages:
            worker.started = True
        if any(not isinstance(message, Printed) for message in messages) or (worker.ready and not worker.is_busy):
            self._note_sign_of_life(worker)
        if worker.opening and messages:
            self._pause_watch.observe(worker.opening, messages, time.monotonic())
        waiting = None
        for message in messages:
            if not isinstance(message, Heartbeat | Printed):
                logger.debug("From worker %s: %.300r", name, message)
            if isinstance(message, WorkerDied):
                self.on_worker_lost(name, message.detail)
                return None
            if isinstance(message, Waiting):
                waiting = message
            elif self._handle(worker, message):
                self._replace(name)
                return None

        self._end_released_runs()
        commands = self._next_commands(worker, waiting)
        if self._idle_too_long(worker):
            logger.info("Letting worker %s go, as it has had nothing to do for %g s.", name, _IDLE_SECONDS)
            del self._workers[name]
            return None
        for command in commands:
            logger.debug("To worker %s: %.300r", name, command)
        return commands

    def on_worker_lost(self, name: str, why: str, hung: bool = False) -> None:
        """Its trial goes on from its last checkpoint, unless it hung or is out of retries."""
        worker = self._workers.pop(name, None)
        if worker is None:
            return
        logger.info("Lost worker %s: %s", name, why)
        self.has_lost_a_worker = True
        self.pool.out_of_jobs = False
        now = time.monotonic()
        was_closing = bool(worker.closing)  # Then it had not begun its next job.
        for trial, ending in list(worker.closing.items()):
            if trial in self._to_end:
                worker.release(trial)
            elif hung:
                worker.release(trial)
                self._endings.end_in_error(trial, f"{why} It was being saved and closed.")
            else:
                self._endings.on_closed(worker, Closed(trial=trial, ending=ending), now, self.is_stopping)
        if not worker.ready:
            self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS + self.pool.capacity - 1:
            self.stop(
                SearchError(f"{self._failed_starts} workers in a row died before they were ready. The last: {why}")
            )
        if worker.job is None or self.is_stopping or self._is_to_end(worker):
            return
        if worker.job_sent and not was_closing:
            self._endings.retry_or_fail(worker.job, why, hung, worker.uncounted_seconds(worker.job.trial, now))
        else:
            self._planner.put_back(worker.job)

    def poll(self) -> list[str]:
        """Call this often. Returns the workers that hang, which the backend must kill."""
        if self._journal.failure and not self.error:
            self.stop(storage_error(self._journal.failure))
        hung = self._hung_workers()
        for name in hung:
            self.on_worker_lost(name, self._why_hung(), hung=True)
        hung += self._stuck_in_constructor() + self._deaf_to_ending()
        self._on_poll()
        self._end_released_runs()
        self.disk.enforce(self.pool.busy_trials())
        self.output.write_if_due()
        if not debugger.is_open():
            self._display.refresh(self.pool.ready_count())
        return hung

    def interrupt_active_trials(self) -> None:
        """Once the backend has returned: end the trials that no worker closed."""
        for name in list(self._to_end):
            self._end_as_ordered(name)
        for trial in self._state.trials.values():
            if trial.status.is_active:
                self._endings.record_interruption(trial.name)

    def summary(self) -> str | None:
        """What to tell of the workers' work, once it is over."""
        return None

    def _hung_workers(self) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.is_busy and self._is_silent(worker)]

    def _note_sign_of_life(self, worker: WorkerState) -> None:
        worker.last_heard = time.monotonic()

    def _is_silent(self, worker: WorkerState) -> bool:
        return worker.last_heard < time.monotonic() - self._sweep.search.timeout

    def _why_hung(self) -> str:
        return f"hung: no batch finished in {self._sweep.search.timeout:g} s. If that is normal, raise search.timeout."

    def side_by_side(self) -> tuple[int, int]:
        """How many workers are ready, and how many trials each trains at once."""
        return max(self.pool.ready_count(), 1), 1

    def _is_to_end(self, worker: WorkerState) -> bool:
        """A model that is being tested or made again is left to finish."""
        return isinstance(worker.job, Job) and worker.job.trial in self._to_end

    def _end_released_runs(self) -> None:
        """Call it before any job is given out."""
        workers = self._workers.values()
        while released := [name for name in self._to_end if not any(worker.has_open(name) for worker in workers)]:
            self._end_as_ordered(released[0])  # which may order others to end

    def _end_as_ordered(self, name: str) -> None:
        ending = self._to_end.pop(name).ending
        self._planner.withdraw(name)
        self._endings.fresh_retries.withdraw(name)
        self._endings.memory_retries.withdraw(name)
        if not self._state.trials[name].status.is_finished:
            self._endings.end_unopened(name, ending)

    def _deaf_to_ending(self) -> list[str]:
        """A trial is often stopped because it hangs."""
        now = time.monotonic()
        overdue = {trial for trial, order in self._to_end.items() if order.deadline < now}
        deaf = [
            name
            for name, worker in self._workers.items()
            if worker.interrupted and not worker.closing and isinstance(worker.job, Job) and worker.job.trial in overdue
        ]
        for name in deaf:
            self.on_worker_lost(name, f"its trial did not stop in {_SAVE_SECONDS:g} s.", hung=True)
        return deaf

    def _stuck_in_constructor(self) -> list[str]:
        limit = max(self._sweep.search.timeout, _LEAST_BUILD_SECONDS)
        silent_since = time.monotonic() - limit
        building = {name: worker for name, worker in self._workers.items() if worker.started and not worker.ready}
        stuck = [name for name, worker in building.items() if worker.last_heard < silent_since]
        why = f"the task's constructor has not returned in {limit:g} s. If that is normal, raise search.timeout."
        for name in stuck:
            self.on_worker_lost(name, why, hung=True)
            if not self.pool.ready_count() and self._failed_starts > 1:
                self.stop(SearchError(why))
        return stuck

    def _replace(self, name: str) -> None:
        """Let a worker go that a failed trial may have left unfit. Its next job is not to blame."""
        worker = self._workers[name]
        worker.job_sent = False
        self.on_worker_lost(name, "a trial that failed may have left it unfit for others.")

    def _handle(self, worker: WorkerState, message: Message) -> bool:
        """Returns whether the worker must be replaced."""
        now = time.monotonic()
        match message:
            case Ready():
                worker.ready = True
                self._failed_starts = 0
            case Closed():
                if message.ending is None and message.trial in self._to_end:
                    message = replace(message, ending=self._to_end[message.trial].ending)
                self._endings.on_closed(worker, message, now, self.is_stopping)
                return message.left_running
            case Failed():
                return self._endings.on_failed(worker, message, now, signalled=self.is_stopping and self.error is None)
            case Evaluated():
                self._recorder.record(worker, message)
                worker.uncounted_since = now
            case _:
                self._recorder.record(worker, message)
        return False

    # From jobs to commands.

    def _next_commands(self, worker: WorkerState, waiting: Waiting | None) -> list[Command]:
        commands = self._review(worker, waiting) if waiting else []
        must_leave_off = self.is_stopping or self._is_to_end(worker) or self._planner.is_over_budget()
        if worker.job_sent and not worker.interrupted and must_leave_off:
            worker.interrupted = True
            commands.append(Interrupt())
        if worker.ready and not worker.job_sent and not self.is_stopping:
            commands += self._assign(worker)
        return commands

    def _review(self, worker: WorkerState, waiting: Waiting) -> list[Command]:
        """The worker has done its job, and still has the trial open."""
        if self.is_stopping:
            return [Close()]
        if self._is_to_end(worker):
            return [Close(self._to_end[waiting.trial].ending)]
        job = worker.job
        if isinstance(job, Job | Restore) and max(worker.until, waiting.epoch) < job.until:
            return self._next_advance(worker, job, waiting.epoch)
        self._endings.note_job_done(waiting.trial)
        if isinstance(job, Restore):
            return [Close()]
        decision = self._planner.review(waiting.trial, waiting.epoch)
        if isinstance(decision, Job):
            return self._advance(worker, decision, waiting.epoch)
        worker.clear_job()
        worker.closing[waiting.trial] = decision
        self._fetch_job(worker)
        if isinstance(worker.job, Job) and worker.job.trial == waiting.trial:
            del worker.closing[waiting.trial]  # Chosen again at once, it need not be saved and loaded.
            return self._advance(worker, worker.job, waiting.epoch)
        return [Close(decision), *self._send_job(worker)]

    def _assign(self, worker: WorkerState) -> list[Command]:
        if worker.job is None:
            self._fetch_job(worker)
        return self._send_job(worker)

    def _fetch_job(self, worker: WorkerState) -> None:
        if not worker.takes_jobs:
            return
        retries = self._endings.fresh_retries.waiting
        if retries and not worker.trials_opened:
            worker.job = retries.popleft()
            return
        running = self.pool.busy_trials()
        for_memory = self._endings.memory_retries
        all_idle = not (retries or running or for_memory.is_waiting)
        worker.job = for_memory.due(running)
        if worker.job is None and not for_memory.leaves_no_room(running, self.pool.capacity):
            worker.job = self._planner.next_job(all_idle, *self.side_by_side())
            worker.job = worker.job or (None if retries else for_memory.last_resort(running))
        self.pool.out_of_jobs = worker.job is None
        self._finished = all_idle and worker.job is None

    def _send_job(self, worker: WorkerState) -> list[Command]:
        job = worker.job
        if job is None or any(job.trial in other.closing for other in self._workers.values()):
            return []
        worker.trials_opened += 1
        worker.has_evaluated = False
        opening = self._opening_commands.command_for(job)
        if isinstance(job, FinalTest):
            worker.job_sent = True
            return [opening]
        trial = self._state.trials[job.trial]
        is_warm = worker.trials_opened > 1
        worker.opening = Opening(trial.name, time.monotonic(), trial.kept_epochs, trial.epochs, is_timed=is_warm)
        return [opening, *self._advance(worker, job, trial.kept_epochs)]

    def _advance(self, worker: WorkerState, job: Job | Restore, epoch: int) -> list[Command]:
        if isinstance(job, Job):
            self._journal.append(TrialStarted(trial=job.trial, until=job.until))
        else:
            self._display.note(f"{job.trial}'s model was removed to meet `keep`, and is trained again.")
        worker.job = job
        worker.job_sent = True
        worker.uncounted_since = time.monotonic()
        return self._next_advance(worker, job, epoch)

    def _next_advance(self, worker: WorkerState, job: Job | Restore, epoch: int) -> list[Command]:
        worker.interrupted = False
        until = min((stop for stop in self.stops if epoch < stop < job.until), default=job.until)
        worker.until = next_stop(self._state, self._state.trials[job.trial], epoch, until)
        return [Advance(worker.until)]

    def _idle_too_long(self, worker: WorkerState) -> bool:
        if not worker.is_idle:
            worker.idle_since = None
            return False
        if worker.idle_since is None:
            worker.idle_since = time.monotonic()
        return time.monotonic() - worker.idle_since > _IDLE_SECONDS and not self._finished
