"""What a search shows of each parameter: the values that did well, whether it mattered, and what to do next."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number, space_of
from latebloom.results.edges import Edge, favoured_edge, promising_edge, winners_edges
from latebloom.results.formatting import count_of, listed, short_key
from latebloom.results.importance import FEWEST_TRIALS, Importance, compared_trials, importances
from latebloom.results.labels import distinct_labels
from latebloom.results.selection import Selection
from latebloom.results.warnings import remedy_for, searched_dimensions, standing_warnings, useless_keys
from latebloom.results.widening import can_widen, widening_advice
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
    widen: tuple[Dimension, Edge] | None = None  # as it is searched now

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
    tried = compared_trials(selection.by_value)

    found = []
    for key, importance in importances(selection.by_value, list(dimensions.values())).items():
        dimension = dimensions[key]
        if key in useless:
            importance = Importance(importance.trials, chance=None)
        values = [trial.point[key] for trial in best if key in trial.point]
        numbers = [] if isinstance(dimension.distribution, Choice) else list(filter(is_number, values))
        edge, on_widening = _edge_and_why(state, searched.get(key), importance, edges.get(key), numbers)
        widen = (searched[key], edge) if edge and can_widen(state, searched[key], edge) else None
        if key in useless:
            mattered, advice = "No, as the warning above says.", remedy_for(key, is_task=not state.pausing)
        elif key not in searched:
            mattered, advice = _mattered(importance), "It is no longer searched."
        else:
            mattered = _mattered(importance)
            sentences = [
                _on_failures(searched[key], tried) if importance.causes_failures else None,
                on_widening,
                "The report has no command for that, as your code may not allow it." if edge and not widen else None,
                _on_choosing(searched[key], importance, tried),
            ]
            advice = " ".join(filter(None, sentences)) or "Nothing shows that the searched range needs widening."
        good_range = (min(numbers), max(numbers)) if numbers else None
        did_well = _did_well(dimension, tried, best)
        found.append(Finding(dimension, importance, good_range, did_well, mattered, advice, widen))
    return sorted(found, key=lambda each: each.dimension.key in useless)


def widening(state: SweepState, found: Sequence[Finding]) -> str | None:
    """A sentence that ends in one command for all, as a second would undo the first."""
    return widening_advice(state, [each.widen for each in found if each.widen])


def summary(state: SweepState, selection: Selection) -> list[str]:
    """A few sentences for the terminal."""
    found = findings(state, selection)
    best = count_of(len(best_trials(selection.by_value)), "trial")
    best += f" by {state.metric}" if selection.front else ""
    lines = [
        f"{each.name} mattered beyond chance. The best {best} have {', '.join(each.did_well)}."
        for each in found[:_MOST_NAMED]
        if each.importance.matters
    ]
    if rising := [each.name for each in found if each.widen and each.importance.matters]:
        lines.append(f"A wider range of {listed(rising)} may do better. The report has the command.")
    if causes := [each.name for each in found if each.importance.causes_failures]:
        lines.append(f"Which trials failed depends on {listed(causes)}.")
    if not lines and any(each.importance.chance for each in found):
        lines.append("No parameter has been shown to matter beyond chance. More trials would show smaller effects.")
    return lines


def _did_well(dimension: Dimension, tried: Sequence[TrialState], best: Sequence[TrialState]) -> list[str]:
    key = dimension.key
    values = [trial.point[key] for trial in best if key in trial.point]
    if not values:
        return ["none, as the best trials do not use it"]
    choice = dimension.distribution
    if not isinstance(choice, Choice):
        return [_span(values) + (f", in the {len(values)} of them that use it" if len(values) < len(best) else "")]
    labels = distinct_labels(choice.values, _LONGEST_NAME)
    uses = Counter(choice.position(trial.point[key]) for trial in tried if key in trial.point)
    among_best = Counter(map(choice.position, values))  # in the order of each value's best trial
    named = [
        f"{labels[place]} ({count} of its {count_of(uses[place], 'trial')})"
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
        failures = " Which trials failed depends on it too." if importance.causes_failures else ""
        return f"Yes. It alone explains about {max(importance.share, 0.01):.0%} of the differences in rank.{failures}"
    if importance.causes_failures:
        return "Yes, for which trials failed. Among the trials that did not, it shows no clear effect."
    if importance.trials < FEWEST_TRIALS:
        return f"Too few trials to tell: that takes {FEWEST_TRIALS} with a result, and it has {importance.trials}."
    if importance.chance is None:
        return "Nothing to tell by: its trials all have the same value, or the same result."
    return f"No clear effect. With {importance.trials:,} trials, chance can explain what differences there are."


def _edge_and_why(
    state: SweepState, searched: Dimension | None, importance: Importance, winners: Edge | None, best: list[float]
) -> tuple[Edge | None, str | None]:
    """`winners` is the edge that the winner is at, and `best` are the best trials' values."""
    if winners and importance.matters:
        return winners, f"Widen it: the best trial is at its {winners} edge."
    if winners:
        return winners, f"Widening may help: the best trial is at its {winners} edge, though that may be chance."
    if searched is None or not importance.matters:
        return None, None
    if edge := promising_edge(state, searched, importance.best_value):
        return edge, f"Widen it: results improve towards its {edge} edge."
    if edge := favoured_edge(state, searched, best):
        return edge, f"Widening may help: most of the best trials lie in the {edge} quarter of its range."
    return None, None


def _on_choosing(dimension: Dimension, importance: Importance, tried: Sequence[TrialState]) -> str | None:
    choice = dimension.distribution
    if not isinstance(choice, Choice):
        return None
    labels = distinct_labels(choice.values, _LONGEST_NAME)
    used = {choice.position(trial.point[dimension.key]) for trial in tried if dimension.key in trial.point}
    untried = [label for place, label in enumerate(labels) if place not in used]
    best = choice.position(importance.best_value) if importance.matters else None
    leading = choice.position(tried[0].point[dimension.key]) if dimension.key in tried[0].point else None
    but = "" if leading is None or leading == best else f", but the best trial has {labels[leading]}"
    sentences = [] if best is None else [f"On average, {labels[best]} did best{but}."]
    if untried:
        sentences.append(f"Not yet tried: {listed(untried)}.")
    return " ".join(sentences) or (None if importance.causes_failures else "No value stands out.")


def _on_failures(dimension: Dimension, tried: Sequence[TrialState]) -> str:
    having = [trial for trial in tried if dimension.key in trial.point]
    failed = [trial.point[dimension.key] for trial in having if trial.status.is_failed]
    sound = [trial.point[dimension.key] for trial in having if not trial.status.is_failed]
    choice = dimension.distribution
    if isinstance(choice, Choice):
        labels = distinct_labels(choice.values, _LONGEST_NAME)
        places = set(map(choice.position, failed)) - set(map(choice.position, sound))
        always = [label for place, label in enumerate(labels) if place in places]
        where = [f"with {listed(always)}"] if always else []
    else:
        limits = sorted(filter(is_number, sound)) or [math.nan]
        numbers = list(filter(is_number, failed))
        where = [f"below {limits[0]:.4g}"] if sum(value < limits[0] for value in numbers) > 1 else []
        where += [f"above {limits[-1]:.4g}"] if sum(value > limits[-1] for value in numbers) > 1 else []
    if not where:
        return "Avoid the values that fail, which the chart shows, or mend the cause."
    return f"Every trial {' or '.join(where)} failed: leave that out, or mend the cause."
