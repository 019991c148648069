"""Who won, how surely, and what should give the reader pause."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_notation import read_space
from latebloom.results.confirmation import Finalist, confirmed
from latebloom.results.ranking import ranked
from latebloom.storage.state import SweepState, TrialState

_EDGE = 0.05  # of a range, on its own scale


@dataclass(frozen=True)
class Selection:
    ranking: list[TrialState]  # the winner first, if there is one
    winner: TrialState | None
    finalists: list[Finalist]  # empty until confirmation is complete
    verdict: str  # a sentence on who won, and how surely
    warnings: list[str]


def select_winner(state: SweepState) -> Selection:
    finalists = confirmed(state)
    places = {finalist.trial: place for place, finalist in enumerate(finalists)}
    ranking = sorted(ranked(state), key=lambda trial: places.get(trial.name, len(places)))
    if not ranking or not ranking[0].usable:
        return Selection(ranking, None, [], f"No trial has a usable {state.metric}.", [])
    winner = ranking[0]
    warnings = [*state.warnings.values(), *_edge_warnings(state, winner)]
    return Selection(ranking, winner, finalists, _verdict(state, ranking, finalists), warnings)


def _verdict(state: SweepState, ranking: list[TrialState], finalists: list[Finalist]) -> str:
    winner, *others = ranking
    verb = "wins" if state.status == "finished" else "leads"
    on_one_seed = f"{winner.name} {verb} with {state.metric} {winner.best_value:.5g} at epoch {winner.best_epoch}"
    if not finalists:
        equal = [trial.name for trial in others if trial.usable and trial.best_value == winner.best_value]
        if equal:
            return f"{on_one_seed}, on one seed. {_listed(equal)} reached the same value, no sooner."
        return f"{on_one_seed}, on one seed."

    interval = finalists[0].interval
    if interval is None:
        return f"{on_one_seed}, but its reruns on fresh seeds failed."
    seeds = sum(value is not None for value in finalists[0].values)
    score = (
        f"{state.metric} {interval.mean:.5g} (95% interval {interval.low:.5g} to {interval.high:.5g}) "
        f"over {seeds} fresh seeds"
    )
    if tied := [finalist.trial for finalist in finalists if finalist.tied]:
        return f"A tie: {winner.name} has the best mean, {score}, but cannot be told from {_listed(tied)}."
    if len(finalists) > 1:
        return f"{winner.name} {verb} with {score}, ahead of every other finalist."
    return f"{winner.name} {verb} with {score}."


def _listed(names: list[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:4])} and {len(names) - 4} more"
    return ", ".join(names)


def searched_dimensions(state: SweepState) -> tuple[Dimension, ...]:
    return read_space({"params": state.sweep["params"], "loop": state.sweep["loop"]}).dimensions


def _edge_warnings(state: SweepState, winner: TrialState) -> list[str]:
    if len(state.trials) == 1:
        return []
    warnings = []
    for dimension in searched_dimensions(state):
        if dimension.key not in winner.point:
            continue
        value = winner.point[dimension.key]
        if edge := _edge(dimension, value):
            warnings.append(
                f"The winner's {dimension.key} ({value:.4g}) is at the {edge} edge of its range; "
                "better values may lie beyond it."
            )
    return warnings


def _edge(dimension: Dimension, value: Any) -> str | None:
    distribution = dimension.distribution
    if isinstance(distribution, Choice):
        ordered = distribution.count > 2 and all(type(each) in (int, float) for each in distribution.values)
        if not ordered or dimension.key.endswith("seed"):
            return None
        lowest = min(distribution.values)
        at_bottom = value == lowest
        at_top = value == max(distribution.values)
    else:
        lowest = distribution.low
        at_bottom = distribution.unit(value) <= _EDGE
        at_top = distribution.unit(value) >= 1 - _EDGE or value == distribution.at(1)
    if at_top:
        return "upper"
    if at_bottom and lowest != 0:  # Nothing lies below a dropout or a decay of 0.
        return "lower"
    return None


def reproduce_command(state: SweepState, trial: TrialState) -> str | None:
    """The command that trains this configuration alone; None for a sweep that was built in code."""
    given = state.environment.arguments
    if not given:
        return None
    values = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in trial.point.items()]
    return shlex.join(["latebloom", "train", *given, *values, f"name={state.name}-{trial.name}"])
