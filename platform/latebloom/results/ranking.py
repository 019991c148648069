"""Trials in order of merit."""

from latebloom.results.front import front, signed_objectives
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


def merit(state: SweepState, trial: TrialState) -> tuple[float, ...]:
    """Lower is better: its best value, then how soon it came. One that failed or has none comes last."""
    flaws = not trial.usable, trial.is_skipped, trial.best is None
    return *flaws, *signed_objectives(state, trial), trial.best_epoch or 0


def ranked(state: SweepState, among: list[TrialState] | None = None) -> list[TrialState]:
    """The search's trials by `merit`. Ties stay in the order of the record."""
    if among is None:
        return sorted(state.searched_trials, key=lambda trial: merit(state, trial))
    return sorted(among, key=lambda trial: (merit(state, trial), len(trial.name), trial.name))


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


def former_finalists(state: SweepState) -> list[TrialState]:
    """Later trials have overtaken them on one seed, but their reruns may still show them to be better."""
    names = {rerun.rerun_of for rerun in state.reruns} - {trial.name for trial in finalists(state)}
    candidates = (front(state) or ranked(state)) if names else []
    return [trial for trial in candidates if trial.name in names and trial.usable and has_every_rerun(state, trial)]


def has_every_rerun(state: SweepState, trial: TrialState) -> bool:
    """Whether it has all the results that a finalist would now get."""
    if not state.sweep["search"]["confirm"]:
        return False
    horizon = state.sweep["loop"]["epochs"]
    reruns = reruns_of(state, trial)
    runs = [run for rerun in reruns for run in rerun.runs]
    is_due = any(run.needs_training_or_retry(horizon) for run in runs)
    return len(reruns) == state.sweep["search"]["confirm"]["seeds"] and not is_due


def reruns_of(state: SweepState, finalist: TrialState) -> list[TrialState]:
    """In the order of their seeds, and without any beyond `search.confirm.seeds`."""
    repeats = range(1, state.sweep["search"]["confirm"]["seeds"] + 1)
    return [rerun for repeat in repeats if (rerun := state.find(rerun_name(finalist.name, repeat)))]


def rerun_name(finalist: str, repeat: int) -> str:
    return f"{finalist}-s{repeat}"
