"""The jobs that follow the search: the finalists' reruns, the models that must be made again, and the winner's test."""

import hashlib
from dataclasses import dataclass

from latebloom.config.space_changes import own_configuration
from latebloom.config.sweep import Sweep
from latebloom.results.front import front
from latebloom.results.ranking import finalists, rerun_name
from latebloom.results.selection import select_winner
from latebloom.schedulers.base import Job
from latebloom.storage.events import TrialSampled
from latebloom.storage.journal import Journal
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


@dataclass(frozen=True)
class FinalTest:
    """Score the winner's best checkpoint on the test split, and export its model."""

    trial: str


@dataclass(frozen=True)
class Restore:
    """Train the winner or a finalist again as far as it came, since `keep` removed its model before it was one."""

    trial: str
    until: int


def rerun_jobs(sweep: Sweep, journal: Journal) -> list[Job]:
    """Records the reruns that are new."""
    state = journal.state
    if sweep.search.confirm is None:
        return []
    jobs = []
    for repeat in range(1, sweep.search.confirm.seeds + 1):
        for finalist in finalists(state):
            name = rerun_name(finalist.name, repeat)
            if state.find(name) is None:
                journal.append(_rerun(sweep, name, finalist, f"confirm/{sweep.search.seed}/{repeat}"))
            for run in state.whole(name).runs:
                if run.needs_training_or_retry(sweep.epochs):
                    jobs.append(Job(run.name, sweep.epochs))
    return jobs


def _rerun(sweep: Sweep, name: str, finalist: TrialState, stream: str) -> TrialSampled:
    configuration = own_configuration(finalist, sweep.configuration(finalist.point))
    configuration["loop"]["seed"] = _seed(stream)
    members = [
        values | {"loop.seed": _seed(f"{stream}/{values['loop.seed']}")} if "loop.seed" in values else values
        for values in sweep.members
    ]
    return TrialSampled(
        trial=name,
        point=finalist.sampled_point,
        origin="confirm",
        rerun_of=finalist.name,
        members=members,
        **configuration,
    )


def _seed(stream: str) -> int:
    return int.from_bytes(hashlib.blake2b(stream.encode(), digest_size=4).digest())


def restoring_jobs(state: SweepState) -> list[Restore]:
    winner = select_winner(state).winner
    wanted = [*finalists(state), *([winner] if winner else []), *front(state)]
    runs = {run.name: run for trial in wanted for run in trial.runs}
    return [Restore(run.name, max(run.epochs, 1)) for run in runs.values() if run.has_lost_weights]


def final_test_jobs(sweep: Sweep, state: SweepState) -> list[FinalTest]:
    winner = select_winner(state).winner
    if winner is None or state.pausing:  # Only a task can be tested.
        return []
    jobs = []
    for run in winner.runs:
        tested = run.test is not None and run.test.checkpoint == run.best_checkpoint
        needs_export = sweep.tracking.model and run is winner.model_run and not state.was_exported(run)
        if run.best_checkpoint is not None and (not tested or needs_export):
            jobs.append(FinalTest(run.name))
    return jobs
