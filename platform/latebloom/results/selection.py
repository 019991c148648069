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
    sentence: str
    warnings: list[str]


def select_winner(state: SweepState) -> Selection:
    ranking, finalists = ranked(state), confirmed(state)
    places = {finalist.trial: place for place, finalist in enumerate(finalists)}
    ranking.sort(key=lambda trial: places.get(trial.name, len(places)))
    if not ranking or not ranking[0].usable:
        return Selection(ranking, None, [], f"No trial has a usable {state.metric}.", [])
    return Selection(ranking, ranking[0], finalists, _sentence(state, ranking, finalists), _warnings(state, ranking[0]))


def _sentence(state: SweepState, ranking: list[TrialState], finalists: list[Finalist]) -> str:
    winner = ranking[0]
    assert winner.best
    verb = "wins" if state.status == "finished" else "leads"
    if not finalists or finalists[0].interval is None:
        equal = [t.name for t in ranking[1:] if t.usable and t.best_value == winner.best_value]
        said = f"{winner.name} {verb} with {state.metric} {winner.best_value:.5g} at epoch {winner.best['epoch']}"
        if finalists:
            return f"{said}, but its reruns on fresh seeds failed."
        tie = f" {_listed(equal)} reached the same value, no sooner." if equal else ""
        return f"{said}, on one seed.{tie}"
    lead, seeds = finalists[0].interval, sum(value is not None for value in finalists[0].values)
    score = f"{state.metric} {lead.mean:.5g} (95% interval {lead.low:.5g} to {lead.high:.5g}) over {seeds} fresh seeds"
    if tied := [finalist.trial for finalist in finalists if finalist.tied]:
        return f"A tie: {winner.name} has the best mean, {score}, but cannot be told from {_listed(tied)}."
    return f"{winner.name} {verb} with {score}" + (", ahead of every other finalist." if finalists[1:] else ".")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def searched_dimensions(state: SweepState) -> tuple[Dimension, ...]:
    return read_space({"params": state.sweep["params"], "loop": state.sweep["loop"]}).dimensions


def _warnings(state: SweepState, winner: TrialState) -> list[str]:
    if len(state.trials) == 1:
        return []
    edges = ((d, _edge(d, winner.point[d.key])) for d in searched_dimensions(state) if d.key in winner.point)
    return [
        f"The winner's {dimension.key} ({winner.point[dimension.key]:.4g}) is at the {edge} edge of its range; "
        "better values may lie beyond it."
        for dimension, edge in edges
        if edge
    ]


def _edge(dimension: Dimension, value: Any) -> str | None:
    spread = dimension.distribution
    if isinstance(spread, Choice):
        ordered = spread.count > 2 and all(type(each) in (int, float) for each in spread.values)
        if not ordered or dimension.key.endswith("seed"):
            return None
        lowest = min(spread.values)
        low, high = value == lowest, value == max(spread.values)
    else:
        lowest = spread.low
        low, high = spread.unit(value) <= _EDGE, spread.unit(value) >= 1 - _EDGE or value == spread.at(1)
    # Nothing lies below a dropout or a decay of 0.
    return "upper" if high else "lower" if low and lowest != 0 else None


def reproduce_command(state: SweepState, trial: TrialState) -> str | None:
    """The command that trains this configuration alone; None for a sweep that was built in code."""
    given = state.environment.get("arguments")
    if not given:
        return None
    values = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in trial.point.items()]
    return shlex.join(["latebloom", "train", *given, *values, f"name={state.name}-{trial.name}"])
