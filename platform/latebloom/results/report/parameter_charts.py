"""The charts of searched values: each against the metric, two against each other, and how their ranges changed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

from markupsafe import Markup

from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number, space_of
from latebloom.results.formatting import format_value, short_key
from latebloom.results.labels import distinct_labels
from latebloom.results.parameters import Finding, best_trials
from latebloom.results.report.axis import Axis
from latebloom.results.report.drawing import LONGEST_NAME, SMALL_WIDTH, Chart, DotStyle
from latebloom.results.report.marks import (
    BAND,
    BLUE,
    LEADERS,
    MOST_DOTS,
    RED,
    WINNER,
    metric_axis,
    thinned,
    without_outliers,
)
from latebloom.results.selection import Selection
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

BETTER_HALF = "#7fb2e0"
WORSE_HALF = "#aab2bd"

_MOST_PARAMETER_DOTS = 2000  # in all the parameters' charts together
_MOST_ROWS = 16  # of a choice's values
_MOST_CHANGED = 6


@dataclass(frozen=True)
class _Scale:
    """A parameter's axis."""

    dimension: Dimension
    axis: Axis
    rows: dict[int, int]  # for named values: from the position in the choice to the one on the axis

    @classmethod
    def of(cls, dimension: Dimension, ranking: Sequence[TrialState], upright: bool = True) -> "_Scale":
        """An upright list of names begins at the top. Of a long one, it has those with the best trials."""
        title = short_key(dimension.key)
        choice = dimension.distribution
        tried = [trial.point[dimension.key] for trial in ranking if dimension.key in trial.point]
        if not isinstance(choice, Choice):
            ends = [choice.low, choice.high]
            if not choice.is_bounded:
                ends = [choice.at(0.05), choice.at(0.95), *filter(is_number, tried)]
            return cls(dimension, Axis.around(title, ends, choice.log, choice.integer), {})
        positions = list(range(choice.count))
        if choice.count > _MOST_ROWS:
            if all(map(is_number, choice.values)):
                return cls(dimension, Axis.around(title, choice.values), {})
            best_first = dict.fromkeys(place for place in map(choice.position, tried) if place is not None)
            positions = sorted(list(best_first)[:_MOST_ROWS]) or [0]
            title = f"{title}, the best {len(positions)} of {choice.count}"
        positions = positions[::-1] if upright else positions
        names = distinct_labels([choice.nth(position) for position in positions], LONGEST_NAME)
        return cls(dimension, Axis.of_names(title, names), {position: row for row, position in enumerate(positions)})

    def place(self, value: Any, spread: float = 0.0) -> float:
        """NaN for a value that the axis lacks. `spread`, from -0.5 to 0.5, parts trials that made the same choice."""
        choice = self.dimension.distribution
        if self.rows and isinstance(choice, Choice):
            position = choice.position(value)
            return self.rows[position] + 0.3 * spread if position in self.rows else math.nan
        return value if is_number(value) else math.nan


@dataclass(frozen=True)
class _Dot:
    trial: TrialState
    style: DotStyle
    spreads: tuple[float, float]

    def tooltip(self, *keys: str) -> str:
        trial = self.trial
        if trial.status.is_failed:
            return f"{trial.name}: {trial.status_label}"
        values = [format_value(trial.point[key]) for key in keys]
        return f"{trial.name}: {', '.join([*values, format_value(trial.best_value)])}"


def _dots(selection: Selection, most: int) -> list[_Dot]:
    """Coloured by rank. The worst come first, so that the best are drawn on top."""
    best = {trial.name for trial in best_trials(selection.by_value)}
    usable = [trial for trial in selection.by_value if trial.usable]
    middle = usable[(len(usable) - 1) // 2].best_value if usable else None
    better = {trial.name for place, trial in enumerate(usable) if 2 * place < len(usable) or trial.best_value == middle}
    shown = [trial for trial in selection.by_value if trial.status.is_failed or trial.best]
    dots = []
    for place, trial in enumerate(thinned(shown, most)):
        if trial.status.is_failed:
            style = DotStyle("failed", RED, 3.2)
        elif trial is selection.winner:
            style = DotStyle("trial", WINNER, 5.5, hollow=trial.was_cut_short)
        else:
            colour = BLUE if trial.name in best else BETTER_HALF if trial.name in better else WORSE_HALF
            style = DotStyle("trial", colour, 3.6, hollow=trial.was_cut_short)
        # Irrational steps spread evenly, however many there are.
        dots.append(_Dot(trial, style, ((0.5 + place * 0.618) % 1 - 0.5, (0.5 + place * 0.414) % 1 - 0.5)))
    return dots[::-1]


def effects(state: SweepState, selection: Selection, findings: Sequence[Finding]) -> list[Markup]:
    """For each finding, the trials' best values against that parameter. Named values get a row each."""
    if not findings:
        return []
    dots = _dots(selection, min(MOST_DOTS, _MOST_PARAMETER_DOTS // len(findings)))
    values = [dot.trial.best_value for dot in dots[::-1] if dot.trial.usable and dot.trial.best_value is not None]
    metric = metric_axis(state, state.metric, f"best {state.metric}", [*values[:LEADERS], *without_outliers(values)])
    worst = metric.high if state.sign > 0 else metric.low

    charts = []
    for number, finding in enumerate(findings):
        key = finding.dimension.key
        scale = _Scale.of(finding.dimension, selection.by_value)
        axes = (metric, scale.axis) if scale.rows else (scale.axis, metric)
        chart = Chart(f"effect-{number}", *axes, width=SMALL_WIDTH, height=150 if scale.rows else 220)
        if finding.good_range and finding.importance.matters:
            chart.band(finding.good_range, (metric.low, metric.high), BAND)
        for dot in dots:
            if key in dot.trial.point:
                place = scale.place(dot.trial.point[key], dot.spreads[0])
                value = worst if dot.trial.status.is_failed or dot.trial.best_value is None else dot.trial.best_value
                across, up = (value, place) if scale.rows else (place, value)
                chart.pinned_dot(across, up, dot.style, dot.tooltip(key))
        charts.append(chart.svg())
    return charts


def leading_pair(selection: Selection, findings: Sequence[Finding]) -> tuple[Finding, Finding] | None:
    """The two that matter most, of those that trials have together and that do not switch each other on."""
    for first, second in combinations(findings, 2):
        keys = {first.dimension.key, second.dimension.key}
        is_condition = any(keys & each.dimension.when.keys() for each in (first, second))
        if not is_condition and sum(keys <= trial.point.keys() for trial in selection.by_value) > 2:
            return first, second
    return None


def pair(selection: Selection, first: Finding, second: Finding) -> Markup:
    """Names read best on the upright axis, so it gets the longer ones."""

    def longest_name(finding: Finding) -> int:
        return max(map(len, _Scale.of(finding.dimension, selection.by_value).axis.names), default=0)

    level, upright = sorted((first, second), key=longest_name)
    x = _Scale.of(level.dimension, selection.by_value, upright=False)
    y = _Scale.of(upright.dimension, selection.by_value)
    keys = x.dimension.key, y.dimension.key
    chart = Chart("pair", x.axis, y.axis, height=300)
    for dot in _dots(selection, MOST_DOTS):
        point = dot.trial.point
        if all(key in point for key in keys):
            across, up = x.place(point[keys[0]], dot.spreads[0]), y.place(point[keys[1]], dot.spreads[1])
            chart.pinned_dot(across, up, dot.style, dot.tooltip(*keys))
    return chart.svg()


def changed_ranges(state: SweepState, selection: Selection, dimensions: Sequence[Dimension]) -> list[Markup]:
    """Each trial's value in the order of trying, over what the space allowed at the time."""
    numbers = {trial.name: number for number, trial in enumerate(state.searched_trials, 1)}
    periods = list(pairwise([*state.spaces, max(len(numbers), max(state.spaces, default=0) + 1)]))
    spaces = [{each.key: each.distribution for each in space_of(sweep).dimensions} for sweep in state.spaces.values()]
    changed = [each for each in dimensions if any(space.get(each.key) != spaces[0].get(each.key) for space in spaces)]
    dots = _dots(selection, MOST_DOTS // 2) if changed else []

    charts = []
    for number, dimension in enumerate(changed[:_MOST_CHANGED]):
        key = dimension.key
        scale = _Scale.of(dimension, selection.by_value)
        x = Axis.around("trial, in the order of starting", (0.5, periods[-1][1] + 0.5), log=False, integer=True)
        chart = Chart(f"change-{number}", x, scale.axis, width=SMALL_WIDTH, height=150 if scale.rows else 220)
        for (before, last), space in zip(periods, spaces, strict=True):
            allowed = space.get(key)
            across = (before + 0.5, last + 0.5)
            if isinstance(allowed, Choice):
                half = 0.22 if scale.rows else 0.0
                for place in filter(math.isfinite, map(scale.place, allowed.values[:50])):
                    chart.band(across, (place - half, place + half), BAND)
            elif allowed and not scale.rows:
                chart.band(across, (max(allowed.low, scale.axis.low), min(allowed.high, scale.axis.high)), BAND)
        for dot in dots:
            if key in dot.trial.point:
                chart.pinned_dot(
                    numbers[dot.trial.name], scale.place(dot.trial.point[key]), dot.style, dot.tooltip(key)
                )
        charts.append(chart.svg())
    return charts
