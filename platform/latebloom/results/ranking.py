"""Trials in order of merit."""

from latebloom.results.front import front, signed_objectives
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


def ranked(state: SweepState, among: list[TrialState] | None = None) -> list[TrialState]:
    """The search's trials by their best value, the sooner reached first. Those that failed or have none come last."""

    def merit(trial: TrialState) -> tuple[bool, bool, bool, tuple[float, ...], int]:
        return (
            not trial.usable,
            trial.is_skipped,
            trial.best is None,
            signed_objectives(state, trial),
            trial.best_epoch or 0,
        )

    if among is None:
        return sorted(state.searched_trials, key=merit)
    return sorted(among, key=lambda trial: (merit(trial), len(trial.name), trial.name))  # ties as in the record


def finalists(state: SweepState) -> list[TrialState]:
    """The trials that `search.confirm` trains again on fresh seeds."""
    confirm = state.sweep["search"]["confirm"]
    if not confirm:
        return []
    top = confirm["top"]
    if trials := front(state):  # spread along it, with both of its ends
        places = {round(step * (len(trials) - 1) / max(top - 1, 1)) for step in range(top)}
        return [trials[place] for place in sorted(places)]
    return [trial for trial in ranked(state) if trial.usable][:top]


def rerun_name(finalist: str, repeat: int) -> str:
    return f"{finalist}-s{repeat}"
