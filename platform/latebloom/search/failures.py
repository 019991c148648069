"""Telling whether failures are one and the same, and what to raise when they are all there is."""

import itertools

from latebloom.errors import InputError, SearchError
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.status import TrialStatus

_ALIKE = 5


def signature(trial: TrialState) -> tuple[str, ...]:
    """Where it failed and with what kind of exception. The message is left out, as it may hold the trial's values."""
    frames = [line for line in (trial.traceback or "").splitlines() if line.startswith("  File ")]
    if not frames:
        return (trial.detail,)
    return frames[-1], trial.detail.partition(":")[0]


def first_all_fail_alike(state: SweepState) -> Exception | None:
    first = list(itertools.islice(state.trials.values(), _ALIKE))
    if len(first) < _ALIKE or any(trial.status is not TrialStatus.ERROR for trial in first):
        return None
    if len({signature(trial) for trial in first}) > 1:
        return None
    furthest = max(trial.epochs for trial in first)
    if any(trial.epochs > furthest for trial in state.trials.values()):
        return None
    return nothing_usable(state, f"the first {_ALIKE} trials all failed alike, so the search stopped")


def nothing_usable(state: SweepState, lead: str = "no trial has a usable result") -> Exception:
    trials = state.trials.values()
    failed = [trial for trial in trials if trial.status is TrialStatus.ERROR]
    if failed and all(trial.bad_input for trial in failed):
        return InputError(failed[0].detail)
    if failed:
        log = f"{state.trial_folder(failed[0].name)}/log.txt"
        return SearchError(f"{lead}. The error is in {log}. Correct it and run the same command again.")
    if any(trial.status is TrialStatus.DIVERGED for trial in trials):
        return SearchError(f"{lead}: every one diverged. Try a lower params.lr, or loop.clip_norm.")
    return SearchError(f"{lead}: none reported a finite {state.metric}. Check the metric, or raise the budget.")


def storage_error(problem: str) -> SearchError:
    return SearchError(f"{problem}. Make room or mend the storage; the same command then resumes.")
