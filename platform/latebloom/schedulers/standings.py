"""Trials kept in order of value, so that finding the best that a budget can afford takes no search."""

import math
from bisect import bisect_left, insort

_Entry = tuple[float, int, int]  # a value, what breaks a tie, and the trial's number


class Standings:
    """Trials are known by number, and lower goes first. Those of one cost are listed together; costs are few."""

    def __init__(self) -> None:
        self._by_cost: dict[int, list[_Entry]] = {}
        self._entries: dict[int, tuple[int, _Entry]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, number: int, value: float, tie: int = 0, cost: int = 0) -> None:
        self.discard(number)
        entry = (value, tie, number)
        self._entries[number] = (cost, entry)
        insort(self._by_cost.setdefault(cost, []), entry)

    def discard(self, number: int) -> None:
        if number not in self._entries:
            return
        cost, entry = self._entries.pop(number)
        entries = self._by_cost[cost]
        del entries[bisect_left(entries, entry)]
        if not entries:
            del self._by_cost[cost]

    def best(self, count: int, budget: float = math.inf) -> list[int]:
        """The first `count` of those that each cost no more than `budget`."""
        heads = [entry for cost, entries in self._by_cost.items() if cost <= budget for entry in entries[:count]]
        return [number for _, _, number in sorted(heads)[:count]]
