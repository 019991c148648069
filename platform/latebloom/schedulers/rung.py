"""The trials that have reached one epoch: how they rank there, and whether that ranking looks trustworthy."""

import math
from array import array
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass

import numpy as np

from latebloom.schedulers.pace import Lead, Pace, forecast
from latebloom.schedulers.standings import Standings

_PEERS = 30  # each arrival is compared with this many before it, so that its cost does not grow with the search
_BENEFIT_OF_DOUBT = 4  # imagined trials in agreement, so that the first few real ones cannot swing the estimate
_YIELDS = 1 + 1e-9  # on a tie between rankings, the forecast goes first
_HOPELESS = 1e100  # the cost of a trial that cannot win, which stays last however cheap it was

_Key = tuple[float, float, int]


@dataclass(frozen=True)
class Order:
    """How a rung's trials are put in line."""

    trust: float = 1.0
    by_cost: bool = False  # a trial whose epochs take twice as long counts as twice as far back


class _Ranking:
    """Trials sorted by one key."""

    def __init__(self) -> None:
        self.keys: dict[int, _Key] = {}
        self.numbers = array("q")  # which NumPy reads without converting each

    def add(self, number: int, first: float, second: float) -> None:
        self.keys[number] = (first, second, number)
        insort(self.numbers, number, key=self.keys.__getitem__)

    def discard(self, number: int) -> None:
        if number in self.keys:
            del self.numbers[self.place(number)]
            del self.keys[number]

    def place(self, number: int) -> int:
        return bisect_left(self.numbers, self.keys[number], key=self.keys.__getitem__)


class Rung:
    """Trials are known by number. Lower is better, and what is not finite comes as infinity.

    With full trust, trials rank by forecast. With none, the forecast alternates with two signs of a late
    bloomer: the best training metric, and the best change since the previous rung.
    """

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.values: dict[int, float] = {}
        self.waiting: set[int] = set()
        self.lost: set[int] = set()  # waiting, without their checkpoint
        self.promoted: set[int] = set()
        self.settled: set[int] = set()  # promoted, and ended past their peak before the next rung
        self._by_forecast = _Ranking()
        self._by_train = _Ranking()
        self._by_change = _Ranking()
        self._paces: dict[int, Pace] = {}
        # Those that wait, by their value at the horizon.
        self._improving = Standings()
        self._not_slowing = Standings()
        # By trial number.
        self._is_waiting = np.zeros(0, bool)
        self._costs = np.zeros(0)  # the seconds of an epoch
        self._untimed: set[int] = set()  # which count as average
        self._timed = 0
        self._timed_seconds = 0.0
        self._cached: tuple[Order, np.ndarray] | None = None  # of `_places`
        self._first: tuple[Order, int, int] | None = None  # of `first_waiting`
        self._kept_pace = 0  # trials that came without slowing
        self._with_train = 0  # trials that came with a training metric
        self._peers: deque[tuple[float, float]] = deque(maxlen=_PEERS)
        self._compared = 0  # pairs of trials, by value and by training metric
        self._agreeing = 0  # the pairs that both put in the same order
        self._improved = 0
        self._worsened = 0
        self._scores: set[tuple[float, float]] = set()  # the first two that differ, as forecast and training metric

    def __len__(self) -> int:
        return len(self.values)

    def add(
        self,
        number: int,
        value: float,
        before: float | None,
        train: float,
        pace: Pace | None = None,
        epoch_seconds: float | None = None,
    ) -> None:
        """`before` is the trial's value at its previous rung."""
        self.values[number] = value
        self._make_room(number)
        self._cached = self._first = None
        expected = forecast(value, before)
        self._by_forecast.add(number, expected, train)
        if math.isinf(value):
            return
        if epoch_seconds:
            self._costs[number] = epoch_seconds
            self._timed += 1
            self._timed_seconds += epoch_seconds
        else:
            self._untimed.add(number)
        if pace is not None:
            self._paces[number] = pace
            self._kept_pace += not pace.is_slowing
        if len(self._scores) < 2:
            self._scores.add((expected, train))
        if before is not None and math.isfinite(before):
            self._by_change.add(number, value - before, expected)
            self._improved += value < before
            self._worsened += value > before
        if math.isfinite(train):
            self._by_train.add(number, train, expected)
            self._with_train += 1
            for other_value, other_train in self._peers:
                if value != other_value and train != other_train:
                    self._compared += 1
                    self._agreeing += (value < other_value) == (train < other_train)
            self._peers.append((value, train))

    def _make_room(self, number: int) -> None:
        if number >= len(self._is_waiting):
            more = number + 1 - len(self._is_waiting) + max(number // 4, 64)
            self._is_waiting = np.append(self._is_waiting, np.zeros(more, bool))
            self._costs = np.append(self._costs, np.full(more, _HOPELESS))

    def rank_last(self, number: int) -> None:
        """For a trial that has failed. What its values have shown about trust stands."""
        self.wake(number)
        self._cached = self._first = None
        self._costs[number] = _HOPELESS
        self._untimed.discard(number)
        self._paces.pop(number, None)
        for ranking in (self._by_forecast, self._by_train, self._by_change):
            ranking.discard(number)
        self._by_forecast.add(number, math.inf, math.inf)

    def wait(self, number: int) -> None:
        self.waiting.add(number)
        self._is_waiting[number] = True
        self._first = None
        if pace := self._paces.get(number):
            self._improving.put(number, pace.at_horizon)
            if not pace.is_slowing:
                self._not_slowing.put(number, pace.at_horizon)

    def wake(self, number: int) -> None:
        if number in self.waiting:
            self.waiting.remove(number)
            self._is_waiting[number] = False
            self._first = None
            self.lost.discard(number)
            self._improving.discard(number)
            self._not_slowing.discard(number)

    @property
    def agreement(self) -> float | None:
        """From 1, if training and validation order the trials alike, to -1. None without a training metric."""
        count = self._with_train
        if not count:
            return None
        tau = 2 * self._agreeing / self._compared - 1 if self._compared else 0.0
        return (tau * count + _BENEFIT_OF_DOUBT) / (count + _BENEFIT_OF_DOUBT)

    @property
    def progress(self) -> float:
        """From 1, if every trial has improved since its previous rung, to -1."""
        return (self._improved - self._worsened) / (self._improved + self._worsened + _BENEFIT_OF_DOUBT)

    @property
    def has_costs(self) -> bool:
        return self._timed > 0

    @property
    def share_not_slowing(self) -> float:
        return self._kept_pace / (len(self) + 1)  # so that one trial does not make a rule

    @property
    def is_tied(self) -> bool:
        """Whether nothing tells its trials apart, as when they are scored before any training."""
        return len(self._scores) == 1 < len(self)

    @property
    def front(self) -> int | None:
        """The trial with the best forecast."""
        return next(iter(self._by_forecast.numbers), None)

    def ahead_of(self, number: int, order: Order) -> int:
        """How many trials come before it."""
        if not self._is_reordered(order):
            return self._by_forecast.place(number)
        places = self._places(order)
        return int(np.count_nonzero(places < places[number]) + np.count_nonzero(places[:number] == places[number]))

    def fraction_ahead(self, number: int, order: Order) -> float:
        """In the order of `ahead_of`, but only roughly in proportion to it, which takes no counting."""
        place = float(self._places(order)[number])
        if order.by_cost and self.has_costs:
            return place / (place + len(self))  # An expensive trial's place may lie far past the last.
        return (place - 1) / len(self)

    def first_waiting(self, order: Order) -> tuple[int, int]:
        """The most promising trial that waits here, and how many trials come before it."""
        if self._first is None or self._first[0] != order:
            number = int(np.where(self._is_waiting, self._places(order), math.inf).argmin())
            self._first = (order, number, self.ahead_of(number, order))
        return self._first[1:]

    def is_catching_up(self, number: int, lead: Lead) -> bool:
        return number in self._paces and lead.is_threatened_by(self._paces[number])

    def first_catching_up(self, lead: Lead) -> int | None:
        """Of those that wait, the one that is heading for the best value."""
        for standings in (self._improving, self._not_slowing):
            for number in standings.best(1) if standings else ():
                if self.is_catching_up(number, lead):
                    return number
        return None

    def _is_reordered(self, order: Order) -> bool:
        return order.trust < 1 or (order.by_cost and self.has_costs)

    def _places(self, order: Order) -> np.ndarray:
        """By trial number, and lower goes first. The more the forecast is trusted, the less another ranking counts."""
        if self._cached is not None and self._cached[0] == order:
            return self._cached[1]
        places = np.full(len(self._is_waiting), math.inf)
        places[np.asarray(self._by_forecast.numbers)] = np.arange(1, len(self) + 1)
        if order.trust < 1:
            for ranking in (self._by_train, self._by_change):
                numbers = np.asarray(ranking.numbers)
                weighted = np.arange(1, len(numbers) + 1) / (1 - order.trust) * _YIELDS
                places[numbers] = np.minimum(places[numbers], weighted)
        if order.by_cost and self.has_costs:
            mean = self._timed_seconds / self._timed
            self._costs[list(self._untimed)] = mean
            places *= self._costs / mean
        self._cached = (order, places)
        return places
