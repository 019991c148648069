"""What the report's charts show. Each has a bounded number of marks, however large the sweep."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from markupsafe import Markup

from latebloom.config.best import Best
from latebloom.config.space import Choice, Dimension
from latebloom.config.space_changes import is_number
from latebloom.results.formatting import format_value
from latebloom.results.front import values_at_best
from latebloom.results.members import member_interval, member_values
from latebloom.results.report.axis import Axis, drawable
from latebloom.results.report.drawing import INK, Chart, DotStyle, LineStyle, Point
from latebloom.results.selection import Selection
from latebloom.storage.events import TrialPaused
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

LEADER_COLOURS = ("#0a62b5", "#e08a00", "#009e73", "#c565a0", "#56b4e9")  # by rank
FAINT = "#c2c9d3"  # the curves of the other trials
_GREY = "#7d8898"  # their dots
_RED = "#d01c1c"

_LEADERS = len(LEADER_COLOURS)
_MOST_FINALISTS = 12
_MOST_SINGLE_VALUES = 8
_MOST_BASELINES = 8
_MOST_CURVE_METRICS = 3
_MOST_OTHER_CURVES = 120
_MOST_LEADER_POINTS = 400
_MOST_OTHER_POINTS = 40
_MOST_LEADER_PAUSES = 30
_MOST_DOTS = 400  # in one chart
_MOST_PARAMETER_DOTS = 2000  # in all the parameters' charts together
_LOG_EPOCHS = 300  # From this many on, epochs get a log axis.

Item = TypeVar("Item")


@dataclass(frozen=True)
class _Row:
    """One line of the comparison."""

    name: str
    colour: str
    value: float
    seeds: Sequence[float] = ()
    interval: Sequence[float] = ()  # its two ends, if there is one


@dataclass(frozen=True)
class _NewBest:
    seconds: float  # that workers had spent by then
    value: float
    trial: str


def leaders(selection: Selection) -> list[TrialState]:
    """The trials that have a colour of their own."""
    return [trial for trial in selection.ranking[:_LEADERS] if trial.evaluations]


def leader_colours(selection: Selection) -> dict[str, str]:
    """By the trial's name."""
    return {trial.name: colour for trial, colour in zip(leaders(selection), LEADER_COLOURS, strict=False)}


def comparison(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> Markup | None:
    """The finalists' seeds and intervals or, without them, the leaders' single values; then the baselines."""
    rows = _finalist_rows(selection) or _searched_rows(state, selection)
    for name, value in list(baselines.items())[:_MOST_BASELINES]:
        rows.append(_Row(f"baseline {name}", INK, value))
    if not rows or (len(rows) == 1 and not selection.finalists):
        return None
    rows.reverse()  # Positions count upwards.

    title = f"{state.metric}, {'lower' if state.sign > 0 else 'higher'} is better"
    x = Axis.around(title, (value for row in rows for value in (row.value, *row.seeds, *row.interval)))
    y = Axis.of_names("", [row.name for row in rows])
    chart = Chart("comparison", x, y, height=56 + 26 * len(rows))
    for place, row in enumerate(rows):
        chart.line([(end, place) for end in row.interval], LineStyle("interval", row.colour, width=2))
        for seed in row.seeds:
            chart.dot(seed, place, DotStyle("seed", row.colour, 3, hollow=True), f"one seed: {format_value(seed)}")
        chart.dot(row.value, place, DotStyle("value", row.colour, 5), f"{row.name}: {format_value(row.value)}")
    return chart.svg()


def _finalist_rows(selection: Selection) -> list[_Row]:
    colours = leader_colours(selection)
    rows = []
    for finalist in selection.finalists[:_MOST_FINALISTS]:
        seeds = [value for value in finalist.values if value is not None]
        if not seeds:
            continue
        interval = [finalist.interval.low, finalist.interval.high] if finalist.interval else []
        rows.append(_Row(finalist.trial, colours.get(finalist.trial, _GREY), sum(seeds) / len(seeds), seeds, interval))
    return rows


def _searched_rows(state: SweepState, selection: Selection) -> list[_Row]:
    colours = leader_colours(selection)
    rows = []
    for trial in selection.ranking[:_MOST_SINGLE_VALUES]:
        if trial.usable and trial.best_value is not None:
            interval = member_interval(state, trial)
            ends = [interval.low, interval.high] if interval else []
            colour = colours.get(trial.name, _GREY)
            rows.append(_Row(trial.name, colour, trial.best_value, member_values(state, trial), ends))
    return rows


def fronts(state: SweepState, selection: Selection) -> list[Markup]:
    """The metric against each other objective."""
    on_front = _thinned([each.trial for each in selection.front], _MOST_DOTS)
    names = {each.trial.name for each in selection.front}
    behind = _thinned([trial for trial in selection.ranking if trial.usable and trial.name not in names], _MOST_DOTS)
    values = {trial.name: values_at_best(trial) for trial in [*on_front, *behind]} if on_front else {}
    charts = []
    for number, other in enumerate(state.goal.others if on_front else ()):
        points = {name: (metrics[other], metrics[state.metric]) for name, metrics in values.items()}
        line = [points[trial.name] for trial in on_front]
        x = Axis.around(other, (x for x, _ in points.values()))
        y = Axis.around(state.metric, [*(y for _, y in line), *_without_outliers([y for _, y in points.values()])])
        chart = Chart(f"front-{number}", x, y)
        if len(state.goal.others) == 1:
            chart.line(line, LineStyle("curve", FAINT, width=1.6))
        for trials, role, colour, radius in ((behind, "trial", _GREY, 3.2), (on_front, "front", LEADER_COLOURS[0], 5)):
            for trial in trials:
                style = DotStyle(role, colour, radius, hollow=_was_cut_short(trial))
                across, up = points[trial.name]
                chart.pinned_dot(across, up, style, f"{trial.name}: {format_value(across)}, {format_value(up)}")
        charts.append(chart.svg())
    return charts


def _was_cut_short(trial: TrialState) -> bool:
    return not trial.status.is_finished or trial.status is TrialStatus.PRUNED


def curves(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> list[Markup]:
    """Validation beside the whole training set, the sweep's metric first."""
    leading = leaders(selection)
    others = _thinned([trial for trial in selection.ranking[_LEADERS:] if trial.evaluations], _MOST_OTHER_CURVES)
    return [
        _curve_chart(f"curves-{number}", metric, leading, others, baselines if metric == state.metric else {})
        for number, metric in enumerate(_curve_metrics(state, leading))
    ]


def _curve_metrics(state: SweepState, leading: list[TrialState]) -> list[str]:
    reported = [name for trial in leading for evaluation in trial.evaluations[:2] for name in evaluation.metrics]
    phase, _, own_name = state.metric.partition("/")
    names = [own_name] if phase in ("val", "full_train", "train") else []
    names += [metric.removeprefix("val/") for metric in reported if metric.startswith("val/")]

    metrics = []
    for name in list(dict.fromkeys(names))[:_MOST_CURVE_METRICS]:
        training_phase = "full_train" if f"full_train/{name}" in reported else "train"
        metrics += [f"val/{name}", f"{training_phase}/{name}"]
    if state.metric not in metrics:
        metrics.insert(0, state.metric)
    return [metric for metric in metrics if metric in reported]


def _curve_chart(
    name: str, metric: str, leading: list[TrialState], others: list[TrialState], baselines: Mapping[str, float]
) -> Markup:
    points = {trial.name: _curve(trial, metric, _MOST_LEADER_POINTS) for trial in leading}
    points |= {trial.name: _curve(trial, metric, _MOST_OTHER_POINTS) for trial in others}
    epochs = [epoch for curve in points.values() for epoch, _ in curve]
    values = [value for curve in points.values() for _, value in curve]
    winner_values = [value for _, value in points[leading[0].name]]
    is_like_accuracy = "loss" not in metric and all(0 <= value <= 1 for value in winner_values)

    x = Axis.around("epoch", epochs, log=max(epochs, default=0) >= _LOG_EPOCHS, integer=True)
    in_view = [*winner_values, *_without_outliers(values), *baselines.values()]
    y = Axis.around(metric, in_view, log=False if is_like_accuracy else None)
    chart = Chart(name, x, y)

    for trial in others:
        chart.line(points[trial.name], LineStyle("other", FAINT), trial.name)
        for epoch, value in _pauses(trial, metric)[-2:]:
            chart.dot(epoch, value, DotStyle("pause", FAINT, 2, hollow=True))
    for baseline, value in baselines.items():
        style = LineStyle("baseline", INK, width=1.3, dashed=True)
        chart.line([(x.low, value), (x.high, value)], style, f"baseline {baseline}")
    for place, trial in reversed(list(enumerate(leading))):  # The winner is drawn last, on top.
        colour = LEADER_COLOURS[place]
        chart.line(points[trial.name], LineStyle("curve", colour, width=2.6 if place == 0 else 1.6), trial.name)
        for epoch, value in _thinned(_pauses(trial, metric), _MOST_LEADER_PAUSES):
            chart.dot(epoch, value, DotStyle("pause", colour, 3, hollow=True), f"{trial.name} paused at epoch {epoch}")
    return chart.svg()


def _curve(trial: TrialState, metric: str, most: int) -> list[Point]:
    evaluations = _thinned(trial.evaluations, most)
    return [(each.epoch, each.metrics[metric]) for each in evaluations if metric in each.metrics]


def _pauses(trial: TrialState, metric: str) -> list[Point]:
    """The last evaluation before each pause."""
    times = [evaluation.time for evaluation in trial.evaluations]
    counts = {bisect_right(times, event.time) for event in trial.log if isinstance(event, TrialPaused)}
    evaluations = [trial.evaluations[count - 1] for count in sorted(counts) if count > 0]
    return [(evaluation.epoch, evaluation.metrics.get(metric, math.nan)) for evaluation in evaluations]


def effects(state: SweepState, selection: Selection, dimensions: Sequence[Dimension]) -> list[Markup]:
    """Each trial's best value against each searched value."""
    if not dimensions:
        return []
    trials = _thinned(selection.ranking, min(_MOST_DOTS, _MOST_PARAMETER_DOTS // len(dimensions)))
    values = [trial.best_value for trial in trials if trial.usable and trial.best_value is not None]
    if len(values) < 2:
        return []
    y = Axis.around(f"best {state.metric}", [*values[:_LEADERS], *_without_outliers(values)])
    worst = y.high if state.sign > 0 else y.low
    colours = leader_colours(selection)

    charts = []
    for number, dimension in enumerate(dimensions):
        chart = Chart(f"effect-{number}", _dimension_axis(dimension, trials), y, width=290, height=220)
        for place, trial in reversed(list(enumerate(trials))):  # The winner is drawn last, on top.
            if dimension.key not in trial.point:
                continue
            x = _dimension_position(dimension, trial, place)
            if trial.status.is_failed:
                chart.pinned_dot(x, worst, DotStyle("failed", _RED, 3.2), f"{trial.name}: {trial.status_label}")
            elif trial.best_value is not None:
                radius = 5 if trial is selection.winner else 3.2
                style = DotStyle("trial", colours.get(trial.name, _GREY), radius, hollow=_was_cut_short(trial))
                tooltip = f"{trial.name}: {format_value(trial.point[dimension.key])}, {format_value(trial.best_value)}"
                chart.pinned_dot(x, trial.best_value, style, tooltip)
        charts.append(chart.svg())
    return charts


def _dimension_axis(dimension: Dimension, trials: Sequence[TrialState]) -> Axis:
    title = dimension.key.removeprefix("params.")
    distribution = dimension.distribution
    if isinstance(distribution, Choice):
        return Axis.of_names(title, [str(value) for value in distribution.values])
    if distribution.is_bounded:
        shown = [distribution.low, distribution.high]
    else:
        tried = (trial.point[dimension.key] for trial in trials if dimension.key in trial.point)
        shown = [distribution.at(0.05), distribution.at(0.95), *filter(is_number, tried)]
    return Axis.around(title, shown, distribution.log, distribution.integer)


def _dimension_position(dimension: Dimension, trial: TrialState, place: int) -> float:
    value = trial.point[dimension.key]
    if not isinstance(dimension.distribution, Choice):
        return value if is_number(value) else math.nan
    # Steps of the golden ratio spread the trials that made the same choice, so that each shows.
    offset = (0.5 + place * 0.618) % 1 - 0.5
    position = dimension.distribution.position(value)
    return math.nan if position is None else position + 0.4 * offset


def progress(state: SweepState) -> Markup | None:
    """The best value so far against the time that workers had spent on the search."""
    new_bests = _thinned(_new_bests(state), _MOST_DOTS)
    if not new_bests:
        return None
    unit_name, unit_seconds = _time_unit(state.worker_seconds)
    times = [new_best.seconds / unit_seconds for new_best in new_bests]
    end = state.worker_seconds / unit_seconds
    # Leaving out 0 allows a log axis, without which early gains would be squeezed against the edge.
    gains_came_early = times[len(times) // 2] < 0.03 * end
    x = Axis.around(f"worker-{unit_name}", (times[0] if gains_came_early else 0, end))
    y = Axis.around(f"best {state.metric} so far", (new_best.value for new_best in new_bests))
    chart = Chart("progress", x, y)

    steps = []
    for new_best, since, until in zip(new_bests, times, [*times[1:], end], strict=True):
        steps += [(since, new_best.value), (until, new_best.value)]
    chart.line(steps, LineStyle("curve", LEADER_COLOURS[0], width=2.6))
    leader = None
    for new_best, time in zip(new_bests, times, strict=True):
        if new_best.trial != leader:
            leader = new_best.trial
            tooltip = f"{leader} takes the lead with {format_value(new_best.value)}"
            chart.dot(time, new_best.value, DotStyle("lead", LEADER_COLOURS[0], 3), tooltip)
    return chart.svg()


def _new_bests(state: SweepState) -> list[_NewBest]:
    """Each evaluation that beat all before it, among the trials that can win."""
    trials = state.searched_trials
    improvements = {(trial.name, each.epoch) for trial in trials if trial.usable for each in trial.improvements}
    evaluations = [evaluation for trial in trials for evaluation in trial.evaluations]
    workers = state.sweep["resources"]["workers"]
    best = Best()
    seconds = 0.0
    new_bests = []
    for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.time):
        seconds += evaluation.seconds * workers
        if (evaluation.trial, evaluation.epoch) not in improvements:
            continue
        value = evaluation.metrics[state.metric]
        if drawable(value) and best.update(state.sign * value, evaluation.epoch):
            new_bests.append(_NewBest(seconds, value, evaluation.trial))
    return new_bests


def _time_unit(seconds: float) -> tuple[str, int]:
    """The name and length of the unit that suits a duration."""
    if seconds > 7200:
        return "hours", 3600
    if seconds > 180:
        return "minutes", 60
    return "seconds", 1


def _thinned(items: Sequence[Item], most: int) -> list[Item]:
    """The first and last, and ever fewer in between, as suits a log axis or a ranking."""
    if len(items) <= most:
        return list(items)
    half = most // 2
    geometric = {round(len(items) ** (step / half)) - 1 for step in range(half)}
    even = {step * (len(items) - 1) // half for step in range(half + 1)}
    return [items[place] for place in sorted(geometric | even)]


def _without_outliers(values: Sequence[float]) -> list[float]:
    """So that one trial that blows up does not flatten the rest."""
    ordered = sorted(value for value in values if drawable(value))
    if len(ordered) < 4:
        return ordered
    tenth = len(ordered) // 10
    low = ordered[tenth]
    high = ordered[-1 - max(tenth, 1)]
    reach = 3 * (high - low)
    return [value for value in ordered if low - reach <= value <= high + reach]
