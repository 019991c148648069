"""Pause trials at rungs, and continue a share of each rung that grows when early rank proves a poor guide."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace

import numpy as np

from latebloom.config.best import Best
from latebloom.schedulers.base import Job, NewTrial, RemainingBudget, Scheduler
from latebloom.schedulers.rung import Rung

_FIRST_LOOK = 32  # the first rung is at most this many times shorter than the horizon, to a power of two
_LEADERS = 3
# If rank said nothing, leaders would come from half way down the share. So a margin above 2 widens a useless cut.
_MARGIN = 3
_SLACK = 1.25  # on the epochs kept for the leader, since a live budget in epochs is an estimate
_FULL_AGREEMENT = 0.5  # Kendall's tau when three pairs in four agree; noise alone keeps it short of 1


@dataclass(frozen=True)
class _Terms:
    """The shares of a rung that go on, for each doubling of the epoch, and how many trials are to finish."""

    trusted: float
    wary: float
    finalists: int


# When epochs are the limit, what is saved buys more configurations. The wary share costs about a fifth of no pruning.
_LEAN = _Terms(trusted=1 / 3, wary=0.7, finalists=1)
# When trials are, it buys nothing. At a half every rung costs the same, and the wary share still saves most.
_GENEROUS = _Terms(trusted=1 / 2, wary=0.8, finalists=1)


@dataclass
class _Trial:
    name: str
    number: int
    epoch: int = 0
    until: int = 0  # of the last piece given out
    level: int = -1  # of the last rung reached
    best: Best = field(default_factory=Best)  # after epoch 0
    peaked: bool = False  # its last value is finite, and no better than an earlier one
    paused: bool = False
    ended: bool = False


class Promote(Scheduler):
    """Rungs lie at `grace` times the powers of `factor`, and at the horizon. No trial is ever pruned."""

    def __init__(self, epochs: int, grace: int | None = None, factor: float | None = None) -> None:
        super().__init__(epochs)
        stops = [min(grace or 1 << max((epochs // _FIRST_LOOK).bit_length() - 1, 0), epochs)]
        while stops[-1] < epochs:
            stops.append(min(max(round(stops[-1] * (factor or 2)), stops[-1] + 1), epochs))
        self._stops, self._rungs = stops, [Rung(epoch) for epoch in stops]
        self._doublings = math.log2(factor or 2)
        self._trials: list[_Trial] = []
        self._named: dict[str, _Trial] = {}
        self._leaders: list[_Trial] = []
        self._between: dict[int, _Trial] = {}  # paused on the way to a rung, which they have already earned

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        state = self._state(trial)
        if epoch < 1:
            return
        self._wake(state)
        value = value if math.isfinite(value) else math.inf
        improved = state.best.update(value, epoch)
        state.peaked = math.isfinite(value) and not improved
        state.epoch = epoch
        before = self._rungs[state.level].values[state.number] if state.level >= 0 else None
        while state.level < 0 or self._stops[state.level] < min(epoch, self.epochs):
            if state.level >= 0:
                self._rungs[state.level].promoted.add(state.number)
            if self._stops[state.level + 1] > epoch:
                break
            state.level += 1
            finite_train = train if train is not None and math.isfinite(train) else math.inf
            self._rungs[state.level].add(state.number, value, before, finite_train)
        if state.level > 0 and state.best.value < math.inf:
            rivals = [other for other in self._leaders if other is not state]
            self._leaders = sorted([*rivals, state], key=lambda other: (other.best.value, other.number))[:_LEADERS]

    def end(self, trial: str) -> None:
        if state := self._named.get(trial):
            self._wake(state)
            state.ended = True
            if state.level >= 0 and state.number in (rung := self._rungs[state.level]).promoted:
                # A trial that stops past its peak has had its turn. One that fails leaves its place to another.
                if state.peaked:
                    rung.settled.add(state.number)
                else:
                    rung.promoted.remove(state.number)

    def review(self, trial: str, epoch: int) -> None:
        state = self._state(trial)
        state.epoch = max(state.epoch, epoch)
        if state.epoch >= self.epochs:
            return
        state.paused, state.ended = True, False
        if state.level < 0 or state.number in self._rungs[state.level].promoted:
            self._between[state.number] = state
        else:
            self._rungs[state.level].wait(state.number)

    def choose(self, budget: RemainingBudget) -> Job | NewTrial | None:
        left = math.inf if budget.epochs is None else budget.epochs
        trusts = self._trusts()
        terms = self._terms(budget, left, trusts)
        shares = self._shares(terms, trusts)
        closing = budget.trials == 0 or left <= self._cost_to_finish(terms, shares, 0)
        state = next(iter(self._between.values()), None)
        if state is None:
            state = self._due_at_close(terms, shares, trusts) if closing else self._due(shares, trusts)
        if state is None and closing and terms is _LEAN:
            state = self._runner_up(shares, trusts)

        idle = state is None and budget.trials == 0
        after = left - (self._next_stop(state.epoch) - state.epoch if state else self._stops[0])
        # The budget may be wall time, of which one trial can use only one worker's part.
        reserve = max(budget.workers, _SLACK)
        if (idle or after < reserve * self.epochs) and (leader := self._leader(left)):
            if leader.paused and (idle or after < reserve * self._owed(leader)):
                state = leader
            elif not leader.paused and max(after, 0) < self._owed(leader):
                return None
        if state is None:
            return None if idle else NewTrial(self._stops[0])
        self._wake(state)
        if state.level >= 0:
            self._rungs[state.level].promoted.add(state.number)
        state.until = self._next_stop(state.epoch)
        return Job(state.name, state.until)

    def why_paused(self, trial: str) -> str:
        state = self._named.get(trial)
        if state is None or state.level < 0 or state.number in self._between:
            epoch = state.epoch if state else 0
            return f"stopped at epoch {epoch} on its way to epoch {self._next_stop(epoch)}, and goes on first"
        rung = self._rungs[state.level]
        trust = self._trusts()[min(state.level, len(self._rungs) - 2)]
        place = rung.ahead_of(state.number, trust) + 1
        basis = "value and trend" if state.level else "value"
        if math.isinf(rung.values[state.number]):
            basis = "a value that is not finite"
        elif trust < 1 and rung.agreement is not None:
            basis = "value, trend and training metric" if state.level else "value and training metric"
        ranked = f"ranked {place} of {len(rung)} at epoch {rung.epoch} by {basis}"
        if place <= len(rung.promoted):
            return f"{ranked}; {len(rung.promoted)} went on, some chosen before the ranking stood as it does now"
        return f"{ranked}; {len(rung.promoted)} went on" if rung.promoted else f"{ranked}; none has gone on yet"

    def findings(self) -> str | None:
        first = self._rungs[0]
        # The deepest rung with enough trials for a rate to mean something, or else with any pair at all.
        deep = [rung for rung in self._rungs[1:] if len(rung) >= 5] or [r for r in self._rungs[1:2] if len(r) >= 2]
        if not deep or not self._leaders:
            return None
        early, late = np.array([(first.values[number], value) for number, value in deep[-1].values.items()]).T
        ahead = early[:, None] < early
        wrong, pairs = int((ahead & (late[:, None] > late)).sum()), int(ahead.sum())
        went_on = (state for state in self._trials if state.level > 0)
        leader = min(went_on, key=lambda state: (state.best.value, state.best.at or 0))  # ties as on the leaderboard
        place = 1 + sum(value < first.values[leader.number] for value in first.values.values())
        sentences = [
            f"Rank at epoch {first.epoch} proved wrong by epoch {deep[-1].epoch} for {wrong} of {pairs} pairs "
            f"of trials ({wrong / pairs:.0%})."
            if pairs
            else f"The {len(late)} trials that reached epoch {deep[-1].epoch} were tied at epoch {first.epoch}.",
            f"Trial {leader.name}, the best to go on, ranked {place} of {len(first)} at epoch {first.epoch}.",
        ]
        if self._trusts()[0] < 0.5:
            sign = "Most trials got worse" if first.agreement is None else "Training and validation disagreed"
            sentences.append(f"{sign} early on, so more trials were continued.")
        return " ".join(sentences)

    def _state(self, trial: str) -> _Trial:
        if trial not in self._named:
            self._named[trial] = _Trial(trial, len(self._trials))
            self._trials.append(self._named[trial])
        return self._named[trial]

    def _wake(self, state: _Trial) -> None:
        if state.paused:
            state.paused = False
            self._between.pop(state.number, None)
            self._rungs[state.level].wake(state.number)

    def _next_stop(self, epoch: int) -> int:
        return self._stops[min(bisect_right(self._stops, epoch), len(self._stops) - 1)]

    def _trusts(self) -> list[float]:
        """For each rung short of the horizon, from 0 to 1: does the metric tell trials that learn from the rest?

        While models memorise, validation favours those that have learnt least. That shows as disagreement
        with the training metric at this rung, an earlier one or the next; failing one, as trials getting worse.
        """
        if len(self._rungs) < 2:
            return []
        lowest = self._rungs[0].agreement
        if lowest is None:
            lowest = _FULL_AGREEMENT + self._rungs[1].progress
        trusts = []
        for rung in self._rungs[1:]:
            if (agreement := rung.agreement) is not None:
                lowest = min(lowest, agreement)
            trusts.append(min(max(lowest / _FULL_AGREEMENT, 0.0), 1.0))
        return trusts

    def _shares(self, terms: _Terms, trusts: list[float]) -> list[float]:
        """The share of each rung to continue: wider where trust is low, or where the leaders once stood far back."""
        shares = []
        for level, trust in enumerate(trusts):
            rung = self._rungs[level]
            stood = [rung.ahead_of(leader.number) / len(rung) for leader in self._leaders if leader.level > level]
            learnt = (_LEAN.trusted + _MARGIN * sum(stood)) / (1 + len(stood))
            share = max(terms.wary + (terms.trusted - terms.wary) * trust, min(learnt, terms.wary))
            shares.append(share**self._doublings)
        return shares

    def _terms(self, budget: RemainingBudget, left: float, trusts: list[float]) -> _Terms:
        """Generous terms, if the number of trials is fixed and the epochs can pay for them."""
        if budget.trials is None:
            return _LEAN
        total = len(self._trials) + budget.trials
        terms = replace(_GENEROUS, finalists=max(math.isqrt(total), min(budget.workers, total // 3), 1))
        if left == math.inf or self._cost_to_finish(terms, self._shares(terms, trusts), budget.trials) <= left:
            return terms
        return _LEAN

    def _fewest(self, terms: _Terms, above: Rung) -> float:
        """How many go on to a rung at the least. Generous terms cut no rung that costs less than the final one."""
        return 1 if terms is _LEAN else terms.finalists * max(1, self.epochs / (2 * above.epoch))

    def _cost_to_finish(self, terms: _Terms, shares: list[float], new: int) -> float:
        """The epochs that it takes to start `new` more trials, and to carry every rung's share to the horizon."""
        cost, arriving = float(new * self._stops[0]), float(new)
        for rung, above, share in zip(self._rungs, self._rungs[1:], shares, strict=False):
            count = len(rung) + arriving
            more = max(max(share * count, min(self._fewest(terms, above), count)) - len(rung.promoted), 0)
            if more < 1 and rung.front in rung.waiting:
                more = 1
            lasting = (len(above) + 1) / (len(above) + len(rung.settled) + 1)  # the rest stop half way, on average
            cost += more * (above.epoch - rung.epoch) * (1 + lasting) / 2
            arriving = lasting * (more + max(len(rung.promoted) - len(rung.settled) - len(above), 0))
        return cost

    def _due(self, shares: list[float], trusts: list[float]) -> _Trial | None:
        """From the highest rung with a free place: deep results show soonest how far rank can be trusted."""
        for level in reversed(range(len(shares))):
            rung = self._rungs[level]
            if rung.waiting and len(rung.promoted) + 1 <= shares[level] * len(rung):
                return self._trials[rung.first_waiting(trusts[level])]
        return None

    def _due_at_close(self, terms: _Terms, shares: list[float], trusts: list[float]) -> _Trial | None:
        """From the lowest rung first, so that each rung above is complete when its places are given out."""
        for rung, above, share, trust in zip(self._rungs, self._rungs[1:], shares, trusts, strict=False):
            if rung.waiting:
                places = int(max(share * len(rung), self._fewest(terms, above)) + 0.5)
                number = rung.first_waiting(trust)
                if len(rung.promoted) < places or rung.ahead_of(number, trust) < (1 if terms is _LEAN else places):
                    return self._trials[number]
        return None

    def _runner_up(self, shares: list[float], trusts: list[float]) -> _Trial | None:
        """For budget left over at the close: the next trial of the rung that is least over its share."""
        excess = {
            level: (len(rung.promoted) + 1) / (shares[level] * len(rung))
            for level, rung in enumerate(self._rungs)
            if rung.waiting
        }
        if not excess:
            return None
        level = min(excess, key=excess.__getitem__)
        return self._trials[self._rungs[level].first_waiting(trusts[level])]

    def _leader(self, left: float) -> _Trial | None:
        """The best trial that has finished or still can.

        Once several have ended past their peak, a stopping rule is at work, and that is how trials finish.
        """
        early = sum(state.ended and state.peaked for state in self._trials) >= _LEADERS
        able = (
            state
            for state in self._trials
            if state.best.value < math.inf
            and (state.epoch >= self.epochs or (early and state.peaked) if state.ended else self._owed(state) <= left)
        )
        return min(able, key=lambda state: (state.best.value, -state.epoch), default=None)

    def _owed(self, state: _Trial) -> int:
        """The epochs from here to the horizon that no piece has been promised."""
        if state.ended:
            return 0
        return self.epochs - (state.epoch if state.paused else max(state.epoch, state.until))
