"""The size and the data of a sweep's trials, also of those that did not get far enough to show them."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from latebloom.config.values import likeness
from latebloom.scaling.levels import levels
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

Amounts = list[float | None]  # one for each trial

_LENGTHS = ("steps_per_epoch", "max_steps")  # the loop's settings that a sweep can search, and that set the data


def has_whole_schedule(state: SweepState, trial: TrialState) -> bool:
    if trial.status is TrialStatus.COMPLETED:
        return not state.has_raised_horizon(trial) or trial.epochs >= state.sweep["loop"]["epochs"]
    return trial.status is TrialStatus.STOPPED and trial.reason == "max_steps"


def scheduled_samples(state: SweepState, trials: Sequence[TrialState]) -> Amounts:
    """What each trial's whole schedule trains on. None where it has counted no samples."""
    # Epochs may differ in samples, so a trial that went the same way to the end is surer than proportion.
    totals = {
        (_lengths(trial), evaluation.step, evaluation.samples): trial.evaluations[-1].samples
        for trial in trials
        if has_whole_schedule(state, trial)
        for evaluation in trial.evaluations
    }
    amounts: Amounts = []
    for trial in trials:
        last = trial.evaluations[-1] if trial.evaluations else None
        if last is None or not last.samples or not last.epoch:
            amounts.append(None)
        elif has_whole_schedule(state, trial):
            amounts.append(last.samples)
        else:
            in_proportion = last.samples * state.sweep["loop"]["epochs"] / last.epoch
            if limit := trial.loop.get("max_steps"):
                in_proportion = min(in_proportion, last.samples * limit / last.step)
            amounts.append(totals.get((_lengths(trial), last.step, last.samples), in_proportion))
    return _evened(amounts)


def deciding_keys(trials: Sequence[TrialState], amounts: Amounts) -> list[str]:
    """The searched keys that the amounts follow from, as the size follows from a width."""
    known = [(trial, amount) for trial, amount in zip(trials, amounts, strict=True) if amount is not None]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.point))
    # A key with another value in every trial would seem to decide anything, so those with the most values go first.
    for key in sorted(keys, key=lambda key: -len({_values(trial, [key]) for trial in trials})):
        others = [other for other in keys if other != key]
        seen: dict[Hashable, float] = {}
        if all(seen.setdefault(_values(trial, others), amount) == amount for trial, amount in known):
            keys = others
    return keys


def filled(trials: Sequence[TrialState], amounts: Amounts, is_data: bool) -> Amounts:
    """Where a trial lacks an amount, that of another trial with the same deciding keys."""
    keys = deciding_keys(trials, amounts)
    kinds = [(_values(trial, keys), _lengths(trial) if is_data else None) for trial in trials]
    known = {kind: amount for kind, amount in zip(kinds, amounts, strict=True) if amount is not None}
    return [known.get(kind) if amount is None else amount for kind, amount in zip(kinds, amounts, strict=True)]


def _evened(amounts: Amounts) -> Amounts:
    """Whole batches of different sizes add up to nearly the same, which is taken for one amount."""
    known = np.array([amount for amount in amounts if amount is not None], float)
    ranks = levels(known)
    middles = {rank: float(np.quantile(known[ranks == rank], 0.5, method="higher")) for rank in set(ranks)}
    evened = {amount: middles[rank] for amount, rank in zip(known, ranks, strict=True)}
    return [None if amount is None else evened[amount] for amount in amounts]


def _lengths(trial: TrialState) -> Hashable:
    return tuple(trial.loop.get(key) for key in _LENGTHS)


def _values(trial: TrialState, keys: Iterable[str]) -> Hashable:
    return tuple(likeness(trial.point.get(key)) for key in keys)
