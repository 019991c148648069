"""What earlier sweeps found, put in terms of this sweep's space, and the points to try first because of it."""

import itertools
from collections.abc import Sequence

import numpy as np

from latebloom.config.space import Choice, Point, Space
from latebloom.config.values import identity, likeness
from latebloom.samplers.base import EarlierSweep, EarlierTrial
from latebloom.samplers.positions import can_stand_for, nearest_value, positions

_MOST_OPENINGS = 12
_TRIALS_PER_OPENING = 3  # The rest are the sampler's, in case that the earlier sweeps mislead.
_WORTH_REPEATING = 1 / 3  # the worst rank that is tried again
_APART = 0.1  # of a range. Two points that differ by less in every range, and in no choice, count as one.


def rank_trials(scored: Sequence[tuple[Point, float | None]]) -> list[EarlierTrial]:
    """From points and their values, the best first, with None for a failure. Equal values share a rank."""
    ranked: list[EarlierTrial] = []
    for value, equals in itertools.groupby(scored, key=lambda pair: pair[1]):
        points = [point for point, _ in equals]
        rank = 1.0 if value is None else (len(ranked) + (len(points) - 1) / 2) / len(scored)
        ranked += [EarlierTrial(point, rank) for point in points]
    return ranked


def varied_keys(space: Space, earlier: EarlierSweep) -> list[str]:
    """The keys of the space on which the earlier sweep has something to say."""
    keys = []
    for dimension in space.dimensions:
        key = dimension.key
        values = [trial.point[key] for trial in earlier if key in trial.point]
        is_usable = any(can_stand_for(dimension.distribution, value) for value in values)
        if is_usable and len(set(map(likeness, values))) > 1:
            keys.append(key)
    return keys


def opening_points(space: Space, earlier: Sequence[EarlierSweep], trials: int) -> list[Point]:
    """The best few points of each sweep in turn, no two alike, for a search of so many trials. They may lack keys."""
    wanted = min(max(trials // _TRIALS_PER_OPENING, len(earlier)), max(_MOST_OPENINGS, len(earlier)))
    is_choice = np.array([isinstance(dimension.distribution, Choice) for dimension in space.dimensions])
    chosen: list[Point] = []
    turns = itertools.zip_longest(*(_best_points(space, sweep) for sweep in earlier))
    for point in filter(None, itertools.chain.from_iterable(turns)):
        gaps = np.abs(positions(space, chosen) - positions(space, [point]))  # NaN where either lacks the key
        differs = (gaps >= np.where(is_choice, 1, _APART - 1e-9)).any(axis=1) | np.isnan(gaps).all(axis=1)
        if differs.all() and len(chosen) < wanted:
            chosen.append(point)
    return chosen


def strike_off(openings: list[Point], tried: Point) -> None:
    """Remove the opening that the point was made from."""
    for place, opening in enumerate(openings):
        if all(likeness(tried.get(key, value)) == likeness(value) for key, value in opening.items()):
            del openings[place]
            return


def _best_points(space: Space, earlier: EarlierSweep) -> list[Point]:
    """The very best is repeated whole. In the others, a key that was fixed is left for the sampler to explore."""
    varied = varied_keys(space, earlier)
    points: dict[str, Point] = {}
    for trial in earlier:
        if trial.rank < 1 and (not points or trial.rank <= _WORTH_REPEATING):
            known = {key: value for key, value in trial.point.items() if not points or key in varied}
            point = moved_inside(space, known)
            points.setdefault(identity(point), point)
    return list(points.values())


def moved_inside(space: Space, point: Point) -> Point:
    """With each value as near as the space allows, and without those that it has no place for."""
    inside: Point = {}
    switched_off: set[str] = set()
    for dimension in space.dimensions:
        key = dimension.key
        conditions = dimension.when.items()
        if any(other in switched_off or (other in inside and inside[other] not in when) for other, when in conditions):
            switched_off.add(key)
        elif key in point and can_stand_for(dimension.distribution, point[key]):
            inside[key] = nearest_value(dimension.distribution, point[key])
    return inside
