"""How much of a search's time is spent, and what the rest buys."""

import time

from latebloom.config.sweep import Budget
from latebloom.storage.state import SweepState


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
