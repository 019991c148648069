"""Resuming with another space: what is refused, and what the user is told of the rest."""

from collections.abc import Mapping
from typing import Any

from latebloom.config.averaging import averaged_values
from latebloom.config.differences import differences
from latebloom.config.loop_settings import CHANGEABLE
from latebloom.config.overrides import as_notation
from latebloom.config.space_changes import (
    UNKNOWN,
    Placement,
    fixed_values,
    given_value,
    used_value,
    value_at,
)
from latebloom.config.sweep import Sweep
from latebloom.config.values import likeness
from latebloom.results.formatting import count_of
from latebloom.results.tried_space import changed_ranges
from latebloom.search.budget import fraction_spent
from latebloom.search.points import PointSource
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


def obstacles(state: SweepState, sweep: Sweep) -> list[str]:
    """A phrase for each change under `params` and `loop` that the recorded trials rule out."""
    placement = Placement(sweep.space, state.searched_trials, sweep.search.seed)
    averaged = averaged_values(state.sweep["search"].get("average_over", {}))
    varied = [*(each.key for each in sweep.space.dimensions), *placement.once_searched, *averaged, *CHANGEABLE]
    phrases: dict[str, str] = {}  # by key
    for trial in state.searched_trials:
        point = placement.whole_point(trial)
        for key in placement.unknown_keys(point) if trial.evaluations else ():
            phrases.setdefault(key, f"{key} is now searched, and the record does not show its value in {trial.name}")
        now = sweep.configuration(placement.searched_values(point))
        for key, phrase in _changed_fixed_values(trial, now, varied, placement).items():
            phrases.setdefault(key, phrase)
    for key in placement.once_searched:
        if _is_dropped(state, sweep, placement, key):
            phrases[key] = f"{key} was searched and is now unset (fix it at a value instead)"
    if "loop.seed" in varied and state.sweep["search"]["seed"] != sweep.search.seed:  # The reruns' seeds follow it.
        phrases["search.seed"] = f"search.seed was {state.sweep['search']['seed']} and is now {sweep.search.seed}"
    return list(phrases.values())


def _changed_fixed_values(
    trial: TrialState, now: Mapping[str, Any], varied: list[str], placement: Placement
) -> dict[str, str]:
    before = fixed_values({"params": trial.given_params, "loop": trial.loop}, varied)
    after = fixed_values(now, varied)
    phrases = {}
    for key in {**before, **after}:
        changed = differences({key: before.get(key)}, {key: after.get(key)})
        if not changed:
            continue
        old = used_value(trial, key)
        old = placement.default(key) if old is UNKNOWN else old
        new = after[key] if key in after else placement.default(key)
        if old is UNKNOWN or new is UNKNOWN:
            phrases[key] = changed[0]
        elif likeness(old) != likeness(new):
            both = as_notation({"choice": [old, new]})
            phrases[key] = f"{changed[0]} (to compare the two, search it: {key}={both:.200})"
    return phrases


def _is_dropped(state: SweepState, sweep: Sweep, placement: Placement, key: str) -> bool:
    """Whether new trials would take a value of it that nothing tells, and that old ones may have had already."""
    is_set = key in sweep.space.fixed_keys or value_at(sweep.space.template, key) is not UNKNOWN
    if is_set or placement.default(key) is not UNKNOWN or state.params_read.get(key) is False:
        return False
    if any(key.startswith(f"{dimension.key}.") for dimension in sweep.space.dimensions):
        return False
    return all(given_value(trial, key) is not UNKNOWN for trial in state.searched_trials)


def change_notes(state: SweepState, sweep: Sweep) -> list[str]:
    """Call it before the record is opened for this sweep. Nothing if the space is as it was."""
    if not any(trial.best or trial.excluded_epochs for trial in state.trials.values()):
        return []
    changes = [f"  {change}" for change in changed_ranges(state.sweep, sweep.recorded())]
    if not changes:
        return []
    trials = state.searched_trials
    placement = Placement(sweep.space, trials, sweep.search.seed)
    kept = f"The space has changed, and keeps its {count_of(len(trials), 'trial')}:"
    notes = ["\n".join([kept, *changes])]
    if outside := sum(bool(placement.outside_keys(placement.whole_point(trial))) for trial in trials):
        notes.append(
            f"Outside it now: {count_of(outside, 'trial')}. Those keep their own values, may go on training, "
            "and can still win."
        )
    if nothing_new := _nothing_new(state, sweep, placement):
        notes.append(nothing_new)
    return notes


def _nothing_new(state: SweepState, sweep: Sweep, placement: Placement) -> str | None:
    if fraction_spent(sweep.search.budget, state) >= 1:
        return "Warning: search.budget is spent, so nothing new is tried. Raise it."
    points = PointSource(sweep, recorded=state.searched_trials)
    counted = [trial for trial in state.searched_trials if not trial.is_skipped]
    for trial in counted:
        points.register(placement.whole_point(trial), trial.origin)
    if points.left:
        return None
    if not points.has_untried:
        return "Every configuration in it has been tried."
    return (
        f"Warning: search.trials counts the {count_of(len(counted), 'trial')} so far and is used up, so nothing new "
        f"is tried. Raise it, as with search.trials={2 * len(counted)}."
    )
