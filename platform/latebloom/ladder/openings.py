"""The trials with which a step begins: the values that the smaller steps predict, and then values round them."""

import itertools
import math
from collections.abc import Iterator, Mapping

from latebloom.config.space import Dimension, Point, Range, Space
from latebloom.config.sweep import Sweep
from latebloom.config.values import identity
from latebloom.ladder.settings import number_range, rounded
from latebloom.samplers.earlier import moved_inside
from latebloom.samplers.grid import grid_cells
from latebloom.samplers.registry import make_sampler
from latebloom.storage.ladder import Setting

_PAIRS_PER_KEY = 2
_MOST_PAIRS = 16
_NEAR_OFFSETS = (0.5, 1.0)  # for a single key
_FURTHER_OFFSETS = (1.5, 0.25, 0.75, 2.0)
_FURTHER_REACH = 1.5  # in case that the prediction misleads
_MOST_ORDERED_CELLS = 1000
_LEAST_FACTOR = 4  # to each side, on a log scale
_MOST_FACTOR = 16
_LEAST_SHARE = 0.25  # of a linear range, to each side


def opening_points(sweep: Sweep, settings: Mapping[str, Setting], growth: float) -> list[Point]:
    """For `search.first`. `growth` is this step's size over the last one's.

    They do not depend on `search.trials`, so a search that is extended goes on where it was.
    """
    space = sweep.space
    centre = moved_inside(space, {key: setting.value for key, setting in settings.items()})
    if not centre:
        return []
    ranges = {each.key: spread for each in space.dimensions if each.key in centre and (spread := number_range(each))}
    if sweep.enumerated:
        return _grid_from(centre, sweep.enumerated, ranges, is_whole=len(sweep.enumerated) == len(space.dimensions))
    reaches = {key: _reach(spread, settings[key], growth) for key, spread in ranges.items()}
    points = {identity(centre): centre}
    # The sampler's draws are the only ones that try other choices, and TPE's improve on any design.
    goes_further = len(ranges) == len(space.dimensions) and sweep.search.sampler in ("random", "sobol")
    for offsets in _offsets(list(ranges), sweep.search.seed, goes_further):
        moved = {key: _moved(ranges[key], centre[key], reaches[key] * offset) for key, offset in offsets.items()}
        point = moved_inside(space, centre | moved)
        points.setdefault(identity(point), point)
    return list(points.values())


def _grid_from(centre: Point, grid: list[Dimension], ranges: Mapping[str, Range], is_whole: bool) -> list[Point]:
    """A grid keeps its cells. The nearest come first, in case that `search.trials` does not reach to all."""
    cells = list(itertools.islice(grid_cells(grid), _MOST_ORDERED_CELLS + 1))
    if not is_whole or len(cells) > _MOST_ORDERED_CELLS:
        return [centre]

    def distance(cell: Point) -> float:
        gaps = [
            ranges[key].unit(value) - ranges[key].unit(centre[key]) if key in ranges else value != centre[key]
            for key, value in cell.items()
            if key in centre
        ]
        return math.hypot(*gaps)

    return sorted(cells, key=distance)


def _offsets(keys: list[str], seed: int, goes_further: bool) -> Iterator[dict[str, float]]:
    """In opposite pairs, so that the prediction has neighbours on both sides. The first are from -1 to 1."""
    if len(keys) == 1:
        halves = [{keys[0]: offset} for offset in (*_NEAR_OFFSETS, *(_FURTHER_OFFSETS if goes_further else ()))]
    else:
        sobol = make_sampler("sobol", Space(tuple(Dimension(key, Range(-1, 1)) for key in keys)), seed)
        pairs = min(_PAIRS_PER_KEY * len(keys), _MOST_PAIRS)
        halves = []
        for index in range(3 * pairs if goes_further else pairs):
            reach = 1 if index < pairs else _FURTHER_REACH
            halves.append({key: reach * offset for key, offset in sobol.sample(index, {}, []).items()})
    for offsets in halves:
        yield {key: -offset for key, offset in offsets.items()}
        yield offsets


def _reach(spread: Range, setting: Setting, growth: float) -> float:
    """How far to look to each side, as a share of the range."""
    if not spread.log:
        span = 0.0 if setting.low is None or setting.high is None else setting.high - setting.low
        return min(max(span / 2 / (spread.high - spread.low), _LEAST_SHARE), 0.5)
    factor = 2 * math.sqrt(growth)  # Until a trend is known: a best rate can fall as fast as the width grows.
    if setting.low and setting.high:
        factor = math.sqrt(setting.high / setting.low)
    return min(math.log(min(max(factor, _LEAST_FACTOR), _MOST_FACTOR)) / math.log(spread.high / spread.low), 0.5)


def _moved(spread: Range, value: float, share: float) -> float:
    if spread.log:
        return rounded(value * (spread.high / spread.low) ** share)
    return rounded(value + share * (spread.high - spread.low), spread)
