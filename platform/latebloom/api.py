"""One run of a sweep, from checking its input to leaving its files."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from latebloom.config.sweep import Sweep
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import InputError, Interrupted, SearchError, SettingError
from latebloom.results.report.page import write_report
from latebloom.results.result import Result
from latebloom.results.selection import select_winner
from latebloom.search.controller import SearchController
from latebloom.search.display import Display
from latebloom.search.failures import nothing_usable
from latebloom.search.planner import Planner
from latebloom.search.resume import open_record, refuse_incomparable
from latebloom.search.retention import remove_strays, surplus
from latebloom.search.signals import Signals
from latebloom.storage.journal import Journal
from latebloom.storage.lease import Lease
from latebloom.storage.store import Store
from latebloom.storage.tables import write_logs, write_tables
from latebloom.tracking.location import Tracker, locate_tracker
from latebloom.tracking.sync_process import SyncProcess
from latebloom.worker.task_loading import TaskRef, locate_task
from latebloom.worker.task_validation import TaskValidation, validate_task

_TABLE_SECONDS = 60.0
_RETENTION_SECONDS = 1.0
_FINDINGS_SECONDS = 5.0


@dataclass(frozen=True)
class Options:
    dir: str | os.PathLike[str] = "runs"
    tracking_uri: str | None = None
    address: str | None = None
    accept_edits: bool = False
    quiet: bool = False
    arguments: Sequence[str] = ()  # the sweep and overrides as typed, for the command that reproduces a trial
    single: bool = False  # `latebloom train`


def search(
    sweep: str | os.PathLike[str] | Sweep,
    overrides: Sequence[str] = (),
    *,
    dir: str | os.PathLike[str] = "runs",
    tracking_uri: str | None = None,
    address: str | None = None,
    accept_edits: bool = False,
    quiet: bool = False,
) -> Result:
    """Run a sweep file, a shipped sweep or a `Sweep`. The same call resumes or extends it.

    Raises `InputError` for bad input, and RuntimeError if there is no usable result.
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    arguments = [] if isinstance(sweep, Sweep) else [os.fspath(sweep), *overrides]
    return run_sweep(read_sweep(sweep, overrides), Options(dir, tracking_uri, address, accept_edits, quiet, arguments))


def run_sweep(sweep: Sweep, options: Options) -> Result:
    root = Store(options.dir)
    fleeting = root.path and (not os.path.isabs(os.path.expanduser(options.dir)) or "working_dir_files" in str(root))
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and fleeting:
        raise InputError(
            f'--dir "{options.dir}" lies in the job\'s working directory, which Ray deletes. '
            "Give an absolute path on shared storage, or a URI such as s3://bucket/runs."
        )
    tracker = locate_tracker(root, options.tracking_uri)
    try:
        with Signals() as signals, ExitStack() as stack:
            return _Run(sweep, options, root, tracker, signals, stack).run()
    except SettingError as error:
        raise sweep.located(error) from None


class _Run:
    def __init__(
        self, sweep: Sweep, options: Options, root: Store, tracker: Tracker, signals: Signals, stack: ExitStack
    ) -> None:
        self._sweep, self._options, self._signals, self._stack = sweep, options, signals, stack
        self._root, self._folder = root, root / sweep.name
        self._on_ray = not options.single or sweep.resources.workers > 1
        self._reference = locate_task(sweep.task, sweep.task_args, sweep._folder)
        self._sync_process = stack.enter_context(SyncProcess(self._folder, tracker))
        sources = self._vet(self._reference)
        self._lease = stack.enter_context(Lease(self._folder))
        self._journal = Journal(self._folder)
        stack.callback(self._journal.close)
        self._state = self._journal.state
        self._display = Display(self._state, options.quiet)
        if self._journal.was_torn:
            self._display.say("The end of the record was torn; going on from its last whole event.")
        refuse_incomparable(self._state, sweep)
        self._opening = (self._journal, sweep, self._reference, sources, options.arguments, options.accept_edits)
        self._begun, self._tables_at = time.time(), time.monotonic() + _TABLE_SECONDS
        self._retention_at = self._findings_at = 0.0
        self._told_to_resume = False

    def _vet(self, reference: TaskRef) -> dict[str, str]:
        examples = [self._sweep.configuration(point)["params"] for point in self._sweep.probes()]
        if not self._on_ray or isinstance(self._sweep.task, type):
            return validate_task(reference, examples)
        validation = self._stack.enter_context(TaskValidation(reference, examples))
        from latebloom.backends.ray import tune_workers as shifts  # noqa: F401  # Ray loads while the other process loads torch.

        return validation.sources()

    def run(self) -> Result:
        state = self._state
        error: BaseException | None = None
        retry_errors = open_record(*self._opening)
        remove_strays(state)
        self._sync_process.follow()
        if state.trials:
            self._display.note(f"Resuming {state.name} from {len(state.trials)} trials in {self._folder}.")
        planner = self._planner = Planner(self._sweep, self._journal, retry_errors)
        controller = SearchController(self._sweep, self._journal, planner, self._display, self._chores)
        controller.csv_log = self._options.single and self._folder.path is not None
        with ExitStack() as cluster:
            try:
                if planner.has_work():
                    self._execute(controller, cluster)
            except (Exception, KeyboardInterrupt) as raised:
                error = raised
            self._signals.defer_to(self._sync_process.hurry)
            if self._signals.received:
                error = Interrupted(self._signals.received)
            error = error or controller.error or (None if select_winner(state).winner else nothing_usable(state))
            controller.wind_up()
            error = self._close(planner, error)
            if self._journal.overtaken:  # The report and MLflow's runs are the other's too.
                raise SearchError(f"{self._journal.failure}, so this one stopped. See `latebloom status {state.name}`.")
            if problem := write_report(state):
                self._display.say(f"Warning: {problem}")
            self._sync_process.finish()  # MLflow catches up while Ray shuts down.
        for warning in self._sync_process.wait():
            self._display.say(f"Warning: {warning}")
        if self._sync_process.model:
            self._display.note(f"The winner's model is {self._sync_process.model} in MLflow.")
        if error:
            raise error
        return Result(state, self._reference)

    def _execute(self, controller: SearchController, cluster: ExitStack) -> None:
        resources = self._sweep.resources

        if not self._on_ray:
            from latebloom.backends.local import run_here

            self._signals.defer_to(controller.stop)
            with self._display:
                return run_here(controller, self._reference, resources)
        from latebloom.backends.ray.connection import connect
        from latebloom.backends.ray.preflight import check_shared, count_slots
        from latebloom.backends.ray.tune_workers import run_shifts

        reference = cluster.enter_context(connect(self._options.address, self._reference, self._root))
        self._signals.defer_to(controller.stop)
        controller.capacity = min(count_slots(resources), self._sweep.search.concurrency or sys.maxsize)
        probe = cluster.enter_context(check_shared(self._folder))
        self._display.note(f"Running {self._sweep.name}, up to {controller.capacity} at a time, in {self._folder}.")
        with self._display:
            run_shifts(controller, reference, resources, probe)

    def _command(self) -> str:
        if not self._options.arguments or not os.path.basename(sys.argv[0]).startswith(("latebloom", "__main__")):
            return "make the same call again."
        return shlex.join(["latebloom", *sys.argv[1:]])

    def _chores(self) -> None:
        if self._signals.received and not self._told_to_resume:  # at once, as a harder signal may follow
            self._told_to_resume = True
            self._display.say(f"Saving. To resume: {self._command()}")
        if self._lease.lost:
            self._journal.give_way()
        now = time.monotonic()
        if now >= self._retention_at:
            self._retain()
            self._retention_at = now + max(_RETENTION_SECONDS, 100 * (time.monotonic() - now))
        if now >= self._findings_at:
            if (findings := self._planner.findings()) != self._state.findings:
                self._journal.add("learnt", findings=findings)
            self._findings_at = now + max(_FINDINGS_SECONDS, 200 * (time.monotonic() - now))
        if now >= self._tables_at:
            with suppress(OSError):  # If storage is failing, the record's writer says so.
                write_tables(self._state)
            self._tables_at = now + max(_TABLE_SECONDS, 200 * (time.monotonic() - now))

    def _retain(self) -> None:
        for trial, names in surplus(self._state, self._sweep.keep).items():
            self._journal.remove_checkpoints(trial, names)

    def _close(self, planner: Planner, error: BaseException | None) -> BaseException | None:
        state, journal = self._state, self._journal
        status = "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        paused = {name: planner.why_paused(name) for name, trial in state.trials.items() if trial.state == "paused"}
        self._retain()
        detail = str(error) if status == "failed" else ""
        journal.add("closed", status=status, detail=detail, findings=planner.findings(), paused=paused)
        journal.close()
        try:
            if journal.failure:
                raise OSError(journal.failure)
            write_tables(state)
            stale = (t for t in state.trials.values() if state.folder.path or t.updated >= self._begun)
            write_logs(state, stale)
        except OSError as failure:
            problem = f"cannot write in {self._folder}: {failure.strerror}" if failure.strerror else failure
            return error or SearchError(f"{problem}. Make room or mend the storage; the same command then resumes.")
        return error
