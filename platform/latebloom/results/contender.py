"""The configuration that a sweep puts forward in a comparison, and the repeats that show how good it is."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from latebloom.config.averaging import averaged_values
from latebloom.config.differences import flattened
from latebloom.config.values import likeness
from latebloom.results.confirmation import Finalist, confirmed
from latebloom.results.ranking import finalists, ranked, rerun_name
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_SEED = "loop.seed"


@dataclass(frozen=True)
class Repeats:
    kind: Literal["reruns", "members"]
    values: dict[str, float]  # by seed or fold
    choices: int  # how many configurations it was picked from, on these seeds or folds
    failed: int = 0  # reruns that count against it, as by diverging


@dataclass(frozen=True)
class Contender:
    trial: str
    point: dict[str, Any]
    value: float  # in the search
    reruns: Repeats | None
    members: Repeats | None


def contender(then: SweepState, now: SweepState, stand_in: bool = False) -> Contender | None:
    """Of the sweep as it stood `then`. Its reruns may have come since, but no later result puts a trial forward.

    If the leader of that time was never rerun, `stand_in` lets another finalist of that time take its place.
    """
    usable = [trial for trial in ranked(then) if trial.usable]
    if not usable:
        return None
    source, rivals = then, confirmed(then)
    if not rivals and then is not now and then.sweep["loop"]["epochs"] == now.sweep["loop"]["epochs"]:
        names = {trial.name for trial in finalists(then) or usable[:1]}
        source, rivals = now, [finalist for finalist in confirmed(now) if finalist.trial in names]
        if not stand_in and usable[0].name not in {finalist.trial for finalist in rivals}:
            rivals = []
    best = next(trial for trial in usable if not rivals or trial.name == rivals[0].trial)
    assert best.best_value is not None
    reruns = _reruns(source, rivals[0], len(rivals)) if rivals else None
    return Contender(best.name, best.point, best.best_value, reruns, _members(then, best, len(usable)))


def _reruns(state: SweepState, finalist: Finalist, choices: int) -> Repeats:
    by_name = {rerun.name: rerun for rerun in state.reruns}
    keys = sorted({_SEED, *_averaged_keys(state)})
    values = {}
    for repeat, value in enumerate(finalist.values, 1):
        rerun = by_name[rerun_name(finalist.trial, repeat)]
        if value is not None:
            values["; ".join(sorted(_label(run, keys) for run in rerun.members or [rerun]))] = value
    return Repeats("reruns", values, choices, finalist.diverged)


def _members(state: SweepState, configuration: TrialState, choices: int) -> Repeats | None:
    """Each at the best epoch of the mean curve. Runs that share a fold are not independent, so they count as one."""
    keys = [key for key in _averaged_keys(state) if key != _SEED] or [_SEED]
    found = defaultdict(list)
    for run in configuration.members:
        # A run that stopped early has no evaluation at that very epoch.
        if reached := [each for each in run.evaluations if each.epoch <= (configuration.best_epoch or 0)]:
            found[_label(run, keys)].append(reached[-1].metrics[state.metric])
    if len(found) < 2:
        return None
    return Repeats("members", {label: statistics.fmean(values) for label, values in found.items()}, choices)


def _averaged_keys(state: SweepState) -> list[str]:
    return sorted(averaged_values(state.sweep["search"].get("average_over", {})))


def _label(run: TrialState, keys: list[str]) -> str:
    settings = flattened({"params": run.params, "loop": run.loop}) | run.point
    return ", ".join(f"{key}={likeness(settings.get(key))}" for key in keys)
