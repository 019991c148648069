"""One run of a sweep on a backend, from opening its record to closing it."""

import logging
import os
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

from latebloom.config.passwords import without_passwords
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError, Interrupted, SearchError
from latebloom.results.commands import command_on
from latebloom.results.formatting import count_of
from latebloom.results.report import FILE as REPORT
from latebloom.results.selection import select_winner
from latebloom.search.advice import opening_notes
from latebloom.search.backend import Backend
from latebloom.search.controller import SearchController
from latebloom.search.display import Display
from latebloom.search.failures import nothing_usable, storage_error
from latebloom.search.lanes import StackController
from latebloom.search.learning import learning_notes, read_earlier, record_earlier
from latebloom.search.maintenance import Maintenance
from latebloom.search.planner import Planner
from latebloom.search.points import check_own_sampler
from latebloom.search.resume import open_record, refuse_incomparable
from latebloom.search.retention import remove_strays
from latebloom.search.signals import Signals
from latebloom.search.space_change import change_notes
from latebloom.search.steering import Steering
from latebloom.search.time_left import TimeLeft
from latebloom.storage.deletion import refuse_half_deleted
from latebloom.storage.events import Environment, Outcome, RecordedTask, SweepClosed, SweepOpened, WarningRaised
from latebloom.storage.journal import Journal
from latebloom.storage.ladder import is_ladder
from latebloom.storage.lease import Lease
from latebloom.storage.outages import on_storage_wait
from latebloom.storage.progress import Progress, remove_progress
from latebloom.storage.requests import Inbox
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.storage.tables import write_tables
from latebloom.storage.trial_logs import write_logs
from latebloom.worker.task_loading import TaskRef

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    dir: str | os.PathLike[str] = "runs"
    tracking_uri: str | None = None
    address: str | None = None
    accept_edits: bool = False
    quiet: bool = False
    arguments: Sequence[str] = ()  # the sweep and overrides as typed, for the command that reproduces a trial
    single: bool = False  # `latebloom train`
    afresh: bool = False  # The one trial that the folder may hold is discarded, and not resumed.
    stops: Sequence[int] = ()  # epochs at which every trial is evaluated, as at the end of a job
    ladder_notes: set[str] | None = None  # for a ladder's step or target: what its earlier ones have said
    in_batch_job: bool = False  # which resumes by being requeued
    is_warned: Callable[[], bool] = lambda: False  # Such a job then says itself when saving has taken too long.

    @property
    def flags(self) -> list[str]:
        """Those that a command which goes on with this sweep needs, beside --dir."""
        given = {"--tracking-uri": self.tracking_uri, "--address": None if self.in_batch_job else self.address}
        return [word for flag, value in given.items() if value for word in (flag, without_passwords(value))]

    def how_to_watch(self, name: str) -> str:
        folder = Store(self.dir) / name
        page = f"open {folder}/{REPORT}, or run" if folder.path else "run"
        return f"To watch it, {page}: {command_on('ui', name, os.fspath(self.dir), self.tracking_uri)}"


class SearchRun:
    """Building one takes the sweep's lease and opens its record. Inside its `with`, call `execute`, then `finish`."""

    def __init__(
        self, sweep: Sweep, reference: TaskRef, sources: Mapping[str, str], options: RunOptions, signals: Signals
    ) -> None:
        self._sweep = sweep
        self._options = options
        self._signals = signals
        self._folder = Store(options.dir) / sweep.name
        self._begun = time.time()
        self._raised: BaseException | None = None
        self._told_how_to_resume = False
        check_own_sampler(sweep)
        if is_ladder(self._folder):
            raise InputError(f"{self._folder} holds a ladder, and this sweep is none. Give it another name=NAME.")
        with ExitStack() as stack:
            self._lease = stack.enter_context(Lease(self._folder))
            stack.enter_context(on_storage_wait(lambda: signals.received))
            refuse_half_deleted(self._folder)
            self.inbox = stack.enter_context(Inbox(self._folder, self._lease.id))
            self.journal = Journal(self._folder)
            stack.callback(self.journal.close)
            self.state = self.journal.state
            self.display = Display(self.state, options.quiet, options.ladder_notes)
            self._planner = self._open(reference, sources)
            self._time_left = TimeLeft(sweep, self.state, self._planner)
            self._maintenance = Maintenance(self.journal, self._planner, sweep.keep, self.display, self._progress)
            csv_log = options.single and self._folder.path is not None
            controller = StackController if sweep.search.stack > 1 else SearchController
            self.controller = controller(sweep, self.journal, self._planner, self.display, self._on_poll, csv_log)
            self.controller.is_patient = options.is_warned
            self.controller.stops = options.stops
            self._steering = Steering(
                sweep,
                self.journal,
                self._planner,
                self.controller,
                self.display,
                inbox=self.inbox,
                interrupt=self._interrupt,
            )
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def execute(self, backend: Backend) -> None:
        """Do whatever work is left. An exception is kept for `finish`, so that the record is closed all the same."""
        try:
            if not self._planner.has_work():
                return
            self.controller.disk.enforce(busy=set())
            for note in opening_notes(self._sweep):
                self.display.note_once(note)
            self._say_how_to_watch()
            backend.connect()
            self._signals.defer_to(self.controller.stop)
            capacity = min(backend.preflight(), self._sweep.search.concurrency or sys.maxsize)
            self.controller.capacity = capacity
            if not self._options.single:
                stacks = f" x {self._sweep.search.stack}" if self._sweep.search.stack > 1 else ""
                self.display.note(f"Running {self._sweep.name}, up to {capacity}{stacks} at a time, in {self._folder}.")
            with self.display:
                backend.run(self.controller)
            if summary := self.controller.summary():
                self.display.note(summary)
        except (Exception, KeyboardInterrupt) as raised:
            logger.debug("The backend stopped early.", exc_info=True)
            self._raised = raised

    def finish(self) -> BaseException | None:
        """Close the record and write the tables and logs. Returns what the caller should raise, if anything."""
        error = self._error()
        self.controller.interrupt_active_trials()
        self._steering.answer_for_stopped_trials()
        self._close_record(error)
        if self.journal.overtaken:  # The tables, the report and MLflow's runs are the other's too.
            raise SearchError(f"{self.journal.failure}, so this one stopped. See `latebloom status {self.state.name}`.")
        if not self.journal.failure:
            remove_progress(self.state)
        if problem := self.journal.failure or self._write_derived_files():
            return error or storage_error(problem)
        return error

    def _say_how_to_watch(self) -> None:
        if not self._options.single and self._options.ladder_notes is None:
            self.display.note(self._options.how_to_watch(self._sweep.name))

    def _open(self, reference: TaskRef, sources: Mapping[str, str]) -> Planner:
        if self.journal.was_torn:
            self.display.say("The end of the record was torn; going on from its last whole event.")
        if self._options.afresh and self.state.id:
            self._discard_trial()
        refuse_incomparable(self.state, self._sweep)
        changes = change_notes(self.state, self._sweep)
        learnt = read_earlier(self._sweep, self.state)  # first, so that a mistyped name leaves the record as it is
        options = self._options
        open_record(
            self.journal, self._sweep, reference, sources, options.arguments, options.accept_edits, options.flags
        )
        record_earlier(self.journal, learnt)
        for note in learning_notes(self._sweep, learnt):
            self.display.note(note)
        remove_strays(self.state)
        for topic, text in self._sweep.warnings.items():
            self.display.warn(topic, text)
            if topic not in self.state.warnings:
                self.journal.append(WarningRaised(topic=topic, text=text))
        trials = [*self.state.searched_trials, *self.state.reruns]
        if trials:
            count = count_of(len(self.state.searched_trials), "trial")
            self.display.note(f"Resuming {self.state.name} from {count} in {self._folder}.")
        for change in changes:
            self.display.note(change)
        retry_errors = self._options.accept_edits or not any(trial.usable for trial in trials)
        return Planner(self._sweep, self.journal, retry_errors)

    def _discard_trial(self) -> None:
        if len(self.state.trials) > 1:
            raise InputError(f"{self._folder} holds a search, and this would replace it. Rename or delete it first.")
        recorded = self._sweep.recorded()
        self.journal.append(
            SweepOpened(id=uuid.uuid4().hex, sweep=recorded, task=RecordedTask(), environment=Environment())
        )

    def _interrupt(self) -> None:
        """For `latebloom stop`. Unlike a second Ctrl-C, a second one does not cut the saving short."""
        if not self.controller.is_stopping:
            self.display.say("Stopped by `latebloom stop`.")
            self._signals.received = signal.SIGINT
            self.controller.stop()

    def _on_poll(self) -> None:
        if not self.journal.failure and not self._lease.lost:
            self._steering.serve()
        self._signals.take_back()
        if self._signals.received and not self._told_how_to_resume:  # at once, as a harder signal may follow
            self._told_how_to_resume = True
            how = "" if self._options.in_batch_job or self._options.afresh else f" To resume: {self._resume_command()}"
            self.display.say(f"Saving.{how}")
        if self._lease.lost:
            self.journal.give_way()
        self._maintenance.run_what_is_due()

    def _progress(self) -> Progress:
        return self._time_left.progress(*self.controller.side_by_side())

    def _resume_command(self) -> str:
        program = os.path.basename(sys.argv[0])
        if self._options.arguments and program.startswith(("latebloom", "__main__")):
            return shlex.join(["latebloom", *map(without_passwords, sys.argv[1:])])
        return "make the same call again."

    def _error(self) -> BaseException | None:
        if self._signals.received:
            return Interrupted(self._signals.received)
        if error := self._raised or self.controller.error or self._planner.failure:
            return error
        if select_winner(self.state).winner is None:
            return nothing_usable(self.state)
        return None

    def _close_record(self, error: BaseException | None) -> None:
        outcome: Outcome
        if error is None:
            outcome = "finished"
        elif isinstance(error, KeyboardInterrupt):
            outcome = "interrupted"
        else:
            outcome = "failed"
        paused = [trial.name for trial in self.state.trials.values() if trial.status is TrialStatus.PAUSED]
        closed = SweepClosed(
            status=outcome,
            detail=str(error) if outcome == "failed" else "",
            findings=self._planner.findings(),
            paused={name: self._planner.why_paused(name) for name in paused},
        )
        self._maintenance.apply_retention()
        self.controller.disk.enforce(busy=set())
        self.journal.append(closed)
        self.journal.close()
        self.controller.disk.enforce(busy=set())  # What waited for the record to be stored goes now.
        if outcome == "finished" and self.controller.has_lost_a_worker and not self.journal.failure:
            with suppress(OSError):  # The next run removes what is left.
                remove_strays(self.state)

    def _write_derived_files(self) -> str | None:
        """Returns what went wrong, if anything."""
        trials = list(self.state.trials.values())
        if self._folder.path is None:  # In an object store each file costs a request.
            trials = [trial for trial in trials if trial.updated >= self._begun]
        try:
            write_tables(self.state)
            self.controller.output.write()
            write_logs(self.state, trials)
        except OSError as error:
            return f"cannot write in {self._folder}: {error.strerror or error}"
        return None
