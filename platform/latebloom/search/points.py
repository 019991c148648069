"""Which configuration to try next: `search.first`, then the grid's cells and the sampler's points, none twice."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from latebloom.config.own_objects import OwnObject
from latebloom.config.space import Point
from latebloom.config.space_changes import UNKNOWN, Placement, RecordedTrial, as_drawn
from latebloom.config.sweep import DEFAULT_TRIALS, MAX_TRIALS, Sweep
from latebloom.config.values import identity
from latebloom.errors import SearchError, SettingError
from latebloom.samplers.base import EarlierSweep, TrialHistory
from latebloom.samplers.earlier import opening_points, strike_off
from latebloom.samplers.grid import grid_cells, is_finite
from latebloom.samplers.random import Random
from latebloom.samplers.registry import make_sampler

if TYPE_CHECKING:
    from latebloom.samplers.optuna_sampler import OptunaSampler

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


def _own_sampler(sweep: Sweep) -> "OptunaSampler | None":
    if not isinstance(sweep.search.sampler, OwnObject):
        return None
    from latebloom.samplers.optuna_sampler import OptunaSampler

    modes = [sweep.mode, *sweep.goal.others.values()]
    return OptunaSampler(sweep.search.sampler, sweep.space, modes, bool(sweep.constraints))


def check_own_sampler(sweep: Sweep) -> None:
    """Optuna's samplers refuse what they cannot do only when asked, so a copy is tried on made-up results."""
    name = sweep.search.sampler
    sampler = _own_sampler(sweep) if name.startswith("optuna.") else None
    if sampler is None:
        return
    if len(sweep.enumerated) == len(sweep.space.dimensions):
        return
    if sampler.is_listing and sweep.enumerated:
        raise SettingError(sweep.enumerated[0].key, f"is a grid, and so is {name}. Write choice in place of grid.")
    history: list[TrialHistory] = []
    try:
        for number in range(3):
            for point in itertools.islice(sampler.proposals({}, history), 1):
                history.append(TrialHistory(point, [1], [number]))
    except Exception as error:
        names = ", ".join(dimension.key.removeprefix("params.") for dimension in sweep.space.dimensions)
        remedy = "Install it." if isinstance(error, ImportError) else f"It is asked for {names}."
        raise SettingError("search.sampler", f"{name} cannot search this sweep: {error!s:.300}. {remedy}") from error


class PointSource:
    """It goes by the values that were tried, not by their order, so the sweep file may change between runs."""

    def __init__(
        self, sweep: Sweep, earlier: Sequence[EarlierSweep] = (), *, recorded: Iterable[RecordedTrial] = ()
    ) -> None:
        search = sweep.search
        self.failure: Exception | None = None  # of a user's own sampler, which then gives no more points
        self._space = sweep.space
        self._placement = Placement(sweep.space, recorded, search.seed)
        self._own_sampler = _own_sampler(sweep)
        self._sampler = make_sampler("random" if self._own_sampler else search.sampler, sweep.space, search.seed)
        self._guided_redraws = _GUIDED_REDRAWS if sweep.search.sampler == "tpe" else 0
        self._random = Random(sweep.space, sweep.search.seed)
        self._limit = trial_limit(sweep)  # for the trials that are in the space as it is now
        has_budget = search.budget.time or search.budget.worker_hours
        self._is_whole_grid = bool(sweep.enumerated) and not (search.trials or has_budget)
        self._most_trials = MAX_TRIALS if self._is_whole_grid else _asked_for(sweep)  # for all
        self._listed = sweep.space.dimensions if is_finite(sweep.space.dimensions) else sweep.enumerated
        self._firsts = list(sweep.first_points)  # those that are still to be tried
        self._sampler.learn_from(earlier)
        self._openings = opening_points(sweep.space, earlier, self._limit)  # likewise
        self._grid_keys = [dimension.key for dimension in sweep.enumerated]
        self._cells = {identity(cell): cell for cell in grid_cells(sweep.enumerated)}
        self._uses = dict.fromkeys(self._cells, 0)
        self._unused = set(self._cells)
        self._turns = self._cells_in_turn()
        self._used_up: set[str] = set()  # cells in which every configuration has been tried
        self._tried: set[str] = set()
        self._offered: str | None = None  # the point that `next` gave, until it is registered
        self._count = 0
        self._outside = 0  # of those, the ones that use up nothing of the space as it is now
        self._drawn = 0

    @property
    def left(self) -> int:
        in_space = self._limit + self._outside - self._count
        if self._is_whole_grid:
            in_space = max(in_space, len(self._unused))
        return max(min(in_space, self._most_trials - self._count), 0)

    @property
    def has_untried(self) -> bool:
        """Whether more trials would find a configuration to try."""
        if not is_finite(self._space.dimensions):
            return True
        return any(identity(cell) not in self._tried for cell in grid_cells(self._space.dimensions))

    def register(self, whole_point: Point, origin: str) -> Point:
        """Call it for every trial of the search, old and new. Returns the point as a sampler is to see it."""
        point = self._placement.searched_values(whole_point)
        has_other_fixed_values = identity(point) != self._offered and bool(
            self._placement.other_fixed_keys(whole_point)
        )
        self._offered = None
        if origin == "added":  # It takes the place of none that the sweep asks for.
            if not has_other_fixed_values:
                self._tried.add(identity(point))
                self._unused.discard(identity(point))
            return point
        self._count += 1
        if origin == "sampler":
            self._drawn += 1
        if origin == "earlier":
            strike_off(self._openings, point)
        if has_other_fixed_values:
            self._outside += 1
            return point
        was_listed_first = origin == "first" and self._strike_off_first(point)
        if identity(point) in self._tried or not (was_listed_first or self._is_listed(point)):
            self._outside += 1
        self._tried.add(identity(point))
        if cell := self._cell_of(point, origin):
            self._uses[cell] += 1
            self._unused.discard(cell)
        return point

    def _strike_off_first(self, point: Point) -> bool:
        for given in self._firsts:
            if all(point.get(key, value) == value for key, value in given.items()):
                self._firsts.remove(given)
                return True
        return False

    def _is_listed(self, point: Point) -> bool:
        present = (dimension for dimension in self._listed if dimension.key in point)
        return all(as_drawn(dimension.distribution, point[dimension.key]) is not UNKNOWN for dimension in present)

    def allow_another(self) -> None:
        """In place of one that was skipped. A whole grid is just its cells."""
        if not self._is_whole_grid:
            self._limit += 1
            self._most_trials = min(self._most_trials + 1, MAX_TRIALS)

    def next(self, history: Sequence[TrialHistory]) -> tuple[Point, Literal["first", "earlier", "sampler"]] | None:
        """None if every configuration has been tried."""
        while self._firsts:
            if (point := self._untried(MAX_TRIALS + len(history), self._firsts[0], history)) is not None:
                return point, "first"
            del self._firsts[0]
        while self._openings:
            point = self._untried(MAX_TRIALS + len(history), self._openings[0], history)
            if point is not None and not self._would_crowd_out_a_cell(point):
                return point, "earlier"
            del self._openings[0]
        for cell in self._turns:
            if (point := self._untried(self._drawn, self._cells[cell], history)) is not None:
                return point, "sampler"
            self._used_up.add(cell)
            self._unused.discard(cell)
        self._most_trials = self._count
        return None

    def _cells_in_turn(self) -> Iterator[str]:
        """Round after round, each cell that has had no trial in that round."""
        for round_number in itertools.count(1):
            if len(self._used_up) == len(self._cells):
                return
            for cell in self._cells:
                if self._uses[cell] < round_number and cell not in self._used_up:
                    yield cell

    def _would_crowd_out_a_cell(self, point: Point) -> bool:
        cell = self._cell_of(point, "sampler")
        return cell is not None and self._uses[cell] >= max(self._limit // len(self._cells), 1)

    def _cell_of(self, point: Point, origin: str) -> str | None:
        values = {key: point[key] for key in self._grid_keys if key in point}
        if identity(values) in self._cells:
            return identity(values)
        if origin not in ("sampler", "earlier"):
            return None
        # A sampled value has switched part of the cell off, so any that agrees with the rest will do.
        agreeing = [name for name, cell in self._cells.items() if all(cell.get(k) == values[k] for k in values)]
        return min(agreeing, key=self._uses.__getitem__, default=None)

    def _untried(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point | None:
        for point in self._candidates(index, fixed, history):
            if (name := identity(self._placement.searched_values(point))) not in self._tried:
                self._offered = name
                return point
        return None

    def _candidates(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Iterator[Point]:
        own = self._own_sampler
        is_first = index >= MAX_TRIALS
        if own and not (is_first and own.is_listing):  # That would strike off a cell that is not tried.
            yield from self._own_proposals(own, fixed, history)
            if self.failure or own.has_no_more:
                return
        else:
            first = self._sampler.sample(index, fixed, history)
            yield first
            if first.keys() <= fixed.keys():  # Nothing was drawn.
                return
        for redraw in range(1, _REDRAWS + 1):
            sampler = self._sampler if redraw <= self._guided_redraws else self._random
            yield sampler.sample(index + 3 * MAX_TRIALS * redraw, fixed, history)
        for cell in grid_cells(self._space.dimensions, fixed):
            yield self._random.sample(index, cell, history)

    def _own_proposals(
        self, sampler: "OptunaSampler", fixed: Point, history: Sequence[TrialHistory]
    ) -> Iterator[Point]:
        if self.failure:
            return
        try:
            yield from sampler.proposals(fixed, history)
        except Exception as error:
            self.failure = SearchError(
                f"search.sampler raised {error!r}. Every trial is kept: correct it or choose another, and run again."
            )
            self.failure.__cause__ = error
