"""The trials that no other beats in every objective."""

from collections.abc import Sequence

from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


def values_at_best(trial: TrialState) -> dict[str, float]:
    """All its metrics at its best epoch or, if no epoch counts, at its last."""
    evaluation = trial.best or (trial.evaluations[-1] if trial.evaluations else None)
    return trial.all_metrics(evaluation) if evaluation else {}


def signed_objectives(state: SweepState, trial: TrialState) -> tuple[float, ...]:
    """The sweep's metric first. Lower is better."""
    others = state.goal.signed_others(values_at_best(trial)) if state.goal.others else ()
    return state.sign * (trial.best_value or 0.0), *others


def undominated(rows: Sequence[tuple[float, ...]]) -> list[int]:
    """Their positions, in order of the rows' values. Equal rows do not dominate each other."""
    import numpy as np

    values = np.array(rows)
    kept = np.empty_like(values)
    places: list[int] = []
    for place in sorted(range(len(rows)), key=rows.__getitem__):  # Only an earlier one can dominate it.
        before = kept[: len(places)]
        if not ((before <= values[place]).all(axis=1) & (before < values[place]).any(axis=1)).any():
            kept[len(places)] = values[place]
            places.append(place)
    return places


def front(state: SweepState) -> list[TrialState]:
    """In order of the sweep's metric. Empty without several objectives."""
    if not state.goal.others:
        return []
    usable = sorted((trial for trial in state.searched_trials if trial.usable), key=lambda trial: trial.best_epoch or 0)
    return [usable[place] for place in undominated([signed_objectives(state, trial) for trial in usable])]
