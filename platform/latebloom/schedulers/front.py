"""Keeps trials going that a scheduler would leave behind, because it ranks by one metric alone.

With several objectives, a trial competes only with those that are no worse in the others, so a small model is never
paused for losing to large ones. A trial that breaks a constraint competes, by how far it does, with those that are no
worse in any objective, for as long as training still changes that.
"""

from dataclasses import dataclass, field

import numpy as np

_FIRST_CAPACITY = 8


class _Arrivals:
    """The trials that were evaluated at one epoch. A row is a violation and then the objectives; lower is better."""

    def __init__(self, width: int) -> None:
        self.names: list[str] = []
        self.places: dict[str, int] = {}
        self._rows = np.empty((width, _FIRST_CAPACITY))  # by column, which is how they are compared
        self._rivals = np.zeros(_FIRST_CAPACITY, int)
        self._ahead = np.zeros(_FIRST_CAPACITY, int)  # the rivals that beat it
        self._counts = np.zeros(_FIRST_CAPACITY, bool)  # false once it has failed
        self.waits = np.zeros(_FIRST_CAPACITY, bool)

    def add(self, name: str, row: tuple[float, ...]) -> None:
        place = len(self.names)
        if place == len(self.waits):
            self._rows, self._rivals, self._ahead, self._counts, self.waits = (
                np.concatenate([each, np.zeros_like(each)], axis=-1)
                for each in (self._rows, self._rivals, self._ahead, self._counts, self.waits)
            )
        self._rows[:, place] = row
        is_rival, is_ahead = _contest(self._rows[:, :place], self._rows[:, place, None])
        self._rivals[place] = np.count_nonzero(is_rival & self._counts[:place])
        self._ahead[place] = np.count_nonzero(is_ahead & self._counts[:place])
        self._count_against_others(place, 1)
        self._counts[place] = True
        self.names.append(name)
        self.places[name] = place

    def discard(self, name: str) -> None:
        place = self.places[name]
        if self._counts[place]:
            self._counts[place] = False
            self._count_against_others(place, -1)

    def _count_against_others(self, place: int, weight: int) -> None:
        count = len(self.names)
        is_rival, is_ahead = _contest(self._rows[:, place, None], self._rows[:, :count])
        self._rivals[:count] += weight * is_rival
        self._ahead[:count] += weight * is_ahead

    def shares_ahead(self) -> np.ndarray:
        return self._ahead / np.maximum(self._rivals + 1, 1)

    def share_ahead(self, name: str) -> float:
        place = self.places[name]
        return float(self._ahead[place] / max(self._rivals[place] + 1, 1))


def _contest(challengers: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each challenger is a rival of each trial, and whether it also beats it."""
    no_worse = challengers <= trials
    is_feasible = trials[0] == 0
    is_rival = no_worse[2:].all(axis=0) & np.where(is_feasible, no_worse[0], no_worse[1])
    return is_rival, is_rival & no_worse.all(axis=0) & (challengers < trials).any(axis=0)


@dataclass
class _Trial:
    first_violation: float
    epoch: int = 0
    violation: float = 0.0
    can_improve: bool = True  # Its violation has changed, or was measured just once.
    epochs: list[int] = field(default_factory=list)


class NearFront:
    """`fraction` is the share of its rivals that may be ahead of a trial that goes on."""

    def __init__(self, fraction: float, has_others: bool) -> None:
        self._fraction = fraction
        self._has_others = has_others
        self._trials: dict[str, _Trial] = {}
        self._by_epoch: dict[int, _Arrivals] = {}
        self._epochs_waited_at: set[int] = set()

    def observe(self, trial: str, epoch: int, objectives: tuple[float, ...], violation: float) -> None:
        """No value may be NaN."""
        self.wake(trial)
        state = self._trials.setdefault(trial, _Trial(violation))
        state.can_improve = not state.epochs or violation != state.first_violation
        state.epoch = epoch
        state.epochs.append(epoch)
        state.violation = violation
        if epoch not in self._by_epoch:
            self._by_epoch[epoch] = _Arrivals(1 + len(objectives))
        self._by_epoch[epoch].add(trial, (violation, *objectives))

    def fail(self, trial: str) -> None:
        """It cannot win, so it holds no other back."""
        for epoch in self._trials[trial].epochs if trial in self._trials else ():
            self._by_epoch[epoch].discard(trial)

    def goes_on(self, trial: str) -> bool:
        return self._is_ours(trial) and self._share_ahead(trial) < self._fraction

    def wait(self, trial: str) -> None:
        if self._is_ours(trial):
            epoch = self._trials[trial].epoch
            self._by_epoch[epoch].waits[self._by_epoch[epoch].places[trial]] = True
            self._epochs_waited_at.add(epoch)

    def wake(self, trial: str) -> None:
        if state := self._trials.get(trial):
            arrivals = self._by_epoch[state.epoch]
            arrivals.waits[arrivals.places[trial]] = False

    def next_due(self) -> str | None:
        """A paused trial that later arrivals have lifted into the fraction, from the highest epoch that has one."""
        for epoch in sorted(self._epochs_waited_at, reverse=True):
            arrivals = self._by_epoch[epoch]
            shares = np.where(arrivals.waits, arrivals.shares_ahead(), 1.0)
            if shares.min() < self._fraction:
                return arrivals.names[shares.argmin()]
        return None

    def rivals_ahead(self, trial: str) -> float:
        return self._share_ahead(trial) if self._is_ours(trial) else 1.0

    def _share_ahead(self, trial: str) -> float:
        return self._by_epoch[self._trials[trial].epoch].share_ahead(trial)

    def _is_ours(self, trial: str) -> bool:
        """Among trials that meet the constraints, one objective is the scheduler's own business."""
        state = self._trials.get(trial)
        if state is None:
            return False
        return state.can_improve if state.violation else self._has_others
