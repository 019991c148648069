"""Which configuration to try next: `search.first`, then the grid's cells and the sampler's points, none twice."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from latebloom.config.space import Point
from latebloom.config.sweep import DEFAULT_TRIALS, MAX_TRIALS, Sweep
from latebloom.config.values import identity
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.grid import grid_cells, is_finite
from latebloom.samplers.random import Random
from latebloom.samplers.registry import make_sampler

_REDRAWS = 64  # then what is left of the space is listed instead
_GUIDED_REDRAWS = 2  # the first of them, which TPE makes itself


def trial_limit(sweep: Sweep) -> int:
    """How many configurations the search tries, unless its budget ends it sooner."""
    limit = _asked_for(sweep)
    dimensions = sweep.space.dimensions
    if not is_finite(dimensions):
        return limit
    whole_firsts = [point for point in sweep.first_points if sweep.space.middle(point).keys() <= point.keys()]
    distinct = {identity(sweep.space.middle(point)) for point in whole_firsts}  # One may lie between two steps.
    distinct.update(map(identity, itertools.islice(grid_cells(dimensions), limit)))
    return min(limit, len(distinct))


def _asked_for(sweep: Sweep) -> int:
    search = sweep.search
    if search.trials or search.budget.time or search.budget.worker_hours:
        return search.trials or MAX_TRIALS
    if not sweep.enumerated:
        return DEFAULT_TRIALS
    firsts = {identity(point) for point in sweep.first_points}
    return len(firsts | {identity(cell) for cell in grid_cells(sweep.enumerated)})


def shortfall(sweep: Sweep) -> str | None:
    """Says so if the space holds fewer configurations than `search.trials` asks for."""
    limit = trial_limit(sweep)
    if limit >= (sweep.search.trials or 0) or not sweep.space.dimensions:
        return None
    return f"The space holds only {limit:,} configurations, so the search tries each once and then ends."


class PointSource:
    """It goes by the values that were tried, not by their order, so the sweep file may change between runs."""

    def __init__(self, sweep: Sweep) -> None:
        self._space = sweep.space
        self._sampler = make_sampler(sweep.search.sampler, sweep.space, sweep.search.seed)
        self._guided_redraws = _GUIDED_REDRAWS if sweep.search.sampler == "tpe" else 0
        self._random = Random(sweep.space, sweep.search.seed)
        self._limit = trial_limit(sweep)
        self._firsts = list(sweep.first_points)  # those that are still to be tried
        self._grid_keys = [dimension.key for dimension in sweep.enumerated]
        self._cells = {identity(cell): cell for cell in grid_cells(sweep.enumerated)}
        self._uses = dict.fromkeys(self._cells, 0)
        self._turns = self._cells_in_turn()
        self._used_up: set[str] = set()  # cells in which every configuration has been tried
        self._tried: set[str] = set()
        self._count = 0
        self._drawn = 0

    @property
    def left(self) -> int:
        return max(self._limit - self._count, 0)

    def register(self, point: Point, origin: str) -> None:
        """Call it for every trial of the search, old and new."""
        self._count += 1
        self._tried.add(identity(point))
        if origin == "sampler":
            self._drawn += 1
        if cell := self._cell_of(point, origin):
            self._uses[cell] += 1
        if origin == "first":
            for given in self._firsts:
                if all(point.get(key, value) == value for key, value in given.items()):
                    self._firsts.remove(given)
                    break

    def allow_another(self) -> None:
        """In place of one that was skipped."""
        self._limit = min(self._limit + 1, MAX_TRIALS)

    def next(self, history: Sequence[TrialHistory]) -> tuple[Point, Literal["first", "sampler"]] | None:
        """None if every configuration has been tried."""
        while self._firsts:
            if (point := self._untried(MAX_TRIALS + len(history), self._firsts[0], history)) is not None:
                return point, "first"
            del self._firsts[0]
        for cell in self._turns:
            if (point := self._untried(self._drawn, self._cells[cell], history)) is not None:
                return point, "sampler"
            self._used_up.add(cell)
        self._limit = self._count
        return None

    def _cells_in_turn(self) -> Iterator[str]:
        """Round after round, each cell that has had no trial in that round."""
        for round_number in itertools.count(1):
            if len(self._used_up) == len(self._cells):
                return
            for cell in self._cells:
                if self._uses[cell] < round_number and cell not in self._used_up:
                    yield cell

    def _cell_of(self, point: Point, origin: str) -> str | None:
        values = {key: point[key] for key in self._grid_keys if key in point}
        if identity(values) in self._cells:
            return identity(values)
        if origin != "sampler":
            return None
        # A sampled value has switched part of the cell off, so any that agrees with the rest will do.
        agreeing = [name for name, cell in self._cells.items() if all(cell.get(k) == values[k] for k in values)]
        return min(agreeing, key=self._uses.__getitem__, default=None)

    def _untried(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point | None:
        for point in self._candidates(index, fixed, history):
            if identity(point) not in self._tried:
                return point
        return None

    def _candidates(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Iterator[Point]:
        first = self._sampler.sample(index, fixed, history)
        yield first
        if first.keys() <= fixed.keys():  # Nothing was drawn.
            return
        for redraw in range(1, _REDRAWS + 1):
            sampler = self._sampler if redraw <= self._guided_redraws else self._random
            yield sampler.sample(index + 3 * MAX_TRIALS * redraw, fixed, history)
        for cell in grid_cells(self._space.dimensions, fixed):
            yield self._random.sample(index, cell, history)
