"""The next job: the search under its budget, then the finalists' reruns and models, then the winner's test."""

import logging
import time
from collections import deque
from typing import Literal

from latebloom.config.space import Point
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError
from latebloom.samplers.base import TrialHistory
from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget
from latebloom.search.budget import affordable_epochs, fraction_spent
from latebloom.search.closing import FinalTest, Restore, final_test_jobs, rerun_jobs, restoring_jobs
from latebloom.search.judge import Judge
from latebloom.search.learning import earlier_sweeps
from latebloom.search.points import PointSource
from latebloom.storage.events import Evaluated, Origin, TrialEnded, TrialEvent, TrialPaused, TrialSampled, WarningRaised
from latebloom.storage.journal import Journal
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState
from latebloom.training.events import Ending

logger = logging.getLogger(__name__)

_OVERRUN = 1.1  # jobs under way may finish until this fraction of the budget is spent
_MOST_SKIPS = 300  # in a row. Were 49 configurations in 50 impossible, one try in 400 would take as many.

Assignment = Job | Restore | FinalTest


def _reached(trial: TrialState) -> int:
    return trial.epochs if trial.lost_step is None else trial.kept_epochs


class Planner:
    """Everything it knows comes from the record, so a resumed search plans as the first would have.

    The scheduler deals in trials, and workers in runs. They are the same but under `search.average_over`, where a
    trial's job is one for each of its runs, and is reviewed once the last has done its part.
    """

    def __init__(self, sweep: Sweep, journal: Journal, retry_errors: bool = False) -> None:
        self._sweep = sweep
        self._journal = journal
        self._state = journal.state
        self._judge = Judge(sweep, journal.state)
        self._scheduler = self._judge.scheduler
        self._points = PointSource(sweep, earlier_sweeps(sweep, self._state), recorded=self._state.searched_trials)
        self._runs_each = max(len(sweep.members), 1)
        self._unended: set[str] = set()
        self._awaited: dict[str, set[str]] = {}  # by trial: its runs that have not yet done their part of its job
        self._pruned: dict[str, Ending] = {}  # averaged trials, whose runs may not have ended yet
        self._skips_in_a_row = 0
        self._stage: Literal["search", "confirm", "restore", "test"] = "search"
        self._queue: deque[Assignment] = deque()
        self._assigned: dict[str, Assignment] = {}
        self._replay_record(retry_errors)
        self.note_pausing()  # Only now, as no paused trial can go on in place.

    @property
    def failure(self) -> Exception | None:
        """Of a user's own scheduler or sampler. The jobs under way finish, and no other begins."""
        return self._judge.failures[0] if self._judge.failures else self._points.failure

    def note_pausing(self) -> None:
        self._scheduler.restarts = self._state.pausing == "restart"
        self._scheduler.pause_cost = self._state.pause_cost.epochs if self._state.pause_cost else 0.0

    @property
    def avoids_pauses(self) -> bool:
        return self._scheduler.avoids_pauses

    def note_checkpoints(self, name: str) -> None:
        """Tell the scheduler what going on with this trial would cost, if that is more than it thinks."""
        trial = self._state.whole(name)
        kept = [run.kept_epochs for run in trial.runs if run.lost_step is not None]
        if kept and trial.name in self._unended:
            self._scheduler.lose(trial.name, min(kept))

    def rivals_ahead(self, trial: str) -> float:
        return self._judge.rivals_ahead(self._state.whole(trial).name)

    def is_assigned(self, trial: str) -> bool:
        return trial in self._assigned

    def next_job(self, all_idle: bool, workers: int = 1, stack: int = 1) -> Assignment | None:
        """`all_idle` says that no worker has a job, so that a stage with nothing more to give is over."""
        stage_can_end = all_idle and not self._assigned
        if self._stage == "search":
            if job := self._next_search_job(workers, stack):
                self._assigned[job.trial] = job
                return job
            if not stage_can_end or self.failure:
                return None
            self._begin_confirmation()
        if self._stage == "confirm" and stage_can_end and not self._queue:
            self._begin_restoring()
        if self._stage == "restore" and stage_can_end and not self._queue:
            self._begin_test()
        if not self._queue:
            return None
        job = self._queue.popleft()
        self._assigned[job.trial] = job
        return job

    def has_work(self) -> bool:
        job = self.next_job(all_idle=True)
        if job:
            self.put_back(job)
        return job is not None

    def most_useful_workers(self) -> int:
        """At most how many workers could have a job."""
        most = max(len(self._queue) + len(self._assigned), 1)
        if self._stage != "search":
            return most
        return max(most, (self.trials_left + len(self._unended)) * self._runs_each)

    def observe(self, evaluation: Evaluated) -> None:
        """Call it once the record has the evaluation."""
        trial = self._state.whole(evaluation.trial)
        if trial.name in self._judge:
            self._judge.catch_up(trial)

    def review(self, run: str, epoch: int) -> Job | Ending | None:
        """The run has done its job: go on, end it, or (None) pause it."""
        self._assigned.pop(run, None)
        trial = self._state.whole(run)
        if ending := self.ending_for(run):
            return ending
        if self._awaits_others(trial, run) or (trial.members and trial.status.is_finished):
            return None
        decision = self._decide(trial, epoch, but=run)
        if isinstance(decision, Prune):
            return Ending("pruned", decision.why)
        own = next((job for job in decision if job.trial == run), None)
        self._queue.extendleft(job for job in reversed(decision) if job is not own)
        if own:
            self._assigned[run] = own
        return own

    def ending_for(self, run: str) -> Ending | None:
        """For a run that need not go on, as another has ended their trial for good."""
        trial = self._state.whole(run)
        is_over = trial.status in (TrialStatus.PRUNED, TrialStatus.DIVERGED, TrialStatus.RULED_OUT)
        if not trial.members or trial.rerun_of:
            return None
        return Ending("pruned", trial.detail) if is_over else self._pruned.get(trial.name)

    def end(self, run: str) -> None:
        """It will train no more, or its test or its model is done."""
        job = self._assigned.pop(run, None)
        trial = self._state.whole(run)
        if trial.name not in self._judge or isinstance(job, FinalTest | Restore):
            return
        self._judge.catch_up(trial)
        if trial.members and not trial.status.is_finished:
            if trial.name in self._awaited and not self._awaits_others(trial, run):
                self._review_at_rest(trial)
            return
        if trial.name in self._unended:
            self._skips_in_a_row = self._skips_in_a_row + 1 if trial.is_skipped else 0
            self._warn_of_skips()
        self._end(trial)
        if trial.members:
            self._let_go(trial, self.ending_for(run))

    def retry_rerun(self, trial: TrialState) -> bool:
        """Queue a finalist's rerun that has ended in an error, unless it is out of retries."""
        errors = sum(isinstance(event, TrialEnded) and event.reason == "error" for event in trial.log)
        if not trial.rerun_of or self._stage != "confirm" or errors > self._sweep.search.retries:
            return False
        self._queue.append(Job(trial.name, self._sweep.epochs))
        return True

    def add(self, point: Point) -> str:
        """Queue a configuration of the user's, on top of `search.trials`. Returns its name."""
        if self._stage != "search":
            raise InputError(f"the search of {self._state.name} is over, and its finalists are settled.")
        if self._spent() >= 1:
            raise InputError(f"the budget of {self._state.name} is spent.")
        name = self._add_trial(point, "added")
        self._queue.extend(self._jobs(self._scheduler.resume(name, 0)))
        return name

    def withdraw(self, run: str) -> None:
        """Drop its queued training. `end` follows, unless it has ended."""
        self._queue = deque(job for job in self._queue if not (isinstance(job, Job) and job.trial == run))

    def put_back(self, job: Assignment) -> None:
        self._assigned.pop(job.trial, None)
        self._queue.appendleft(job)

    def set_aside(self, trial: str) -> None:
        """Its job was cut short, and it stays paused for this run."""
        self._assigned.pop(trial, None)

    def is_over_budget(self) -> bool:
        """Whether even the jobs under way must stop."""
        return self._stage == "search" and self._spent() >= _OVERRUN

    def why_paused(self, trial: str) -> str:
        whole = self._state.whole(trial)
        if whole.status is TrialStatus.ERROR:
            return f"another run of {whole.name} ended in an error"
        why = f"waits for the other runs of {whole.name}"
        if whole.name not in self._awaited:
            why = self._judge.why_paused(whole)
        return f"the budget is spent; {why}" if self._spent() >= 1 else why

    def findings(self) -> str | None:
        return self._scheduler.findings()

    @property
    def is_searching(self) -> bool:
        return self._stage == "search"

    def epochs_to_finish(self, workers: int, stack: int) -> float | None:
        """The scheduler's guess, if it has one."""
        starting = sum(not self._state.whole(name).epochs for name in self._unended)
        return self._scheduler.epochs_to_finish(self._budget(self.trials_left + starting, workers, stack))

    # From a trial to its runs.

    def _jobs(self, job: Job) -> list[Job]:
        """Those of its runs that have to train for it."""
        trial = self._state.whole(job.trial)
        if not trial.members:
            return [job]
        runs = [run for run in trial.members if run.needs_training(self._sweep.epochs)]
        behind = [run.name for run in runs if run.epochs < job.until] or [run.name for run in runs]
        self._awaited[trial.name] = set(behind)
        return [Job(name, job.until) for name in behind]

    def _awaits_others(self, trial: TrialState, run: str) -> bool:
        """Call it when `run` has done its part."""
        self._awaited.get(trial.name, set()).discard(run)
        if not self._awaited.get(trial.name):
            self._awaited.pop(trial.name, None)
        return trial.name in self._awaited

    def _decide(self, trial: TrialState, epoch: int, but: str | None = None) -> list[Job] | Prune:
        """Without a job it pauses. If it is pruned, the caller ends the run `but`."""
        if trial.members:
            unfinished = [run.epochs for run in trial.members if run.needs_training(self._sweep.epochs)]
            epoch = min(unfinished, default=epoch)
        decision = self._judge.review(trial.name, epoch)
        if isinstance(decision, Prune):
            self._unended.discard(trial.name)
            self._scheduler.end(trial.name)
            ending = Ending("pruned", decision.why)
            if trial.members:
                self._pruned[trial.name] = ending
            self._let_go(trial, ending, but)
            return decision
        return self._jobs(decision) if decision else []

    def _review_at_rest(self, trial: TrialState) -> None:
        """For a trial of which no worker has a run open."""
        decision = self._decide(trial, trial.epochs)
        if isinstance(decision, Prune):
            return
        self._queue.extendleft(reversed(decision))
        if not decision:
            self.note_checkpoints(trial.name)

    def _let_go(self, trial: TrialState, ending: Ending | None, but: str | None = None) -> None:
        """End or (None) pause the runs that no worker has. The others learn of it from `ending_for`."""
        idle = {run.name: run for run in trial.runs if run.name != but and run.name not in self._assigned}
        self._awaited.pop(trial.name, None)
        if trial.members:
            self._queue = deque(job for job in self._queue if job.trial not in idle)
        for run in idle.values():
            if run.status.is_finished or run.status is TrialStatus.RUNNING:
                continue
            if ending:
                self._journal.append(TrialEnded(trial=run.name, reason=ending.reason, detail=ending.detail))
            elif run.status is TrialStatus.WAITING:
                self._journal.append(TrialPaused(trial=run.name, detail=self.why_paused(run.name)))

    def _end(self, trial: TrialState) -> None:
        if trial.is_skipped and trial.origin != "added" and trial.name in self._unended:
            self._points.allow_another()
        self._unended.discard(trial.name)
        self._judge.end(trial)

    def _warn_of_skips(self) -> None:
        if self._skips_in_a_row == _MOST_SKIPS:
            text = (
                f"{_MOST_SKIPS} configurations in a row were skipped, so no more were sampled. Narrow the space to "
                "what is possible, or run the same command to try as many again."
            )
            self._journal.append(WarningRaised(topic="skips", text=text))

    # Resuming.

    def _replay_record(self, retry_errors: bool) -> None:
        """Show the scheduler and the sampler the record, and queue the trials that are still to be finished."""
        unfinished = []
        history: list[TrialEvent] = []
        endings: list[TrialEvent] = []
        for trial in self._state.searched_trials:
            self._register(trial)
            history += trial.evaluations
            if trial.needs_training(self._sweep.epochs) or (retry_errors and trial.status is TrialStatus.ERROR):
                unfinished.append(trial)
            else:
                endings.append(trial.log[-1])
        for event in sorted([*history, *endings], key=lambda event: event.time):
            trial = self._state.whole(event.trial)
            if isinstance(event, Evaluated):
                self._judge.observe_next(trial)
            else:
                self._end(trial)
        for trial in unfinished:
            self._requeue(trial)

    def _requeue(self, trial: TrialState) -> None:
        horizon = self._sweep.epochs
        runs = [run for run in trial.runs if run.needs_training_or_retry(horizon)]
        for run in runs:
            if run.status is TrialStatus.COMPLETED:
                self._journal.append(TrialPaused(trial=run.name, detail=f"the horizon rose past epoch {run.epochs}."))
        until = max(max(run.until, run.epochs, 1) for run in trial.runs)
        reached = until if trial.members else 1
        due = [run.name for run in runs if run.status is not TrialStatus.PAUSED or not reached <= run.epochs < horizon]
        if not due:
            self._review_at_rest(trial)
            return
        self._queue.extend(Job(name, until) for name in due)
        if trial.members:
            self._awaited[trial.name] = set(due)

    # The search.

    @property
    def trials_left(self) -> int:
        return 0 if self._skips_in_a_row >= _MOST_SKIPS else self._points.left

    def _next_search_job(self, workers: int, stack: int) -> Assignment | None:
        if self.failure:
            return None
        spent = self._spent()
        if self._queue and spent < (_OVERRUN if self._sweep.members else 1):  # A mean needs all of a job's runs.
            return self._queue.popleft()
        if spent >= 1:
            return None
        choice = self._judge.choose(self._budget(self.trials_left, workers, stack))
        if choice is None:
            return None
        if isinstance(choice, NewTrial):
            sampled = self._points.next(self._judge.histories)
            if sampled is None:
                return self._next_search_job(workers, stack)  # The space is used up, which the scheduler now learns.
            choice = Job(self._add_trial(*sampled), choice.until)
        self._queue.extend(self._jobs(choice))
        return self._queue.popleft()

    def _budget(self, trials: int, workers: int, stack: int) -> RemainingBudget:
        pause_cost = self._state.pause_cost
        elapsed = self._state.seconds_searched(time.time()) / pause_cost.epoch_seconds if pause_cost else 0.0
        elapsed *= min(workers / self._runs_each, 1)
        side_by_side = max(workers // self._runs_each, 1)
        is_wall_time = bool(self._sweep.search.budget.time)
        stacked = max(workers * stack // self._runs_each // side_by_side, 1)
        return RemainingBudget(trials, self._epochs_left(), side_by_side, elapsed, is_wall_time, stacked)

    def _add_trial(self, point: Point, origin: Origin) -> str:
        sweep = self._sweep
        name = f"t{len(self._judge.histories) + 1:04d}"
        configuration = sweep.configuration(point)
        self._journal.append(
            TrialSampled(trial=name, point=point, origin=origin, rerun_of=None, members=sweep.members, **configuration)
        )
        self._register(self._state.whole(name))
        return name

    def _register(self, trial: TrialState) -> None:
        point = self._points.register(trial.point, trial.origin)
        self._judge.register(trial, TrialHistory(point))
        self._unended.add(trial.name)

    def _spent(self) -> float:
        return fraction_spent(self._sweep.search.budget, self._state)

    def _epochs_left(self) -> float | None:
        """What the budget still buys, less what the jobs under way will take."""
        affordable = affordable_epochs(self._sweep.search.budget, self._state)
        if affordable is None:
            return None
        queued = self._queue if self._sweep.members else ()
        jobs = [job for job in [*self._assigned.values(), *queued] if isinstance(job, Job)]
        promised = sum(max(job.until - _reached(self._state.trials[job.trial]), 0) for job in jobs)
        return max(affordable - promised, 0.0) / self._runs_each

    # After the search.

    def _begin_confirmation(self) -> None:
        for unserved in self._queue:
            # A failed trial that never got its retry stays failed, or it could win.
            if not self._state.trials[unserved.trial].status.is_failed:
                self._journal.append(TrialPaused(trial=unserved.trial, detail="the budget is spent."))
        self._stage = "confirm"
        self._queue = deque(rerun_jobs(self._sweep, self._journal))
        logger.info("The search is over, with %d reruns of finalists to train.", len(self._queue))

    def _begin_restoring(self) -> None:
        self._stage = "restore"
        self._queue.extend(restoring_jobs(self._state))
        if self._queue:
            self._journal.flush()  # Their old files must be gone before new ones take the same names.

    def _begin_test(self) -> None:
        self._stage = "test"
        self._queue.extend(final_test_jobs(self._sweep, self._state))
