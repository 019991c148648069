"""`search.learn_from`: reading what other sweeps found, keeping it in this one's record, and saying what was taken."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from latebloom.config.objectives import Criteria
from latebloom.config.space import Choice, Distribution, Point
from latebloom.config.space_changes import is_number, is_under
from latebloom.config.sweep import Sweep
from latebloom.config.values import key_text
from latebloom.errors import InputError, SettingError, nearest
from latebloom.results.selection import select_winner
from latebloom.samplers.base import EarlierSweep, EarlierTrial, TrialHistory
from latebloom.samplers.earlier import moved_inside, opening_points, rank_trials, varied_keys
from latebloom.samplers.merit import ranks
from latebloom.samplers.positions import can_stand_for
from latebloom.search.points import trial_limit
from latebloom.storage.events import EarlierSweepRead
from latebloom.storage.journal import Journal
from latebloom.storage.ladder import refuse_ladder
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState, fold, sweep_names
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState

_KEY = "search.learn_from"
_BEST_KEPT = 100  # of one sweep's trials
_OTHERS_KEPT = 100
_ENOUGH_ALIKE = 1 / 5  # of a sweep's trials


def read_earlier(sweep: Sweep, state: SweepState) -> list[EarlierSweepRead]:
    """Each sweep that `search.learn_from` names. Once this one has a result, it keeps to what it has read before."""
    known = state.earlier if any(trial.evaluations for trial in state.trials.values()) else {}
    return [known.get(source) or _read(sweep, source, state.folder) for source in _sources(sweep)]


def record_earlier(journal: Journal, learnt: Sequence[EarlierSweepRead]) -> None:
    for event in learnt:
        if journal.state.earlier.get(event.source) is not event:
            journal.append(event)


def earlier_sweeps(sweep: Sweep, state: SweepState) -> list[EarlierSweep]:
    """What the record has of the sweeps that `search.learn_from` names, as samplers take it."""
    return [_relevant_trials(sweep, state.earlier[source]) for source in _sources(sweep)]


def checked_learning(sweep: Sweep, dir: str) -> list[str]:
    """What a run in that results folder would say. Writes nothing."""
    if not sweep.search.learn_from:
        return []
    return learning_notes(sweep, read_earlier(sweep, fold(RecordReader(Store(dir) / sweep.name))))


def learning_notes(sweep: Sweep, learnt: Sequence[EarlierSweepRead]) -> list[str]:
    if not learnt:
        return []
    earlier = [_relevant_trials(sweep, event) for event in learnt]
    notes = [_describe(sweep, event, trials) for event, trials in zip(learnt, earlier, strict=True)]
    count = len(opening_points(sweep.space, earlier, trial_limit(sweep)))
    opening = "the best of those configurations" if count == 1 else f"up to {count} of the best of those configurations"
    guided = ", and all of them guide tpe" if sweep.search.sampler == "tpe" else ""
    return [*notes, f"The search trains {opening} anew{guided}. No earlier result is ranked with this sweep's."]


def _describe(sweep: Sweep, event: EarlierSweepRead, trials: EarlierSweep) -> str:
    count = "1 trial" if event.trials == 1 else f"{event.trials:,} trials"
    text = f"Learning from {event.source}: {count}, ranked by {event.metric}"
    text += "." if event.metric == sweep.metric else f", as it has no {sweep.metric}."
    kept = [trial.point for trial in trials]
    if left_out := len(event.points) - len(trials):
        cause = _listed(_narrowed(sweep, event)[1])
        best = "" if event.points[0] in kept else ", its best among them,"
        text += f" Left out: {left_out}{best} with a value of {cause} that this sweep does not use."
    ours = {dimension.key for dimension in sweep.space.dimensions} | sweep.space.fixed_keys
    if unset := [key for key in _keys_of(kept) if key not in ours and not is_under(key, ours)]:
        text += f" This sweep does not set {_listed(unset)}, which it searched."
    varied = varied_keys(sweep.space, trials)
    if unknown := [dimension.key for dimension in sweep.space.dimensions if dimension.key not in varied]:
        text += f" It did not vary {_listed(unknown)}."
    moves = [
        {
            key: value
            for key, value in moved_inside(sweep.space, point).items()
            if is_number(value) and value != point[key]
        }
        for point in kept[: len(kept) // 3 + 1]
    ]
    if moved := _keys_of(moves):
        which = "Its best trial is" if moves[0] else "Some of its best trials are"
        text += f" {which} moved to the nearest {_listed(moved)} that this sweep allows."
    return text


def _keys_of(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(key for point in points for key in point))


def _listed(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - 8} more" if len(keys) > 8 else ""
    return (", ".join(keys[:8]) or "nothing") + more


def _sources(sweep: Sweep) -> list[str]:
    return list(dict.fromkeys(sweep.search.learn_from))


def _read(sweep: Sweep, source: str, own_folder: Store) -> EarlierSweepRead:
    try:
        state = _open(source, own_folder)
    except InputError as error:
        raise SettingError(_KEY, str(error)) from None
    metric, valued = _by_merit(sweep, state)
    if all(value is None for _, value in valued):
        raise SettingError(_KEY, f"{source} has no usable result to learn from. Run it first, or remove it here.")
    trials = rank_trials([(_point(sweep, trial), value) for trial, value in valued])
    if not any(moved_inside(sweep.space, trial.point) for trial in trials if trial.rank < 1):
        theirs = list(dict.fromkeys(key for trial, _ in valued for key in trial.point))
        ours = [dimension.key for dimension in sweep.space.dimensions]
        raise SettingError(
            _KEY,
            f"{source} has no value that this sweep could use: it searched {_listed(theirs)}, and this one searches "
            f"{_listed(ours)}. Give shared parameters the same names and kinds of value, or remove it here.",
        )
    others = trials[_BEST_KEPT:]
    kept = trials[:_BEST_KEPT] + others[:: len(others) // (_OTHERS_KEPT + 1) + 1]
    points = [trial.point for trial in kept]
    places = [trial.rank for trial in kept]
    return EarlierSweepRead(source=source, metric=metric, trials=len(trials), points=points, ranks=places)


def _open(source: str, own_folder: Store) -> SweepState:
    if not source.strip() or not source.isprintable():
        raise InputError(f"{source!r:.60} is not the name of a sweep, nor the path of its folder.")
    is_path = "/" in source or source.startswith(".")
    folder = Store(source) if is_path else own_folder.parent / source
    if _resolved(folder) == _resolved(own_folder):
        raise InputError(
            f"{source} is this sweep itself, and a resumed sweep knows its own trials. To start another that learns "
            "from it, add name=NEW_NAME."
        )
    state = fold(RecordReader(folder))
    if state.id:
        return state
    refuse_ladder(folder)
    if is_path and (inside := sweep_names(folder)):
        raise InputError(f"{folder} is a results folder. Name a sweep in it, such as {source.rstrip('/')}/{inside[0]}.")
    name = folder.name
    known = [other for other in sweep_names(folder.parent) if str(folder.parent / other) != str(own_folder)]
    hint = nearest(name, known) if known else "Give --dir the folder that it was run with, or give its path here."
    raise InputError(f'there is no sweep "{name:.200}" in {folder.parent}. {hint}')


def _resolved(folder: Store) -> str:
    return os.path.realpath(folder.path) if folder.path else folder.location


def _by_merit(sweep: Sweep, state: SweepState) -> tuple[str, list[tuple[TrialState, float | None]]]:
    """The metric, and the trials with a value each, the best first. A trial that could not win has None.

    One that ended in an error is left out, since that may be the very fault that has been mended.
    """
    trials = [trial for trial in select_winner(state).ranking if not trial.has_open_error]
    goal = sweep.goal
    if goal.others or goal.model_dump() != state.goal.model_dump():
        lost = [trial for trial in trials if trial.status is TrialStatus.DIVERGED or trial.is_skipped]
        if valued := _by_goal(goal, [trial for trial in trials if not trial.status.is_failed]):
            return sweep.metric, [*valued, *((trial, None) for trial in lost)]
    known = [trial for trial in trials if trial.evaluations or trial.status.is_failed]
    return state.metric, [(trial, trial.best_value if trial.usable else None) for trial in known]


def _by_goal(goal: Criteria, trials: Sequence[TrialState]) -> list[tuple[TrialState, float | None]]:
    """Those that report the goal's metric. If none meets its constraints, the nearest come first."""
    judged = [(trial, history) for trial in trials if (history := _at_best(goal, trial))]
    any_is_feasible = any(not history.violation for _, history in judged)
    places = ranks([history for _, history in judged]).tolist()
    in_order = sorted(zip(judged, places, strict=True), key=lambda pair: pair[1])
    return [(trial, None if history.violation and any_is_feasible else place) for (trial, history), place in in_order]


def _at_best(goal: Criteria, trial: TrialState) -> TrialHistory | None:
    candidates = []
    for evaluation in trial.evaluations:
        metrics = goal.with_size(evaluation.metrics, trial.parameters)
        value = goal.sign * metrics.get(str(goal.metric), math.nan)
        if evaluation.epoch > 0 and math.isfinite(value):
            candidates.append((goal.violation(metrics), value, goal.signed_others(metrics)))
    if not candidates:
        return None
    violation, value, others = min(candidates)
    return TrialHistory({}, [1], [value], others=others, violation=violation)


def _point(sweep: Sweep, trial: TrialState) -> Point:
    """What was searched there, and the value that it had for each key that is searched here."""
    values = dict(_dotted({"params": trial.model_run.params, "loop": trial.loop}))
    return {each.key: values[each.key] for each in sweep.space.dimensions if each.key in values} | trial.point


def _dotted(node: Any, under: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at every depth, since a list or a mapping can be one option of a choice."""
    inner = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ()
    for name, value in inner:
        key = under + key_text(name)
        yield key, value
        yield from _dotted(value, f"{key}.")


def _relevant_trials(sweep: Sweep, event: EarlierSweepRead) -> EarlierSweep:
    return _narrowed(sweep, event)[0]


def _narrowed(sweep: Sweep, event: EarlierSweepRead) -> tuple[EarlierSweep, list[str]]:
    """Without the trials of an option that this sweep has dropped, and the keys of those options.

    The best rate for SGD says little about Adam's.
    """
    causes = []
    trials = [EarlierTrial(point, rank) for point, rank in zip(event.points, event.ranks, strict=True)]
    allowed: dict[str, Distribution] = {dimension.key: dimension.distribution for dimension in sweep.space.dimensions}
    fixed = dict(_dotted(sweep.space.configuration(sweep.space.middle())))
    for key in _keys_of(event.points):
        if key in allowed:
            alike = [each for each in trials if key not in each.point or can_stand_for(allowed[key], each.point[key])]
        elif key in fixed:
            only = Choice((fixed[key],))
            alike = [each for each in trials if key not in each.point or only.holds(each.point[key])]
            if is_number(fixed[key]) and len(alike) < _ENOUGH_ALIKE * len(trials):
                continue  # Near numbers teach more than the few that happen to be equal.
        else:
            continue
        if len(alike) < len(trials) and any(each.rank < 1 and key in each.point for each in alike):
            trials = alike
            causes.append(key)
    if causes:
        trials = rank_trials([(point, None if rank == 1 else rank) for point, rank in trials])
    return trials, causes
