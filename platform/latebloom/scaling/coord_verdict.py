"""The coordinate check's rule: from sizes measured at several widths to a pass or a fail. Imports no torch."""

import math
import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

GROWS_ABOVE = 0.25
VANISHES_BELOW = -0.8  # muP itself allows -0.5, for the part of a change that is as yet random
SHRINKS_BELOW = -0.35  # An update that does passes with a warning, and a hidden layer's first output fails.
FITTED_WIDTHS = 3  # the widest, as narrow models are still far from the limit
MODEL_OUTPUT = "(model output)"
ALIGNED = "(aligned)"  # logits' size if each query pointed along its key
HIDDEN = "(hidden)"  # the size at the start of an output that has no reason to shrink
COUNT = "(count)"  # no size, but how many values the output has
FACTOR = "(factor)"  # no size, but a number that the output is multiplied by, or that lies in the layer's weights

# As fractions of the output's size: what rounding alone can do to a float32, and what is clearly more.
_ROUNDING = 2e-7
_MOVED = 1e-5
_CLEAR_MARGIN = 0.1  # between a slope and a threshold
_MOST_SEEDS = 0.75  # the share of them that must each show a clear fault

Kind = Literal["size", "change", "update"]
KINDS: tuple[Kind, ...] = ("size", "change", "update")
Fault = Literal["diverges", "grows", "vanishes"]


class Reading(NamedTuple):
    """What a number is the root mean square of.

    `size` is the layer's output, and `change` its difference from the output before training. `update` is the part
    of that which one of the layer's own matrices makes on the present input.
    """

    layer: str
    kind: Kind
    step: int
    part: str = ""  # the matrix of an update, or one of the four above


@dataclass(frozen=True)
class Trend:
    reading: Reading
    values: list[float]  # at each width
    slope: float  # NaN where a value is not finite

    @property
    def fault(self) -> Fault | None:
        if math.isnan(self.slope):
            return "diverges"
        if self.slope > GROWS_ABOVE:
            return "grows"
        return "vanishes" if self.slope < self.lowest_slope else None

    @property
    def lowest_slope(self) -> float:
        if self.reading.kind != "size":
            return VANISHES_BELOW
        return SHRINKS_BELOW if self.reading.part == HIDDEN else -math.inf

    @property
    def subject(self) -> str:
        if self.reading.kind == "size" and self.reading.part == ALIGNED:
            return "its aligned size"
        subjects = {"size": "its output", "change": "its change", "update": f"the update of {self.reading.part}"}
        return subjects[self.reading.kind]


@dataclass(frozen=True)
class Layer:
    name: str
    trends: dict[Kind, Trend]  # the worst of each kind, unless it stayed at zero
    unmoved: list[str]  # its trainable matrices whose updates had no effect
    is_rescaled: bool = False  # whether the trends are of its output times its FACTOR

    @property
    def worst(self) -> Trend | None:
        return max(self.trends.values(), key=_severity, default=None)

    @property
    def fault(self) -> Fault | None:
        return self.worst.fault if self.worst else None

    @property
    def passed(self) -> bool:
        return self.fault is None

    @property
    def moved(self) -> bool:
        return "change" in self.trends or "update" in self.trends

    @property
    def shrinks(self) -> bool:
        return "update" in self.trends and self.trends["update"].slope < SHRINKS_BELOW

    @property
    def is_a_cause(self) -> bool:
        """Whether its own update is at fault, or its attention scale, and not only what comes into it."""
        return any(trend.fault and trend.reading.part for trend in self.trends.values())

    @property
    def reason(self) -> str | None:
        return f"{self.worst.subject} {self.fault}" if self.worst and self.fault else None


@dataclass(frozen=True)
class Verdict:
    widths: list[int]
    layers: list[Layer]

    @property
    def failed(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.passed]

    @property
    def moved(self) -> bool:
        return any(layer.moved for layer in self.layers)

    @property
    def passed(self) -> bool:
        return self.moved and not self.failed


def judge(widths: Sequence[int], runs: Sequence[Sequence[Mapping[Reading, float]]]) -> Verdict:
    """`runs` has, for each width, the readings of each seed. Layers that some width lacks are left out."""
    pooled = [_pooled(seeds) for seeds in runs]
    by_layer: dict[str, dict[Reading, list[float]]] = defaultdict(dict)
    for reading in pooled[0]:
        if all(reading in readings for readings in pooled):
            by_layer[reading.layer][reading] = [readings[reading] for readings in pooled]
    layers = []
    is_after_readout = False  # A readout's first output does shrink under muP, and so may all that comes of it.
    for name, measured in by_layer.items():
        counts = measured.pop(Reading(name, "size", 0, COUNT), [1.0])
        start = measured.get(Reading(name, "size", 0))
        if start and not is_after_readout:
            if counts[-1] > 1.5 * counts[0] and name != MODEL_OUTPUT:
                measured[Reading(name, "size", 0, HIDDEN)] = start
            else:
                is_after_readout = start[-1] < 0.8 * start[0]
        layers.append(_layer(name, widths, measured))
    return Verdict(list(widths), layers)


def is_close_call(widths: Sequence[int], runs: Sequence[Sequence[Mapping[Reading, float]]]) -> bool:
    """Whether more seeds might turn the verdict. A narrow layer's luck does not average out with width."""
    verdict = judge(widths, runs)
    if not verdict.failed:
        slopes = [trend.slope for layer in verdict.layers for trend in layer.trends.values()]
        return any(slope > GROWS_ABOVE - _CLEAR_MARGIN for slope in slopes)
    if any(layer.fault == "diverges" for layer in verdict.failed):
        return False
    clear = {layer.name for layer in verdict.failed if layer.worst and _severity(layer.worst)[1] > _CLEAR_MARGIN}
    alone = [judge(widths, [[readings] for readings in seed]) for seed in zip(*runs, strict=True)]
    failures = Counter(layer.name for each in alone for layer in each.failed)
    return not any(failures[name] >= _MOST_SEEDS * len(alone) for name in clear)


def _pooled(seeds: Sequence[Mapping[Reading, float]]) -> dict[Reading, float]:
    values = defaultdict(list)
    for readings in seeds:
        for reading, value in readings.items():
            values[reading].append(value)
    return {
        reading: math.hypot(*each) / math.sqrt(len(each))
        for reading, each in values.items()
        # An expert that was sent another number of rows under one seed was sent other rows under the rest.
        if reading.kind != "change" or len(each) == len(seeds)
    }


def _layer(name: str, widths: Sequence[int], measured: dict[Reading, list[float]]) -> Layer:
    """It does not matter on which side of a module's boundary a factor stands, so a layer may pass with its factor."""
    factors = measured.pop(Reading(name, "size", 0, FACTOR), None)
    plain = _judged(name, widths, measured)
    if factors is None or name == MODEL_OUTPUT or (plain.passed and not plain.shrinks):
        return plain
    scaled = {
        reading: values if reading.part == ALIGNED else list(map(operator.mul, values, factors))
        for reading, values in measured.items()
    }
    rescaled = _judged(name, widths, scaled)
    is_sound = rescaled.passed and not rescaled.shrinks and rescaled.trends.keys() == plain.trends.keys()
    return replace(rescaled, is_rescaled=True) if is_sound else plain


def _judged(name: str, widths: Sequence[int], measured: Mapping[Reading, list[float]]) -> Layer:
    by_step: dict[tuple[Kind, str], list[Trend]] = defaultdict(list)
    for reading, values in measured.items():
        sizes = measured.get(Reading(name, "size", reading.step), values)
        if (slope := _slope(widths, values, sizes)) is not None:
            by_step[reading.kind, reading.part].append(Trend(reading, values, slope))
    # The steepest step counts: saturation can hide growth later, and a zero start holds a change back at first.
    steepest = [max(trends, key=_steepness) for trends in by_step.values()]
    worst = {
        kind: max(trends, key=_severity)
        for kind in KINDS
        if (trends := [trend for trend in steepest if trend.reading.kind == kind])
    }
    weights = dict.fromkeys(reading.part for reading in measured if reading.kind == "update")
    return Layer(name, worst, [weight for weight in weights if ("update", weight) not in by_step])


def _slope(widths: Sequence[int], values: Sequence[float], sizes: Sequence[float]) -> float | None:
    """On log axes. None if the values cannot be told from zero, beside an output of these sizes."""
    if not all(map(math.isfinite, [*values, *sizes])):
        return math.nan
    clear = [index for index, size in enumerate(sizes) if values[index] > _MOVED * size]
    if not clear or not all(sizes):
        return None
    # What has sunk into rounding error would look flat, so the fit ends at the first width where it has.
    end = max(clear[-1] + 2, FITTED_WIDTHS)
    points = [
        (math.log(width), math.log(max(value, _ROUNDING * size)))
        for width, value, size in zip(widths, values, sizes, strict=True)
    ][:end]
    slope = _fitted_slope(points[-FITTED_WIDTHS:])
    # What falls at -0.5 is random, and so is noisy. Before it is said to vanish, the narrower widths must agree.
    return max(slope, _fitted_slope(points)) if slope < VANISHES_BELOW else slope


def _fitted_slope(points: Sequence[tuple[float, float]]) -> float:
    return statistics.linear_regression([x for x, _ in points], [y for _, y in points]).slope


def _steepness(trend: Trend) -> float:
    return math.inf if math.isnan(trend.slope) else trend.slope


def _severity(trend: Trend) -> tuple[int, float]:
    """By the fault, and then by how near the slope is to a threshold, or how far past it."""
    rank = (None, "vanishes", "grows", "diverges").index(trend.fault)
    if trend.fault == "diverges":
        return rank, 0.0
    return rank, max(trend.slope - GROWS_ABOVE, trend.lowest_slope - trend.slope)
