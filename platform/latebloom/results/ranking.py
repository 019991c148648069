"""Trials in order of merit."""

from latebloom.storage.state import SweepState, TrialState


def ranked(state: SweepState) -> list[TrialState]:
    """The search's trials by their best value, the sooner reached first. Those that failed or have none come last."""

    def merit(trial: TrialState) -> tuple[bool, bool, float, int]:
        value, epoch = trial.best_value or 0.0, trial.best["epoch"] if trial.best else 0
        return not trial.usable, trial.best is None, state.sign * value, epoch

    return sorted((trial for trial in state.trials.values() if not trial.confirms), key=merit)


def finalists(state: SweepState) -> list[TrialState]:
    confirm = state.sweep["search"]["confirm"]
    return [trial for trial in ranked(state) if trial.usable][: confirm["top"]] if confirm else []


def rerun_name(finalist: str, repeat: int) -> str:
    return f"{finalist}-s{repeat}"
