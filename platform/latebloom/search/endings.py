"""What becomes of a trial once a worker lets go of it: it is paused, ended or tried again."""

from collections.abc import Callable

from latebloom.config.sweep import Sweep
from latebloom.search.blame import FreshRetries
from latebloom.search.closing import FinalTest, Restore
from latebloom.search.commands import OpeningCommands
from latebloom.search.disk_bound import DiskBound
from latebloom.search.display import Display
from latebloom.search.failures import FailureTally, fatal_error, never_reported
from latebloom.search.gpu_sharing import MemoryRetries
from latebloom.search.planner import Assignment, Planner
from latebloom.search.recorder import Recorder
from latebloom.search.worker_state import WorkerPool, WorkerState
from latebloom.storage.events import PassSummary, TrialEnded, TrialPaused, WarningRaised, WorkerLost
from latebloom.storage.journal import Journal
from latebloom.training.events import Ending
from latebloom.worker.protocol import Closed, Failed


class Endings:
    def __init__(
        self,
        sweep: Sweep,
        journal: Journal,
        planner: Planner,
        display: Display,
        *,
        pool: WorkerPool,
        disk: DiskBound,
        recorder: Recorder,
        opening_commands: OpeningCommands,
        stop: Callable[[Exception], None],
        end_run: Callable[[str, Ending], None],
    ) -> None:
        self.fresh_retries = FreshRetries()
        self.memory_retries = MemoryRetries(sweep.resources)
        self._sweep = sweep
        self._journal = journal
        self._state = journal.state
        self._planner = planner
        self._display = display
        self._pool = pool
        self._disk = disk
        self._recorder = recorder
        self._opening_commands = opening_commands
        self._stop = stop
        self._end_run = end_run
        self._failures = FailureTally(sweep, journal.state)

    def note_job_done(self, trial: str) -> None:
        if text := self.fresh_retries.worked(trial):
            self._recorder.warn(WarningRaised(topic="used_worker", text=text))

    def on_closed(self, worker: WorkerState, closed: Closed, now: float, stopping: bool) -> None:
        trial = closed.trial
        was_told_to = trial in worker.closing
        seconds = worker.uncounted_seconds(trial, now)
        job = worker.job if worker.has_job_for(trial) else None
        worker.release(trial)
        if not (stopping and isinstance(job, Restore)):  # Files from half way are not yet the lost ones.
            self._disk.measure_files(trial)
        if isinstance(job, Restore):
            self._planner.end(trial)
        elif ending := closed.ending:
            self.note_job_done(trial)
            seconds = seconds if ending.reason == "diverged" else 0.0
            self._end(
                TrialEnded(
                    trial=trial, reason=ending.reason, detail=ending.detail, passes=closed.passes, seconds=seconds
                )
            )
        elif over := self._planner.ending_for(trial):
            self._end(TrialEnded(trial=trial, reason=over.reason, detail=over.detail, passes=closed.passes))
        elif was_told_to:
            self._journal.append(TrialPaused(trial=trial, detail=self._planner.why_paused(trial)))
        elif stopping:
            self.record_interruption(trial, closed.passes)
        else:
            self._planner.set_aside(trial)
            self._journal.append(TrialPaused(trial=trial, detail="the budget is spent.", passes=closed.passes))

    def on_failed(self, worker: WorkerState, failed: Failed, now: float, signalled: bool) -> bool:
        """`signalled` says that a signal is stopping the search. Returns whether the worker must be replaced."""
        trial = failed.trial
        if trial is None or failed.fatal:
            if trial is not None:
                worker.release(trial)
            self._stop(fatal_error(failed))
            return failed.device_failed
        job = worker.job if worker.has_job_for(trial) and trial not in worker.closing else None
        seconds = worker.uncounted_seconds(trial, now)
        worker.release(trial)
        if not isinstance(job, Restore):
            self._disk.measure_files(trial)
        suspect = job is not None and self.fresh_retries.suspects(worker, failed)
        may_retry = self._state.trials[trial].worker_failures < self._sweep.search.retries
        if failed.ruled_out and not isinstance(job, FinalTest | Restore):
            self._end(
                TrialEnded(trial=trial, reason=failed.ruled_out, detail=failed.detail, ruled_out=True, seconds=seconds)
            )
            self._pool.out_of_jobs = False
        elif job is not None and may_retry and self.memory_retries.suspects(failed, self._pool.capacity):
            self._journal.append(WorkerLost(trial=trial, detail=f"on a shared GPU: {failed.detail}", seconds=seconds))
            self._display.note(self.memory_retries.add(job, self._pool.busy_trials()))
        elif job is not None and suspect and may_retry:
            self._journal.append(
                WorkerLost(trial=trial, detail=f"failed on a used worker: {failed.detail}", seconds=seconds)
            )
            self._display.note(f"{trial} failed on a worker that has run other trials, and is tried on a fresh one.")
            self.fresh_retries.add(job, failed)
        elif isinstance(job, FinalTest | Restore):
            self._last_job_failed(job, failed.traceback or failed.detail)
        elif job is not None and signalled:
            self.record_interruption(trial)  # The same signal may have ended its script or its loader's processes.
        else:
            self.fresh_retries.failed_again(trial)
            self.end_in_error(trial, failed.detail, seconds, failed.traceback, failed.bad_input)
        return suspect or failed.device_failed or failed.out_of_memory or failed.left_running

    def retry_or_fail(self, job: Assignment, why: str, hung: bool, seconds: float) -> None:
        retries = self._sweep.search.retries
        if not hung and self._state.trials[job.trial].worker_failures < retries:
            self._journal.append(WorkerLost(trial=job.trial, detail=why, seconds=seconds))
            self._display.say(f"{job.trial} lost its worker and goes on from its last checkpoint: {why}")
            self._planner.put_back(job)
        elif isinstance(job, FinalTest | Restore):
            self._last_job_failed(job, why)
        elif hung:
            self.end_in_error(job.trial, why, seconds)
        else:
            self.end_in_error(job.trial, f"lost its worker {retries + 1} times: {why}", seconds)

    def note_shared_loss(self, job: Assignment, why: str) -> None:
        """Its worker had other trials too, any of which may be to blame."""
        self._journal.append(WorkerLost(trial=job.trial, detail=f"with other trials: {why}", seconds=0.0))

    def _last_job_failed(self, job: FinalTest | Restore, why: str) -> None:
        """The trial's result stands."""
        self._planner.end(job.trial)
        if isinstance(job, FinalTest):
            what = f"{job.trial}, the winner, could not be scored on the test split"
        else:
            what = f"{job.trial}, whose model was removed to meet `keep`, could not be trained again"
        self._recorder.warn(
            WarningRaised(topic=f"test/{job.trial}", text=f"{what}. Run the same command to try again.\n{why}")
        )

    def end_in_error(
        self, trial: str, detail: str, seconds: float = 0.0, traceback: str | None = None, bad_input: bool = False
    ) -> None:
        self._end(
            TrialEnded(
                trial=trial, reason="error", detail=detail, traceback=traceback, bad_input=bad_input, seconds=seconds
            )
        )
        failed = self._state.trials[trial]
        if self._planner.retry_rerun(failed):
            self._pool.out_of_jobs = False
            self._display.note(f"{trial} is a finalist's rerun, and is tried again.")
        elif error := self._failures.add(failed):
            self._stop(error)

    def end_unopened(self, trial: str, ending: Ending) -> None:
        """For `SearchController.end_run`, once no worker has the trial open."""
        self._end(TrialEnded(trial=trial, reason=ending.reason, detail=ending.detail))

    def _end(self, ended: TrialEnded) -> None:
        self._journal.append(ended)
        self._planner.end(ended.trial)
        for member in self._state.whole(ended.trial).members:
            if self._planner.is_assigned(member.name) and (over := self._planner.ending_for(member.name)):
                self._end_run(member.name, over)
        self._display.trial_ended(self._state.trials[ended.trial])
        if error := never_reported(self._state, self._state.trials[ended.trial]):
            self._stop(error)
        for worker in self._pool.workers.values():  # It may have been chosen again while it was being saved.
            if worker.has_job_for(ended.trial) and not worker.job_sent:
                worker.clear_job()
        self._opening_commands.on_trial_ended(ended.trial)

    def record_interruption(self, trial: str, passes: tuple[PassSummary, ...] = ()) -> None:
        epochs = self._state.trials[trial].epochs
        detail = f"the search was stopped after epoch {epochs}; the same command continues it."
        self._journal.append(TrialEnded(trial=trial, reason="interrupted", detail=detail, passes=passes))
