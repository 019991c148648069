"""The charts that set the best trials side by side: their intervals, their folds, and the front."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from latebloom.results.formatting import format_value, short_key
from latebloom.results.front import values_at_best
from latebloom.results.labels import point_cells
from latebloom.results.members import member_interval, member_values
from latebloom.results.report.axis import Axis
from latebloom.results.report.drawing import INK, Chart, DotStyle, LineStyle
from latebloom.results.report.marks import (
    BLUE,
    FAINT,
    GREY,
    MOST_DOTS,
    leader_colours,
    leaders,
    metric_axis,
    thinned,
    without_outliers,
)
from latebloom.results.selection import Selection
from latebloom.storage.state import SweepState

_MOST_FINALISTS = 12
_MOST_SINGLE_VALUES = 8
_MOST_BASELINES = 8


@dataclass(frozen=True)
class _Row:
    """One line of the comparison."""

    name: str
    colour: str
    value: float
    seeds: Sequence[float] = ()
    interval: Sequence[float] = ()  # its two ends, if there is one


def comparison(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> Markup | None:
    """The finalists' seeds and intervals or, without them, the leaders' single values; then the baselines."""
    rows = _finalist_rows(selection) or _searched_rows(state, selection)
    for name, value in list(baselines.items())[:_MOST_BASELINES]:
        rows.append(_Row(f"baseline {name}", INK, value))
    if not rows or (len(rows) == 1 and not selection.finalists):
        return None
    rows.reverse()  # Positions count upwards.

    title = f"{state.metric}, {'lower' if state.sign > 0 else 'higher'} is better"
    x = metric_axis(
        state, state.metric, title, (value for row in rows for value in (row.value, *row.seeds, *row.interval))
    )
    y = Axis.of_names("", [row.name for row in rows])
    chart = Chart("comparison", x, y)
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
        rows.append(_Row(finalist.trial, colours.get(finalist.trial, GREY), sum(seeds) / len(seeds), seeds, interval))
    return rows


def _searched_rows(state: SweepState, selection: Selection) -> list[_Row]:
    colours = leader_colours(selection)
    rows = []
    for trial in selection.ranking[:_MOST_SINGLE_VALUES]:
        if trial.usable and trial.best_value is not None:
            interval = member_interval(state, trial)
            ends = [interval.low, interval.high] if interval else []
            colour = colours.get(trial.name, GREY)
            rows.append(_Row(trial.name, colour, trial.best_value, member_values(state, trial), ends))
    return rows


def fronts(state: SweepState, selection: Selection) -> list[Markup]:
    """The metric against each other objective."""
    on_front = thinned([each.trial for each in selection.front], MOST_DOTS)
    names = {each.trial.name for each in selection.front}
    behind = thinned([trial for trial in selection.ranking if trial.usable and trial.name not in names], MOST_DOTS)
    values = {trial.name: values_at_best(trial) for trial in [*on_front, *behind]} if on_front else {}
    charts = []
    for number, other in enumerate(state.goal.others if on_front else ()):
        points = {name: (metrics[other], metrics[state.metric]) for name, metrics in values.items()}
        line = [points[trial.name] for trial in on_front]
        x = metric_axis(state, other, other, (x for x, _ in points.values()))
        in_view = [*(y for _, y in line), *without_outliers([y for _, y in points.values()])]
        y = metric_axis(state, state.metric, state.metric, in_view)
        chart = Chart(f"front-{number}", x, y)
        if len(state.goal.others) == 1:
            chart.line(line, LineStyle("curve", FAINT, width=1.6))
        for trials, role, colour, radius in ((behind, "trial", GREY, 3.2), (on_front, "front", BLUE, 5)):
            for trial in trials:
                style = DotStyle(role, colour, radius, hollow=trial.was_cut_short)
                across, up = points[trial.name]
                chart.pinned_dot(across, up, style, f"{trial.name}: {format_value(across)}, {format_value(up)}")
        for trial in on_front[:_MOST_FINALISTS]:
            chart.name(*points[trial.name], trial.name)
        charts.append(chart.svg())
    return charts


def folds(state: SweepState, selection: Selection) -> Markup | None:
    """The leaders on each fold or seed. Lines that do not cross show a lead that holds on every one."""
    trials = [trial for trial in leaders(selection) if trial.usable and len(trial.members) > 1]
    if not trials:
        return None
    first = trials[0]
    keys = [key for key in first.members[0].sampled_point if key not in first.sampled_point]
    names = [", ".join(cells) for cells in point_cells(first.members, keys)]
    values = {trial.name: member_values(state, trial) for trial in trials}
    y = metric_axis(state, state.metric, state.metric, (value for each in values.values() for value in each))
    chart = Chart("folds", Axis.of_names(", ".join(map(short_key, keys)), names), y)
    colours = leader_colours(selection)
    for trial in reversed(trials):  # The winner is drawn last, on top.
        colour = colours[trial.name]
        points = list(enumerate(values[trial.name]))
        chart.line(points, LineStyle("curve", colour, width=2.6 if trial is first else 1.4), trial.name)
        for (place, value), run in zip(points, trial.members, strict=False):
            chart.dot(place, value, DotStyle("run", colour, 3.2), f"{run.name}: {format_value(value)}")
    return chart.svg()
