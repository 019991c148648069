"""What the smaller steps of a ladder say of a larger model: the values to train it with, and the result to expect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from latebloom.config.space import Choice, Dimension, Point, Range, Space
from latebloom.config.space_changes import is_number
from latebloom.errors import InputError
from latebloom.results.formatting import format_value, short_key
from latebloom.results.ladder import StageResult
from latebloom.samplers.positions import can_stand_for, nearest_value
from latebloom.scaling.ladder_runs import ladder_runs
from latebloom.scaling.ladder_source import units_of
from latebloom.scaling.line_law import MIN_POINTS, forecast_metric
from latebloom.scaling.transfer import Estimate, Prediction, TransferLaw, fit_transfer
from latebloom.storage.ladder import LadderRecord, MetricForecast, Setting, Stage
from latebloom.storage.store import Store

_FEWEST_ORDERED_CHOICES = 3
_LOG_SPAN = 4  # Listed numbers that span such a factor are taken to lie on a log scale.


@dataclass(frozen=True)
class Predicted:
    settings: dict[str, Setting]
    warnings: list[str]
    law: TransferLaw | None = None
    prediction: Prediction | None = None


def predict_settings(
    root: Store, record: LadderRecord, smaller: Sequence[StageResult], stage: Stage, space: Space
) -> Predicted:
    """Numbers follow the transfer law. Anything else, and what the law withholds, is the nearest step's best."""
    searched = [step for step in smaller if step.winner]
    best = _best_values(searched, space)
    switches = {key for dimension in space.dimensions for key in dimension.when}
    numbers = [
        each.key for each in space.dimensions if each.key in best and each.key not in switches and number_range(each)
    ]
    why = "it is no number that could follow a law"
    settings = {key: Setting(value=value, reused=why) for key, value in best.items()}
    if not numbers:
        return Predicted(settings, [])
    # The best rate for SGD says little about Adam's.
    alike = {key: value for key, value in best.items() if key not in numbers and not key.endswith("seed")}
    try:
        if stage.size is None or stage.data is None:
            raise InputError("the steps' sizes are unknown")
        runs = ladder_runs(root, [step.stage for step in searched], numbers, alike, units_of(record))
        runs = replace(
            runs,
            params={short_key(key): values for key, values in runs.params.items()},
            linear=frozenset(map(short_key, runs.linear)),
        )
        law = fit_transfer(runs, shows_exponents=False)
        prediction = law.predict(stage.size, stage.data)
    except InputError as error:
        return Predicted(settings | {key: Setting(value=best[key], reused=str(error)) for key in numbers}, [])
    for key, estimate in zip(numbers, prediction.params.values(), strict=True):
        settings[key] = _setting(estimate)
    return Predicted(settings, [*law.warnings, *prediction.warnings], law, prediction)


def _best_values(steps: Sequence[StageResult], space: Space) -> Point:
    """Each from the largest step that searched it. A key that no winner has takes the middle of its range."""
    found: Point = {}
    for step in steps:
        found |= step.winner.point if step.winner else {}
    possible = {
        each.key: found[each.key]
        for each in space.dimensions
        if each.key in found and can_stand_for(each.distribution, found[each.key])
    }
    return space.middle(possible)


def _setting(estimate: Estimate) -> Setting:
    if estimate.value is None:
        return Setting(value=estimate.nearest, reused=estimate.withheld)
    return Setting(value=estimate.value, low=estimate.low, high=estimate.high)


def number_range(dimension: Dimension) -> Range | None:
    """The span of a key whose values are amounts, on their own scale."""
    distribution = dimension.distribution
    if dimension.key.endswith("seed"):
        return None
    if isinstance(distribution, Range):
        return Range(distribution.low, distribution.high, distribution.log) if distribution.count != 1 else None
    values = distribution.values
    if not all(is_number(value) and math.isfinite(value) for value in values):
        return None
    if len(set(values)) < _FEWEST_ORDERED_CHOICES:
        return None
    return Range(min(values), max(values), log=min(values) > 0 and max(values) >= _LOG_SPAN * min(values))


def rounded(value: float, spread: Range | None = None) -> float:
    """To three digits or, in a linear range, to about a thousandth of it."""
    if spread is None or spread.log:
        return float(f"{value:.3g}")
    return round(float(value), 3 - math.floor(math.log10(spread.high - spread.low)))


def trainable_value(dimension: Dimension, value: object, may_leave_range: bool) -> tuple[object, str | None]:
    """A value that the key can take, and a warning if that is not the predicted one or was never searched.

    Only a rate or the like, which is any number on a log scale, may leave its range or lie between a grid's values.
    """
    distribution = dimension.distribution
    spread = number_range(dimension)
    if spread is None or not isinstance(value, int | float):
        return (nearest_value(distribution, value) if can_stand_for(distribution, value) else value), None
    if isinstance(distribution, Choice):
        is_any_number = spread.log and not all(float(listed).is_integer() for listed in distribution.values)
    else:
        is_any_number = spread.log and distribution.count is None
    wanted = rounded(value, spread)
    is_free = may_leave_range and is_any_number and not spread.high < 1 <= wanted  # It may be a probability.
    taken = wanted if is_free else nearest_value(distribution, wanted)
    if rounded(spread.low, spread) <= wanted <= rounded(spread.high, spread):
        return taken, None
    name = short_key(dimension.key)
    beyond = f"{name} is predicted at {format_value(wanted)}, outside its range of {spread.low:g} to {spread.high:g}"
    if is_free:
        return taken, f"{beyond}. It is used all the same; to prevent that, set {name} in ladder.target."
    return taken, f"{beyond}, so {format_value(taken)} is used. Widen the range if the task allows."


def forecast_result(steps: Sequence[StageResult], target: Stage) -> tuple[MetricForecast | None, list[str]]:
    """The target's best value, from those of the steps' winners."""
    known = [(step.stage, step.best_value) for step in steps if step.best_value is not None]
    if target.size is None or target.data is None:
        return None, []
    if len(known) < MIN_POINTS:
        return None, [f"The target's result is not forecast, as that takes at least {MIN_POINTS} steps."]
    state = steps[0].state
    try:
        forecast = forecast_metric(
            [stage.size or math.nan for stage, _ in known],
            [stage.data or math.nan for stage, _ in known],
            [value for _, value in known],
            bool(state and state.sign < 0),
            target.size,
            target.data,
        )
    except InputError as error:
        return None, [f"The target's result is not forecast: {error}"]
    warnings = [f"The forecast: {warning}" for warning in forecast.warnings]
    return MetricForecast(value=forecast.value, low=forecast.low, high=forecast.high), warnings
