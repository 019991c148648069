"""What the smaller steps of a ladder say of a larger model: the values to train it with, and the result to expect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from latebloom.config.space import Choice, Dimension, Point, Range, Space
from latebloom.config.space_changes import is_number, space_of
from latebloom.config.values import likeness
from latebloom.errors import InputError
from latebloom.results.formatting import format_value, short_key
from latebloom.results.ladder import StageResult
from latebloom.samplers.positions import can_stand_for, nearest_value
from latebloom.scaling.ladder_runs import ladder_runs
from latebloom.scaling.ladder_source import units_of
from latebloom.scaling.line_law import MIN_POINTS, forecast_metric
from latebloom.scaling.transfer import Estimate, Prediction, TransferLaw, fit_transfer
from latebloom.scaling.transfer_fit import WIDEST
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
    """Numbers follow the transfer law. Anything else, and what the law withholds, is the nearest step's best.

    A key that the smaller steps searched and `stage` fixes is fitted with the rest, as it moved their losses.
    """
    searched = [step for step in smaller if step.winner]
    dimensions = _dimensions(searched, space)
    switches = {key for dimension in dimensions for key in dimension.when}
    amounts = [each.key for each in dimensions if each.key not in switches and number_range(each)]
    closed = {each.key for each in dimensions} - {each.key for each in space.dimensions}
    fixed = {key: value for key, value in stage.values.items() if key in closed}
    kinds = {key: value for key, value in fixed.items() if key not in amounts}
    found = _best_values(searched, kinds)
    best = space.middle(_possible(found, space))
    why = "it is no number that could follow a law"
    settings = {key: Setting(value=value, reused=why) for key, value in best.items()}
    numbers = [key for key in amounts if key in best]
    if not numbers:
        return Predicted(settings, [])
    # The best rate for SGD says little about Adam's.
    alike = {key: value for key, value in best.items() if key not in numbers and not key.endswith("seed")} | kinds
    fitted = [*numbers, *(key for key in amounts if key in fixed and key in found)]
    try:
        law, prediction = _fit(root, record, searched, stage, fitted, alike)
    except InputError as error:
        settings |= {key: Setting(value=best[key], reused=str(error)) for key in numbers}
        return Predicted(settings, [_reuse_warning(key, settings[key]) for key in numbers])
    warnings = [*law.warnings, *prediction.warnings]
    for key, estimate in zip(fitted, prediction.params.values(), strict=True):
        if key in fixed:
            warnings += _fixed_warnings(key, fixed[key], estimate)
        else:
            settings[key] = _setting(estimate)
            warnings += _doubts(key, settings[key], is_linear=short_key(key) in law.runs.linear)
    return Predicted(settings, warnings, law, prediction)


def _fit(
    root: Store, record: LadderRecord, steps: Sequence[StageResult], stage: Stage, keys: list[str], alike: Point
) -> tuple[TransferLaw, Prediction]:
    if stage.size is None or stage.data is None:
        raise InputError("the steps' sizes are unknown")
    runs = ladder_runs(root, [step.stage for step in steps], keys, alike, units_of(record))
    runs = replace(
        runs,
        params={short_key(key): values for key, values in runs.params.items()},
        linear=frozenset(map(short_key, runs.linear)),
    )
    law = fit_transfer(runs, is_for_ladder=True)
    return law, law.predict(stage.size, stage.data)


def _dimensions(steps: Sequence[StageResult], space: Space) -> list[Dimension]:
    """Those of `space`, and the others that the steps searched."""
    spaces = [*(space_of(step.state.sweep) for step in steps if step.state), space]
    return list({each.key: each for one in spaces for each in one.dimensions}.values())


def _best_values(steps: Sequence[StageResult], kinds: Point) -> Point:
    """Each from the largest step that searched it, and from its best trial among those of these `kinds`."""
    found: Point = {}
    for step in steps:
        for trial in step.selection.ranking if step.selection else ():
            if trial.usable and all(
                likeness(trial.point.get(key, kind)) == likeness(kind) for key, kind in kinds.items()
            ):
                found |= trial.point
                break
    return found


def _possible(point: Point, space: Space) -> Point:
    return {
        each.key: point[each.key]
        for each in space.dimensions
        if each.key in point and can_stand_for(each.distribution, point[each.key])
    }


def _setting(estimate: Estimate) -> Setting:
    if estimate.value is None:
        return Setting(value=estimate.nearest, reused=estimate.withheld)
    return Setting(value=estimate.value, low=estimate.low, high=estimate.high)


def _doubts(key: str, setting: Setting, is_linear: bool) -> list[str]:
    if setting.low is None or setting.high is None:
        return [_reuse_warning(key, setting)]
    if is_linear or setting.high <= WIDEST * setting.low:
        return []
    return [
        f"The predicted {short_key(key)} is little more than a guess: the best could be anywhere from "
        f"{setting.low:.2g} to {setting.high:.2g}. Add a step nearer to the target, or raise search.trials."
    ]


def _reuse_warning(key: str, setting: Setting) -> str:
    why = str(setting.reused).rstrip(".")
    return f"The nearest step's best {short_key(key)} is reused, which may not suit a larger model, because {why}."


def _fixed_warnings(key: str, value: object, estimate: Estimate) -> list[str]:
    if estimate.low is None or estimate.high is None or not isinstance(value, int | float):
        return []
    if estimate.low <= value <= estimate.high:
        return []
    return [
        f"You set {short_key(key)} to {format_value(value)}, while the other values are predicted for its best, which "
        f"is about {estimate.value:.3g}. If they depend on it, set it in the steps too."
    ]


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
