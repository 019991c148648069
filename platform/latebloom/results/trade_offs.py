"""The front as it is shown, with what the reruns on fresh seeds say of it."""

from dataclasses import dataclass

from latebloom.config.objectives import PARAMETERS
from latebloom.results.confirmation import Interval, interval
from latebloom.results.formatting import count_of
from latebloom.results.front import front, undominated, values_at_best
from latebloom.results.ranking import finalists, former_finalists
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState


@dataclass(frozen=True)
class OnFront:
    trial: TrialState
    values: dict[str, float]  # by objective, at its best epoch
    confirmed: dict[str, Interval]  # over its reruns; empty for all but the finalists


def describe_front(state: SweepState, has_reruns: bool) -> list[OnFront]:
    trials = front(state)
    confirmed_trials = [*finalists(state), *former_finalists(state)] if has_reruns else []
    reruns: dict[str, list[dict[str, float]]] = {trial.name: [] for trial in confirmed_trials}
    for rerun in state.reruns:
        if rerun.usable and rerun.rerun_of in reruns:
            reruns[str(rerun.rerun_of)].append(values_at_best(rerun))
    described = []
    for trial in trials:
        names = state.sweep["objectives"]
        seeds = reruns.get(trial.name, [])
        confirmed = {name: interval([seed[name] for seed in seeds]) for name in names if len(seeds) > 1}
        metrics = values_at_best(trial)
        described.append(OnFront(trial, {name: metrics[name] for name in names}, confirmed))
    return described


def front_verdict(state: SweepState, trials: list[OnFront]) -> str:
    *rest, last = state.sweep["objectives"]
    names = ", ".join(each.trial.name for each in trials[:6]) + (" and more" if len(trials) > 6 else "")
    return f"The front of {', '.join(rest)} and {last} has {count_of(len(trials), 'trial')}: {names}."


def front_warnings(state: SweepState, trials: list[OnFront]) -> list[str]:
    return [text for text in (_beaten_on_fresh_seeds(state, trials), _wrong_leader(state, trials)) if text]


def _beaten_on_fresh_seeds(state: SweepState, trials: list[OnFront]) -> str | None:
    confirmed = [each for each in trials if each.confirmed]
    signs = {name: 1 if mode == "min" else -1 for name, mode in state.sweep.get("objectives", {}).items()}
    means = [tuple(sign * each.confirmed[name].mean for name, sign in signs.items()) for each in confirmed]
    holding = undominated(means) if means else []
    beaten = [each.trial.name for place, each in enumerate(confirmed) if place not in holding]
    if not beaten:
        return None
    return (
        f"{', '.join(beaten)} may be on the front by chance: over fresh seeds, another finalist's mean is no worse in "
        "any objective."
    )


def _wrong_leader(state: SweepState, trials: list[OnFront]) -> str | None:
    """The first objective picks the epoch, which is then the first one if training leaves it as it is."""

    def varies(name: str) -> bool:
        return any(len({evaluation.metrics.get(name) for evaluation in each.trial.evaluations}) > 1 for each in trials)

    changing = [name for name in state.goal.others if name != PARAMETERS and varies(name)]
    if not changing or varies(state.metric):
        return None
    return (
        f"{state.metric} picks each trial's best epoch, but training does not change it, so {changing[0]} is taken at "
        f"the first epoch. List {changing[0]} first under objectives, in a new sweep."
    )
