"""A search's limits: how many trials it may start, and how much of its time is spent."""

import time

from latebloom.config.space import Point
from latebloom.config.sweep import DEFAULT_TRIALS, MAX_TRIALS, Budget, Sweep
from latebloom.samplers.grid import grid_cells
from latebloom.storage.state import SweepState


def cells_after_first(sweep: Sweep) -> list[Point]:
    """The grid, less the cells that `search.first` covers."""
    return [cell for cell in grid_cells(sweep.enumerated) if cell not in sweep.first_points]


def trial_limit(sweep: Sweep) -> int:
    search = sweep.search
    whole_grid = len(cells_after_first(sweep)) + len(search.first)
    if len(sweep.enumerated) == len(sweep.space.dimensions):  # Nothing is sampled: more trials would be repeats.
        return min(search.trials or whole_grid, whole_grid)
    if search.trials or search.budget.time or search.budget.worker_hours:
        return search.trials or MAX_TRIALS
    return whole_grid if sweep.enumerated else DEFAULT_TRIALS


def fraction_spent(budget: Budget, state: SweepState) -> float:
    """Of the tighter of the two limits; 0 without one."""
    fractions = [0.0]
    if budget.time:
        fractions.append(state.seconds_searched(time.time()) / budget.time)
    if budget.worker_hours:
        fractions.append(state.worker_seconds / 3600 / budget.worker_hours)
    return max(fractions)


def affordable_epochs(budget: Budget, state: SweepState) -> float | None:
    """What the rest of the budget buys at the pace so far, overheads included. None if there is no telling."""
    spent = fraction_spent(budget, state)
    if not spent or not state.epochs_trained:
        return None
    return state.epochs_trained * (1 - spent) / spent
