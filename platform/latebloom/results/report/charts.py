"""The report's charts. Each draws a bounded number of marks, however large the sweep."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import TypeVar

from markupsafe import Markup

from latebloom.config.space import Choice, Dimension
from latebloom.results.formatting import format_value
from latebloom.results.importance import position
from latebloom.results.report.svg import Axis, Chart, Pair, drawable
from latebloom.results.selection import Selection
from latebloom.storage.events import TrialPaused
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.status import TrialStatus

LEADERS = 5  # the stylesheet has a colour for each
_OTHER_CURVES, _DOTS, _CURVE_METRICS = 120, 400, 3
_LOG_EPOCHS = 300
_SMALL = 290, 220
Item = TypeVar("Item")


def _thinned(items: Sequence[Item], most: int) -> list[Item]:
    """The first and last, and ever fewer in between, as suits a log axis or a ranking."""
    if len(items) <= most:
        return list(items)
    last, half = len(items) - 1, most // 2
    early = (round(len(items) ** (n / half)) - 1 for n in range(half))
    return [items[place] for place in sorted({*early, *(n * last // half for n in range(half + 1))})]


def leaders(selection: Selection) -> list[TrialState]:
    return [trial for trial in selection.ranking[:LEADERS] if trial.evaluations]


def standings(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> Markup | None:
    """The finalists' seeds and intervals or, without them, the leaders' single values; then the baselines."""
    places = {trial.name: place for place, trial in enumerate(leaders(selection))}
    rows: list[tuple[str, str, float, list[float], list[float]]] = []  # name, style, value, seeds, interval
    for finalist in selection.finalists[:12]:
        if seeds := [value for value in finalist.values if value is not None]:
            span = [finalist.interval.low, finalist.interval.high] if finalist.interval else []
            rows.append((finalist.trial, f"c{places.get(finalist.trial, '')}", sum(seeds) / len(seeds), seeds, span))
    for trial in () if rows else selection.ranking[:8]:
        if trial.usable and trial.best_value is not None:
            rows.append((trial.name, f"c{places.get(trial.name, '')}", trial.best_value, [], []))
    rows += [(f"baseline {name}", "baseline", value, [], []) for name, value in list(baselines.items())[:8]]
    if len(rows) < 2 and not selection.finalists:
        return None
    title = f"{state.metric}, {'lower' if state.sign > 0 else 'higher'} is better"
    x = Axis.around(title, (value for _, _, own, seeds, span in rows for value in (own, *seeds, *span)))
    chart = Chart(x, Axis.of_names("", [row[0] for row in rows[::-1]]), height=56 + 26 * len(rows))
    for place, (name, style, value, seeds, span) in enumerate(rows[::-1]):
        chart.line([(end, place) for end in span], f"interval {style}")
        for seed in seeds:
            chart.dot(seed, place, f"hollow {style}", 3, f"one seed: {format_value(seed)}")
        chart.dot(value, place, style, 5, f"{name}: {format_value(value)}")
    return chart.svg()


def curves(state: SweepState, selection: Selection, baselines: Mapping[str, float]) -> list[Markup]:
    """Validation beside the whole training set, the sweep's metric first."""
    first = leaders(selection)
    others = _thinned([trial for trial in selection.ranking[LEADERS:] if trial.evaluations], _OTHER_CURVES)
    reported = list(dict.fromkeys(name for trial in first for e in trial.evaluations[:2] for name in e.metrics))
    phase, _, own = state.metric.partition("/")
    names = [own] if phase in ("val", "full_train", "train") else []
    names += [name[4:] for name in reported if name.startswith("val/")]
    metrics = []
    for name in list(dict.fromkeys(names))[:_CURVE_METRICS]:
        metrics += [f"val/{name}", f"full_train/{name}" if f"full_train/{name}" in reported else f"train/{name}"]
    metrics = metrics if state.metric in metrics else [state.metric, *metrics]
    return [
        _curve(metric, first, others, baselines if metric == state.metric else {})
        for metric in metrics
        if metric in reported
    ]


def _points(trial: TrialState, metric: str, most: int) -> list[Pair]:
    return [(e.epoch, e.metrics[metric]) for e in _thinned(trial.evaluations, most) if metric in e.metrics]


def _pauses(trial: TrialState, metric: str) -> list[Pair]:
    times = [evaluation.time for evaluation in trial.evaluations]
    places = {bisect_right(times, event.time) - 1 for event in trial.log if isinstance(event, TrialPaused)}
    paused = (trial.evaluations[place] for place in sorted(places - {-1}))
    return [(evaluation.epoch, evaluation.metrics.get(metric, math.nan)) for evaluation in paused]


def _bulk(values: Sequence[float]) -> list[float]:
    """Without the outliers, so that one trial that blows up does not flatten the rest."""
    ordered = sorted(value for value in values if drawable(value))
    if len(ordered) < 4:
        return ordered
    low, high = ordered[len(ordered) // 10], ordered[-1 - max(len(ordered) // 10, 1)]
    return [value for value in ordered if low - 3 * (high - low) <= value <= high + 3 * (high - low)]


def _curve(metric: str, first: list[TrialState], others: list[TrialState], baselines: Mapping[str, float]) -> Markup:
    bright, faint = [_points(trial, metric, 400) for trial in first], [_points(trial, metric, 48) for trial in others]
    epochs = [epoch for curve in (*bright, *faint) for epoch, _ in curve]
    lead = [value for _, value in bright[0]]
    rest = _bulk([value for curve in (*bright, *faint) for _, value in curve])
    x = Axis.around("epoch", epochs, log=max(epochs, default=0) >= _LOG_EPOCHS, whole=True)
    bounded = all(0 <= value <= 1 for value in lead) and "loss" not in metric  # an accuracy, or the like
    chart = Chart(x, Axis.around(metric, [*lead, *rest, *baselines.values()], log=False if bounded else None))
    for trial, curve in zip(others, faint, strict=True):
        chart.line(curve, "faint", trial.name)
        for pause in _pauses(trial, metric)[-2:]:
            chart.dot(*pause, "hollow faint", 2)
    for name, value in baselines.items():
        chart.line([(x.low, value), (x.high, value)], "baseline", f"baseline {name}")
    for place, trial in reversed(list(enumerate(first))):
        chart.line(bright[place], f"curve c{place}", trial.name)
        for epoch, value in _thinned(_pauses(trial, metric), 30):
            chart.dot(epoch, value, f"pause hollow c{place}", 3, f"{trial.name} paused at epoch {epoch}")
    return chart.svg()


def effects(state: SweepState, selection: Selection, dimensions: Sequence[Dimension]) -> list[Markup]:
    """Each trial's best value against each searched value."""
    trials = _thinned(selection.ranking, _DOTS)
    values = [trial.best_value for trial in trials if trial.usable and trial.best_value is not None]
    if len(values) < 2:
        return []
    y, charts = Axis.around(f"best {state.metric}", [*values[:LEADERS], *_bulk(values)]), []
    worst, places = y.high if state.sign > 0 else y.low, {t.name: n for n, t in enumerate(leaders(selection))}
    for dimension in dimensions:
        spread, title = dimension.distribution, dimension.key.removeprefix("params.")
        if isinstance(spread, Choice):
            chart = Chart(Axis.of_names(title, [str(value) for value in spread.values]), y, *_SMALL)
        else:
            chart = Chart(Axis.around(title, (spread.low, spread.high), spread.log, spread.integer), y, *_SMALL)
        for number, trial in reversed(list(enumerate(trials))):
            if dimension.key not in trial.point or not (trial.usable or trial.status.is_failed):
                continue
            x = value = trial.point[dimension.key]
            if isinstance(spread, Choice):
                x = position(dimension, value) + 0.4 * ((0.5 + number * 0.618) % 1 - 0.5)  # so that equal ones show
            if trial.usable and trial.best_value is not None:
                short = "hollow " * (not trial.status.is_finished or trial.status is TrialStatus.PRUNED)
                tip = f"{trial.name}: {format_value(value)}, {format_value(trial.best_value)}"
                style = f"{short}c{places.get(trial.name, '')}"
                chart.dot(x, trial.best_value, style, 5 if trial is selection.winner else 3.2, tip, pinned=True)
            else:
                chart.dot(x, worst, "failed", 3.2, f"{trial.name}: {trial.reason}", pinned=True)
        charts.append(chart.svg())
    return charts


def progress(state: SweepState) -> Markup | None:
    """The best value so far against the time that workers had spent on the search."""
    evaluations = [(e, t) for t in state.trials.values() if not t.rerun_of for e in t.evaluations]
    spent, best, records = 0.0, math.inf, []
    for evaluation, trial in sorted(evaluations, key=lambda pair: pair[0].time):
        spent += evaluation.seconds * state.sweep["resources"]["workers"]
        value = evaluation.metrics.get(state.metric)
        if trial.usable and drawable(value) and state.sign * value < best:
            best = state.sign * value
            records.append((spent, value, trial.name))
    if not records:
        return None
    unit, name = (3600, "hours") if spent > 7200 else (60, "minutes") if spent > 180 else (1, "seconds")
    records = [(seconds / unit, value, trial) for seconds, value, trial in _thinned(records, _DOTS)]
    early = records[len(records) // 2][0] < 0.03 * spent / unit  # Most gains would be squeezed against the axis.
    x = Axis.around(f"worker-{name}", (records[0][0] if early else 0, spent / unit))
    chart = Chart(x, Axis.around(f"best {state.metric} so far", (value for _, value, _ in records)))
    ends = [*(at for at, _, _ in records[1:]), spent / unit]
    steps = [(at, value) for (start, value, _), end in zip(records, ends, strict=True) for at in (start, end)]
    chart.line(steps, "curve c0")
    for (at, value, leader), before in zip(records, ["", *(each for _, _, each in records)], strict=False):
        if leader != before:
            chart.dot(at, value, "c0", 3, f"{leader} takes the lead with {format_value(value)}")
    return chart.svg()
