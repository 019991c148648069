"""What to raise when failures are all there is."""

import itertools
from collections.abc import Iterable

from latebloom.config.objectives import PARAMETERS
from latebloom.config.space import Choice
from latebloom.config.sweep import Sweep
from latebloom.config.values import identity
from latebloom.errors import InputError, SearchError, UnreportedMetric
from latebloom.results.selection import why_infeasible
from latebloom.samplers.grid import grid_cells
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState
from latebloom.worker.protocol import Failed

_FEWEST_FAILURES = 20  # Were four configurations in five impossible, one search in a hundred would begin so.
_MOST_COMBINATIONS = 200


class FailureTally:
    """Tells a task that cannot work from one that has some impossible configurations.

    Only trials that are new in this run count, so running a stopped search again takes it further.
    """

    def __init__(self, sweep: Sweep, state: SweepState) -> None:
        self._state = state
        self._earlier = set(state.trials)
        self._failures = 0
        choices = [dimension for dimension in sweep.space.dimensions if isinstance(dimension.distribution, Choice)]
        self._choice_keys = [dimension.key for dimension in choices]
        self._combinations = len(list(itertools.islice(grid_cells(choices), _MOST_COMBINATIONS)))
        self._failed_combinations: set[str] = set()
        self._cells = sum(1 for _ in grid_cells(sweep.enumerated))

    def add(self, failed: TrialState) -> Exception | None:
        """Returns what to stop the search with, once nothing has worked and all kinds of configuration have failed."""
        chosen = {key: failed.point[key] for key in self._choice_keys if key in failed.point}
        self._failed_combinations.add(identity(chosen))
        if failed.name not in self._earlier:
            self._failures += 1
        if self._failures < max(_FEWEST_FAILURES, self._cells):
            return None
        if len(self._failed_combinations) < self._combinations and self._failures < 5 * self._combinations:
            return None
        trials = self._state.trials.values()
        wholes = self._state.searched_trials
        if not all(trial.status is TrialStatus.ERROR or trial.status.is_active or trial.is_skipped for trial in wholes):
            return None
        furthest = max(trial.epochs for trial in trials if trial.status is TrialStatus.ERROR)
        if any(trial.epochs > furthest for trial in trials):
            return None
        return nothing_usable(self._state, f"the first {self._failures} trials all failed, so the search stopped")


def nothing_usable(state: SweepState, lead: str = "no trial has a usable result") -> Exception:
    trials = state.trials.values()
    if infeasible := why_infeasible(state):
        return SearchError(f"{lead}. {infeasible} Loosen the constraints in a new sweep, or widen the space.")
    failed = [trial for trial in trials if trial.status is TrialStatus.ERROR]
    if failed and all(trial.bad_input for trial in failed):
        return InputError(failed[0].detail)
    if failed:
        log = f"{state.trial_folder(failed[0].name)}/log.txt"
        return SearchError(f"{lead}. The first error is in {log}. Correct it and run the same command again.")
    skipped = [trial for trial in state.searched_trials if trial.is_skipped]
    if skipped and len(skipped) == len(state.searched_trials):
        why = skipped[0].detail.rstrip(".")
        return SearchError(f"{lead}: every one was skipped, such as {skipped[0].name} ({why}). Change the space.")
    if any(trial.status is TrialStatus.DIVERGED for trial in trials):
        remedy = "Try a lower learning rate." if state.pausing else "Try a lower params.lr, or loop.clip_norm."
        return SearchError(f"{lead}: every one diverged. {remedy}")
    for mean in state.averaged.values():
        if not mean.evaluations and all(run.best and run.status.is_finished for run in mean.members):
            return InputError(
                f"{lead}: the runs of {mean.name} give {state.metric} at different epochs, so they have no mean. "
                "Report it at the same epochs in all."
            )
    return SearchError(f"{lead}: none reported a finite {state.metric}. Check the metric, or raise the budget.")


def never_reported(state: SweepState, ended: TrialState) -> InputError | None:
    """A function or a script need not give every metric in every epoch, so only a whole trial shows one missing."""
    if not state.pausing or not ended.evaluations or ended.reason not in ("max_epochs", "finished"):
        return None
    for name in state.goal.also_needs:
        trials = itertools.chain([ended], state.trials.values())
        if not any(name in evaluation.metrics for trial in trials for evaluation in trial.evaluations):
            return unreported(name, state.metric, ended.evaluations[-1].metrics)
    return None


def unreported(name: str, metric: str, reported: Iterable[str]) -> InputError:
    remedy = "Pass the model to trial.epochs, or report" if name == PARAMETERS else "Report"
    among = UnreportedMetric.among(name, "the code", reported)
    return InputError(f"{among} {remedy} it together with {metric}, or correct the objectives and constraints.")


def fatal_error(failed: Failed) -> Exception:
    """For a failure that no other trial could avoid."""
    if failed.bad_input:
        return InputError(failed.detail)
    if failed.trial is None:
        return SearchError(f"the task could not be built.\n{failed.traceback or failed.detail}")
    return storage_error(failed.detail)


def storage_error(problem: str) -> SearchError:
    return SearchError(f"{problem}. Make room or mend the storage; the same command then resumes.")
