"""The charts over time: the trials' learning curves, and the best value so far."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from latebloom.config.best import Best
from latebloom.results.formatting import format_value
from latebloom.results.report.axis import Axis, drawable
from latebloom.results.report.drawing import INK, Chart, DotStyle, LineStyle, Point
from latebloom.results.report.marks import (
    BLUE,
    FAINT,
    LEADER_COLOURS,
    LEADERS,
    MOST_DOTS,
    leaders,
    metric_axis,
    thinned,
    without_outliers,
)
from latebloom.results.selection import Selection
from latebloom.storage.events import TrialPaused
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_MOST_CURVE_METRICS = 3
_MOST_OTHER_CURVES = 120
_MOST_LEADER_POINTS = 400
_MOST_OTHER_POINTS = 40
_MOST_LEADER_PAUSES = 30
_LOG_EPOCHS = 300  # From this many on, epochs get a log axis.


@dataclass(frozen=True)
class NewBest:
    seconds: float  # that workers had spent by then
    epochs: int  # likewise
    value: float
    trial: str


def curves(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> list[Markup]:
    """Validation beside the whole training set, the sweep's metric first."""
    leading = leaders(selection)
    values = (each.metrics.get(state.metric, math.nan) for trial in leading for each in trial.evaluations)
    if state.sweep.get("one_result") or all(map(math.isnan, values)):
        return []
    others = thinned([trial for trial in selection.ranking[LEADERS:] if trial.evaluations], _MOST_OTHER_CURVES)
    return [
        _curve_chart(state, f"curves-{number}", metric, leading, others, baselines if metric == state.metric else {})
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
    state: SweepState,
    name: str,
    metric: str,
    leading: list[TrialState],
    others: list[TrialState],
    baselines: Mapping[str, float],
) -> Markup:
    points = {trial.name: _curve(trial, metric, _MOST_LEADER_POINTS) for trial in leading}
    points |= {trial.name: _curve(trial, metric, _MOST_OTHER_POINTS) for trial in others}
    epochs = [epoch for curve in points.values() for epoch, _ in curve]
    values = [value for curve in points.values() for _, value in curve]
    winner_values = [value for _, value in points[leading[0].name]]

    x = Axis.around("epoch", epochs, log=max(epochs, default=0) >= _LOG_EPOCHS, integer=True)
    in_view = [*winner_values, *without_outliers(values), *baselines.values()]
    y = metric_axis(state, metric, metric, in_view)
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
        for epoch, value in thinned(_pauses(trial, metric), _MOST_LEADER_PAUSES):
            chart.dot(epoch, value, DotStyle("pause", colour, 3, hollow=True), f"{trial.name} paused at epoch {epoch}")
    return chart.svg()


def _curve(trial: TrialState, metric: str, most: int) -> list[Point]:
    evaluations = thinned(trial.evaluations, most)
    return [(each.epoch, each.metrics[metric]) for each in evaluations if metric in each.metrics]


def _pauses(trial: TrialState, metric: str) -> list[Point]:
    """The last evaluation before each pause."""
    times = [evaluation.time for evaluation in trial.evaluations]
    counts = {bisect_right(times, event.time) for event in trial.log if isinstance(event, TrialPaused)}
    evaluations = [trial.evaluations[count - 1] for count in sorted(counts) if count > 0]
    return [(evaluation.epoch, evaluation.metrics.get(metric, math.nan)) for evaluation in evaluations]


def progress(state: SweepState) -> Markup | None:
    """The best value so far against the time that workers had spent on the search."""
    new_bests = thinned(find_new_bests(state), MOST_DOTS)
    if not new_bests:
        return None
    unit_name, unit_seconds = time_unit(state.worker_seconds)
    times = [new_best.seconds / unit_seconds for new_best in new_bests]
    end = state.worker_seconds / unit_seconds
    # Leaving out 0 allows a log axis, without which early gains would be squeezed against the edge.
    gains_came_early = times[len(times) // 2] < 0.03 * end
    x = Axis.around(f"{unit_name} of training, on all workers", (times[0] if gains_came_early else 0, end))
    y = metric_axis(state, state.metric, f"best {state.metric} so far", (new_best.value for new_best in new_bests))
    chart = Chart("progress", x, y)

    chart.line(staircase(new_bests, times, end), LineStyle("curve", BLUE, width=2.6))
    leader = None
    for new_best, time in zip(new_bests, times, strict=True):
        if new_best.trial != leader:
            leader = new_best.trial
            tooltip = f"{leader} takes the lead with {format_value(new_best.value)}"
            chart.dot(time, new_best.value, DotStyle("lead", BLUE, 3), tooltip)
    return chart.svg()


def staircase(new_bests: Sequence[NewBest], places: Sequence[float], end: float) -> list[Point]:
    steps = []
    for new_best, since, until in zip(new_bests, places, [*places[1:], end], strict=True):
        steps += [(since, new_best.value), (until, new_best.value)]
    return steps


def find_new_bests(state: SweepState) -> list[NewBest]:
    """Each evaluation that beat all before it, among the trials that can win."""
    trials = state.searched_trials
    improvements = {(trial.name, each.epoch) for trial in trials if trial.usable for each in trial.improvements}
    evaluations = [evaluation for trial in trials for evaluation in trial.evaluations]
    runs = len(trials[0].runs) if trials else 1
    reached: dict[str, int] = {}
    workers = state.sweep["resources"]["workers"]
    best = Best()
    seconds = 0.0
    epochs = 0
    new_bests = []
    for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.time):
        seconds += evaluation.seconds * workers
        epochs += runs * (evaluation.epoch - reached.get(evaluation.trial, 0)) + evaluation.repeated
        reached[evaluation.trial] = evaluation.epoch
        if (evaluation.trial, evaluation.epoch) not in improvements:
            continue
        value = evaluation.metrics[state.metric]
        if drawable(value) and best.update(state.sign * value, evaluation.epoch):
            new_bests.append(NewBest(seconds, epochs, value, evaluation.trial))
    return new_bests


def time_unit(seconds: float) -> tuple[str, int]:
    """The name and length of the unit that suits a duration."""
    if seconds > 7200:
        return "hours", 3600
    if seconds > 180:
        return "minutes", 60
    return "seconds", 1
