"""What a search shows of each parameter: the values that did well, whether it mattered, and what to do next."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number, space_of
from latebloom.results.edges import Edge, crowded_edge, winners_edges
from latebloom.results.formatting import count_of, short_key
from latebloom.results.importance import FEWEST_TRIALS, Importance, compared_trials, importances
from latebloom.results.labels import distinct_labels
from latebloom.results.selection import Selection
from latebloom.results.warnings import remedy_for, searched_dimensions, standing_warnings, useless_keys
from latebloom.results.widening import widening_advice
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_FEWEST_BEST = 3
_MOST_BEST = 20
_MOST_NAMED = 4  # of a choice's values, and of the parameters that a terminal names
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Finding:
    dimension: Dimension  # wide enough for every trial
    importance: Importance
    good_range: tuple[float, float] | None  # of a number, among the best trials
    did_well: list[str]  # a range, or each value that did
    mattered: str
    advice: str
    widening: str | None = None  # a sentence that ends in the command

    @property
    def name(self) -> str:
        return short_key(self.dimension.key)


def best_trials(ranking: Sequence[TrialState]) -> list[TrialState]:
    """The best quarter, within limits, and any that tie with the last of them."""
    usable = [trial for trial in ranking if trial.usable]
    count = min(max(math.ceil(len(compared_trials(ranking)) / 4), _FEWEST_BEST), _MOST_BEST)
    count = min(count, math.ceil(len(usable) / 2))
    return usable[:count] + [trial for trial in usable[count:] if trial.best_value == usable[count - 1].best_value]


def findings(state: SweepState, selection: Selection) -> list[Finding]:
    """Those that matter most come first. Nothing until two trials can be compared."""
    winner = selection.winner
    if winner is None or len(compared_trials(selection.by_value)) < 2:
        return []
    dimensions = {dimension.key: dimension for dimension in searched_dimensions(state)}
    searched = {dimension.key: dimension for dimension in space_of(state.sweep).dimensions}
    useless = useless_keys(standing_warnings(state))
    edges = {dimension.key: edge for dimension, edge in winners_edges(state, winner, useless)}
    best = best_trials(selection.by_value)

    found = []
    for key, importance in importances(selection.by_value, list(dimensions.values())).items():
        dimension = dimensions[key]
        if key in useless:
            importance = Importance(importance.trials, chance=None)
        values = [trial.point[key] for trial in best if key in trial.point]
        numbers = [] if isinstance(dimension.distribution, Choice) else list(filter(is_number, values))
        edge = edges.get(key)
        if edge is None and importance.matters and key in searched:
            edge = crowded_edge(state, searched[key], values)
        widening = widening_advice(state, [(searched[key], edge)]) if edge else None
        if key in useless:
            mattered, advice = "No, as the warning above says.", remedy_for(key, is_task=not state.pausing)
        elif key not in searched:
            mattered, advice = _mattered(importance), "It is no longer searched."
        else:
            mattered = _mattered(importance)
            advice = _advice(searched[key], importance, edge, by_winner=key in edges, can_widen=widening is not None)
        good_range = (min(numbers), max(numbers)) if numbers else None
        did_well = _did_well(dimension, selection.by_value, best)
        found.append(Finding(dimension, importance, good_range, did_well, mattered, advice, widening))
    return sorted(found, key=lambda each: each.dimension.key in useless)


def summary(state: SweepState, selection: Selection) -> list[str]:
    """A few sentences for the terminal."""
    found = findings(state, selection)
    best = count_of(len(best_trials(selection.by_value)), "trial")
    best += f" by {state.metric}" if selection.front else ""
    lines = [
        f"{each.name} mattered beyond chance. In the best {best} it is {', '.join(each.did_well)}."
        for each in found[:_MOST_NAMED]
        if each.importance.matters
    ]
    if causes := [each.name for each in found if each.importance.causes_errors]:
        lines.append(f"Which trials failed depends on {' and '.join(causes)}.")
    if not lines and any(each.importance.chance for each in found):
        lines.append("No parameter has been shown to matter beyond chance. More trials would show smaller effects.")
    return lines


def _did_well(dimension: Dimension, ranking: Sequence[TrialState], best: Sequence[TrialState]) -> list[str]:
    key = dimension.key
    values = [trial.point[key] for trial in best if key in trial.point]
    if not values:
        return ["none, as the best trials do not use it"]
    choice = dimension.distribution
    if not isinstance(choice, Choice):
        return [_span(values) + (f", in the {len(values)} of them that use it" if len(values) < len(best) else "")]
    labels = distinct_labels(choice.values, _LONGEST_NAME)
    tried = Counter(choice.position(trial.point[key]) for trial in compared_trials(ranking) if key in trial.point)
    among_best = Counter(map(choice.position, values))  # in the order of each value's best trial
    named = [
        f"{labels[place]} ({count} of its {count_of(tried[place], 'trial')})"
        for place, count in among_best.items()
        if place is not None
    ]
    more = [f"and {len(named) - _MOST_NAMED} more"] if named[_MOST_NAMED:] else []
    return [*named[:_MOST_NAMED], *more]


def _span(values: list[Any]) -> str:
    numbers = sorted(filter(is_number, values))
    others = distinct_labels(list({repr(value): value for value in values if not is_number(value)}.values()))
    if not numbers:
        return " or ".join(others)
    ends = " to ".join(distinct_labels(sorted({numbers[0], numbers[-1]})))
    if len(set(numbers)) > 4:
        (median,) = distinct_labels([statistics.median_low(numbers)])
        ends += f" (median {median})"
    return " or ".join([ends, *others])


def _mattered(importance: Importance) -> str:
    if importance.matters:
        errors = " Which trials failed depends on it too." if importance.causes_errors else ""
        return f"Yes. It explains about {max(importance.share, 0.01):.0%} of the differences in rank.{errors}"
    if importance.causes_errors:
        return "Yes, for which trials failed. It shows no effect on the others."
    if importance.trials < FEWEST_TRIALS:
        return f"Too few trials to tell: that takes {FEWEST_TRIALS} with a result, and it has {importance.trials}."
    if importance.chance is None:
        return "Nothing to tell by: its trials all have the same value, or the same result."
    return f"No clear effect. With {importance.trials:,} trials, chance can explain what differences there are."


def _advice(dimension: Dimension, importance: Importance, edge: Edge | None, by_winner: bool, can_widen: bool) -> str:
    if edge:
        where = f"{'the leading trial is at' if by_winner else 'the best trials crowd'} its {edge} edge"
        if not can_widen:
            return f"Widen it by hand if your code allows: {where}."
        if importance.matters:
            return f"Widen it: {where}."
        return f"Widening may help: {where}, though that may be chance."
    if importance.causes_errors:
        return "Narrow it to the values that do not fail, or mend the error."
    if not importance.matters:
        return "No sign that it needs widening."
    if isinstance(dimension.distribution, Choice):
        return "Prefer the values that did well."
    return "Keep the range: there is no sign of better values beyond it."
