"""Pause trials at rungs, and continue the best of each rung and any trial that is catching up with the leader."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace

from latebloom.config.best import Best
from latebloom.schedulers.base import Job, NewTrial, RemainingBudget, Scheduler
from latebloom.schedulers.explanations import rank_findings, why_waiting
from latebloom.schedulers.pace import Lead, Streak
from latebloom.schedulers.pause_cost import Unpruned, is_costly
from latebloom.schedulers.rung import Order, Rung
from latebloom.schedulers.standings import Standings

_FIRST_LOOK = 64  # the first rung is at most this many times shorter than the horizon, to a power of two
_LEADERS = 3
# If rank said nothing, leaders would come from half way down the fraction. So a margin above 2 widens a useless cut.
_MARGIN = 2.5
_PEAK = 1.5  # A trial has peaked once it has trained this many times as long as its best took.
_SLACK = 1.25  # on the epochs kept for the leader, since a live budget in epochs is an estimate
_AT_ONCE = 0.25  # of the epochs left: the most that stacks may have under way
_FULL_AGREEMENT = 0.5  # Kendall's tau when three pairs in four agree; noise alone keeps it short of 1


@dataclass(frozen=True)
class _Policy:
    """The fractions of a rung that go on, for each doubling of the epoch, and how many trials are to finish."""

    trusted: float
    wary: float
    finalists: int


# When epochs are the limit, what is saved buys more configurations.
# The wary fraction costs about a fifth of no pruning.
_LEAN = _Policy(trusted=1 / 3, wary=0.7, finalists=1)
# When trials are, it buys nothing. At a half every rung costs the same, and the wary fraction still saves most.
_GENEROUS = _Policy(trusted=1 / 2, wary=0.8, finalists=1)


@dataclass
class _Trial:
    name: str
    number: int
    epoch: int = 0
    until: int = 0  # of the last job given out
    level: int = -1  # of the last rung reached
    best: Best = field(default_factory=Best)  # after epoch 0
    peaked: bool = False  # its last value is finite, and no better than an earlier one
    paused: bool = False
    lost_epochs: int = 0  # that it would train again, as its checkpoint is gone
    resumed_at: int | None = None  # the epoch of its last pause
    ended: bool = False
    failed: bool = False
    streak: Streak = field(default_factory=Streak)
    timed_epochs: int = 0
    seconds: float = 0.0  # that those took

    @property
    def epoch_seconds(self) -> float | None:
        return self.seconds / self.timed_epochs if self.timed_epochs else None


def _rung_epochs(horizon: int, grace: int | None, factor: float) -> list[int]:
    # By default, the largest power of two that is at most horizon / _FIRST_LOOK, or else 1.
    first = grace or 2 ** max((horizon // _FIRST_LOOK).bit_length() - 1, 0)
    epochs = [min(first, horizon)]
    while epochs[-1] < horizon:
        following = max(round(epochs[-1] * factor), epochs[-1] + 1)
        epochs.append(min(following, horizon))
    return epochs


class Promote(Scheduler):
    """Rungs lie at `grace` times the powers of `factor`, and at the horizon. No trial is ever pruned."""

    def __init__(self, epochs: int, grace: int | None = None, factor: float | None = None) -> None:
        super().__init__(epochs)
        factor = factor or 2
        self._stops = _rung_epochs(epochs, grace, factor)
        self._rungs = [Rung(epoch) for epoch in self._stops]
        self._latest_policy = _GENEROUS
        self._doublings = math.log2(factor)
        self._unpruned = Unpruned(epochs)
        self._trials: list[_Trial] = []
        self._by_name: dict[str, _Trial] = {}
        # These three hold no trial that has failed.
        self._went_on = Standings()  # reached the second rung
        self._contenders = Standings()  # finished or still can, at a cost of the epochs to the horizon
        self._past_peak = Standings()  # ended after their best epoch
        self._changed: set[int] = set()  # since the last two were brought up to date
        self._between_rungs: dict[int, _Trial] = {}  # paused on the way to a rung, which they have already earned
        self._is_waiting_for_stack = False
        self._under_way: dict[int, int] = {}  # the epoch that each trial with a job trains to
        self._timed_epochs = 0
        self._seconds = 0.0

    @property
    def avoids_pauses(self) -> bool:
        return is_costly(self.pause_cost, self._stops)

    def spend(self, trial: str, epochs: int, seconds: float) -> None:
        state = self._trial(trial)
        if 0 < seconds < math.inf:
            state.timed_epochs += epochs
            state.seconds += seconds
            self._timed_epochs += epochs
            self._seconds += seconds

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        state = self._trial(trial)
        if epoch < 1:
            return
        self._wake(state)
        value = value if math.isfinite(value) else math.inf
        improved = state.best.update(value, epoch)
        state.peaked = math.isfinite(value) and not improved
        state.epoch = epoch
        is_at_rung = state.level + 1 < len(self._stops) and self._stops[state.level + 1] <= epoch
        state.streak.add(epoch, value, is_at_rung)
        before = self._rungs[state.level].values[state.number] if state.level >= 0 else None
        while state.level < 0 or self._stops[state.level] < min(epoch, self.epochs):
            if state.level >= 0:
                self._rungs[state.level].promoted.add(state.number)
            if self._stops[state.level + 1] > epoch:
                break
            state.level += 1
            finite_train = train if train is not None and math.isfinite(train) else math.inf
            pace = state.streak.pace(self.epochs)
            self._rungs[state.level].add(state.number, value, before, finite_train, pace, state.epoch_seconds)
        if state.level > 0 and state.best.value < math.inf and not state.failed:
            self._went_on.put(state.number, state.best.value)

    def fail(self, trial: str) -> None:
        state = self._by_name.get(trial)
        if state is None or state.failed:
            return
        self._wake(state)
        state.failed = True
        self._went_on.discard(state.number)
        reached = self._rungs[: state.level + 1]
        for rung in reached:
            rung.rank_last(state.number)
        # It leaves to another the place on which it failed, which is the one before if it failed on arriving.
        on_arrival = state.epoch >= self.epochs or any(math.isinf(rung.values[state.number]) for rung in reached[-1:])
        for rung in reached[-2:] if on_arrival else reached[-1:]:
            rung.promoted.discard(state.number)
            rung.settled.discard(state.number)

    def end(self, trial: str) -> None:
        state = self._by_name.get(trial)
        if state is None:
            return
        self._wake(state)
        self._under_way.pop(state.number, None)
        if not state.ended:
            self._unpruned.add_ending(state.epoch, state.failed)
        state.ended = True
        if state.level < 0:
            return
        rung = self._rungs[state.level]
        if state.number in rung.promoted:
            # A trial that stops past its peak has used its place. Any other leaves its place to the next.
            if state.peaked:
                rung.settled.add(state.number)
            else:
                rung.promoted.remove(state.number)

    def lose(self, trial: str, kept_epochs: int) -> None:
        state = self._by_name.get(trial)
        if state is None or not state.paused:
            return
        state.lost_epochs = max(state.epoch - kept_epochs, 0)
        self._changed.add(state.number)
        if state.level >= 0 and state.number in self._rungs[state.level].waiting:
            self._rungs[state.level].lost.add(state.number)

    def review(self, trial: str, epoch: int) -> Job | None:
        state = self._trial(trial)
        self._changed.add(state.number)
        self._under_way.pop(state.number, None)
        state.epoch = max(state.epoch, epoch)
        if state.epoch >= self.epochs:
            return None
        if self.avoids_pauses and self._has_just_resumed(state):
            return self._continue(state)
        # Where epochs are the limit, the search takes as long either way, and a pause only has its price.
        is_racing = self.avoids_pauses and self._latest_policy is not _LEAN
        if is_racing and self._leader(math.inf) is state:
            return self._continue(state)
        if (is_racing or self.restarts) and self._goes_on_in_place(state):
            return self._continue(state)
        state.paused = True
        state.ended = False
        if state.level < 0 or state.number in self._rungs[state.level].promoted:
            self._between_rungs[state.number] = state
        else:
            self._rungs[state.level].wait(state.number)
        return None

    def _has_just_resumed(self, state: _Trial) -> bool:
        """Rungs are passed over until it has trained for as long as its pause took."""
        is_recent = state.resumed_at is not None and state.epoch - state.resumed_at < self.pause_cost
        return is_recent and (state.level < 0 or math.isfinite(self._rungs[state.level].values[state.number]))

    def _goes_on_in_place(self, state: _Trial) -> bool:
        """A pause would cost too much, so it waits for no free place if it is among those that go on."""
        if state.level < 0 or state.number in self._rungs[state.level].promoted:
            return True
        rung = self._rungs[state.level]
        if math.isinf(rung.values[state.number]):
            return False
        trusts = self._trusts()
        policy = self._latest_policy
        places = max(self._fractions(policy, trusts)[state.level] * len(rung), 1)
        if self._went_on.best(1) == [state.number] or rung.is_catching_up(state.number, self._lead()):
            return True
        return rung.ahead_of(state.number, self._order(trusts[state.level])) + 0.5 < places

    def _continue(self, state: _Trial) -> Job:
        if state.paused:
            state.resumed_at = state.epoch
        self._wake(state)
        if state.level >= 0:
            self._rungs[state.level].promoted.add(state.number)
        state.until = self._under_way[state.number] = self._next_stop(state.epoch)
        return Job(state.name, state.until)

    def _price(self, state: _Trial) -> int:
        """In whole epochs, what a paused trial costs before it is back where it was."""
        repeated = state.epoch if self.restarts else state.lost_epochs
        return repeated + (math.ceil(self.pause_cost) if self.avoids_pauses else 0)

    def choose(self, budget: RemainingBudget) -> Job | NewTrial | None:
        epochs_left = math.inf if budget.epochs is None else budget.epochs
        is_rationed = budget.stack > 1 and budget.epochs is not None and bool(self._under_way)
        if is_rationed and len(self._under_way) >= budget.workers and self._epochs_under_way() > _AT_ONCE * epochs_left:
            return None
        state = self._next_to_continue(budget, epochs_left)
        idle = state is None and (budget.trials == 0 or self._is_waiting_for_stack)

        # Keep enough of the budget for the leader to reach the horizon.
        cost = self._stops[0] if state is None else self._next_stop(state.epoch) - state.epoch + self._price(state)
        left_after = epochs_left - cost
        reserve = max(budget.workers * budget.stack if budget.is_wall_time else 1, _SLACK)
        if idle or budget.epochs is not None:
            leader = self._leader(epochs_left)
            if leader is not None:
                needed = self._epochs_to_horizon(leader) * self._slowness(leader)
                if leader.paused and (idle or left_after < reserve * needed):
                    state = leader
                elif not leader.paused and max(left_after, 0) < needed:
                    return None

        if state is None:
            return None if idle or (is_rationed and self._is_too_soon(epochs_left)) else NewTrial(self._stops[0])
        return self._continue(state)

    def epochs_to_finish(self, budget: RemainingBudget) -> float | None:
        trusts = self._trusts()
        policy = self._policy(budget, math.inf if budget.epochs is None else budget.epochs, trusts)
        new = (budget.trials or 0) + sum(state.level < 0 and not state.ended for state in self._trials)
        return self._cost_to_finish(policy, self._fractions(policy, trusts), new) + self._epochs_under_way()

    def _epochs_under_way(self) -> int:
        return sum(until - self._trials[number].epoch for number, until in self._under_way.items())

    def _is_too_soon(self, epochs_left: float) -> bool:
        """Until a trial has finished, nothing shows how many must go on, and stacks would fill up with new ones."""
        all_go_on = [1.0] * (len(self._rungs) - 1)
        return not len(self._rungs[-1]) and self._cost_to_finish(_LEAN, all_go_on, 1) > epochs_left

    def _slowness(self, state: _Trial) -> float:
        """The budget is in epochs at the search's mean pace, and this trial's may take longer."""
        if state.epoch_seconds is None:
            return 1.0
        return max(state.epoch_seconds * self._timed_epochs / self._seconds, 1.0)

    def resume(self, trial: str, epoch: int) -> Job:
        return self._continue(self._trial(trial))

    def rivals_ahead(self, trial: str) -> float:
        state = self._by_name.get(trial)
        if state is None or not state.paused or state.number in self._between_rungs:
            return 0.0
        rung = self._rungs[state.level]
        if rung.is_catching_up(state.number, self._lead()):
            return 0.0
        return rung.fraction_ahead(state.number, self._order(self._trusts()[state.level]))

    def why_paused(self, trial: str) -> str:
        state = self._by_name.get(trial)
        if state is None or state.level < 0 or state.number in self._between_rungs:
            epoch = state.epoch if state else 0
            return f"stopped at epoch {epoch} on its way to epoch {self._next_stop(epoch)}, and is first in line"
        rung = self._rungs[state.level]
        trust = self._trusts()[min(state.level, len(self._rungs) - 2)]
        is_catching_up = rung.is_catching_up(state.number, self._lead())
        return why_waiting(rung, state.number, self._order(trust), not state.level, is_catching_up)

    def findings(self) -> str | None:
        went_on = [self._trials[number] for number in self._went_on.best(len(self._went_on))]
        # Ties fall as on the leaderboard.
        leader = min(went_on, key=lambda state: (state.best.value, state.best.at or 0), default=None)
        return rank_findings(self._rungs, (leader.name, leader.number) if leader else None, self._trusts())

    def _next_to_continue(self, budget: RemainingBudget, epochs_left: float) -> _Trial | None:
        self._is_waiting_for_stack = False
        if self._between_rungs:
            return next(iter(self._between_rungs.values()))
        trusts = self._trusts()
        policy = self._latest_policy = self._policy(budget, epochs_left, trusts)
        fractions = self._fractions(policy, trusts)
        closing = budget.trials == 0 or epochs_left <= self._cost_to_finish(policy, fractions, 0)
        if self.avoids_pauses and policy is not _LEAN:
            leader = self._leader(epochs_left)
            if closing and leader is not None and leader.paused:  # It was paused before the cost was known.
                return leader
            # New trials go first, so that none starts later than it would without pruning.
            in_hand = self._unpruned.time_in_hand(budget, len(self._trials))
            return self._due_at_close(policy, fractions, trusts, in_hand) if closing else None
        if not closing:
            return self._due(fractions, trusts)
        state = self._due_at_close(policy, fractions, trusts)
        if budget.stack > 1 and self._under_way:
            # The last epochs would all be handed out at once, before the results that show who deserves them.
            self._is_waiting_for_stack = state is None or min(self._under_way.values()) <= state.epoch
            return None if self._is_waiting_for_stack else state
        if state is None and policy is _LEAN:
            return self._runner_up(fractions, trusts)
        return state

    def _trial(self, trial: str) -> _Trial:
        if trial not in self._by_name:
            self._by_name[trial] = _Trial(trial, len(self._trials))
            self._trials.append(self._by_name[trial])
        return self._by_name[trial]

    def _wake(self, state: _Trial) -> None:
        self._changed.add(state.number)
        if state.paused:
            state.paused = False
            state.lost_epochs = 0
            self._between_rungs.pop(state.number, None)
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

    def _fractions(self, policy: _Policy, trusts: list[float]) -> list[float]:
        """The fraction of each rung to continue: more where trust is low."""
        fractions: list[float] = []
        for rung, trust in zip(self._rungs, trusts, strict=False):
            fraction = policy.wary + (policy.trusted - policy.wary) * trust
            if not fractions:
                fraction = max(fraction, self._second_looks())
            fractions.append(1.0 if rung.is_tied else fraction**self._doublings)
        return fractions

    def _second_looks(self) -> float:
        """The first rung shows no pace, so more of it go on if leaders start far back, or many trials start slowly."""
        first = self._rungs[0]
        ranks = [first.ahead_of(number, Order()) / len(first) for number in self._went_on.best(_LEADERS)]
        far_back = (_LEAN.trusted + _MARGIN * sum(ranks)) / (1 + len(ranks))
        slow_starts = self._rungs[2].share_not_slowing if len(self._rungs) > 2 else 0.0
        return min(max(far_back, slow_starts), 1.0)

    def _lead(self) -> Lead:
        """The leaders have peaked if most of them have, and the best did so in the first half of the horizon."""
        leaders = [self._trials[number] for number in self._went_on.best(_LEADERS)]
        if not leaders:
            return Lead(math.inf, has_peaked=False)
        peaked = sum(state.peaked and state.epoch >= _PEAK * (state.best.at or 0) for state in leaders)
        is_early = 2 * (leaders[0].best.at or 0) <= self.epochs
        return Lead(leaders[0].best.value, has_peaked=is_early and 2 * peaked > _LEADERS)

    def _order(self, trust: float) -> Order:
        """Seconds count only where time is the limit, so that a fixed number of trials repeats exactly."""
        # Rounded, so that a rung is not put in line again for each result at another.
        return Order(round(trust, 2), by_cost=self._latest_policy is _LEAN)

    def _policy(self, budget: RemainingBudget, epochs_left: float, trusts: list[float]) -> _Policy:
        """The generous policy, if the number of trials is fixed and the epochs can pay for it."""
        if budget.trials is None:
            return _LEAN
        total = len(self._trials) + budget.trials
        policy = replace(_GENEROUS, finalists=max(math.isqrt(total), min(budget.workers, total // 3), 1))
        if epochs_left == math.inf:
            return policy
        cost = self._cost_to_finish(policy, self._fractions(policy, trusts), budget.trials)
        return policy if cost <= epochs_left else _LEAN

    def _fewest(self, policy: _Policy, above: Rung) -> float:
        """The fewest that go on to a rung. The generous policy cuts no rung that costs less than the final one."""
        return 1 if policy is _LEAN else policy.finalists * max(1, self.epochs / (2 * above.epoch))

    def _cost_to_finish(self, policy: _Policy, fractions: list[float], new: int) -> float:
        """The epochs needed to start `new` more trials, and to train every rung's fraction to the horizon."""
        cost = float(new * self._stops[0])
        arriving = float(new)
        for rung, above, fraction in zip(self._rungs, self._rungs[1:], fractions, strict=False):
            count = len(rung) + arriving
            places = max(fraction * count, min(self._fewest(policy, above), count))
            more = max(places - len(rung.promoted), 0)
            if more < 1 and rung.front in rung.waiting:
                more = 1
            lasting = (len(above) + 1) / (len(above) + len(rung.settled) + 1)  # the rest stop half way, on average
            cost += more * (above.epoch - rung.epoch) * (1 + lasting) / 2
            resumed = min(more, len(rung.waiting))
            kept = 0 if self.restarts else len(rung.waiting) - len(rung.lost)  # The likeliest keep their checkpoints.
            cost += max(resumed - kept, 0) * rung.epoch + (resumed * self.pause_cost if self.avoids_pauses else 0)
            arriving = lasting * (more + max(len(rung.promoted) - len(rung.settled) - len(above), 0))
        return cost

    def _due(self, fractions: list[float], trusts: list[float]) -> _Trial | None:
        """From the highest rung with a free place: deep results show soonest how far rank can be trusted."""
        lead = self._lead()
        for level in reversed(range(len(fractions))):
            rung = self._rungs[level]
            if not rung.waiting:
                continue
            places = fractions[level] * len(rung)
            first, ahead = rung.first_waiting(self._order(trusts[level]))
            # Earlier arrivals and trials that are catching up take places, but never keep the very best waiting.
            if len(rung.promoted) + 1 <= places or ahead + 1 <= places / 2:
                return self._trials[first]
            if (number := rung.first_catching_up(lead)) is not None:
                return self._trials[number]
        return None

    def _due_at_close(
        self, policy: _Policy, fractions: list[float], trusts: list[float], in_hand: float = math.inf
    ) -> _Trial | None:
        """From the lowest rung first, so that each rung above is complete when its places are given out."""
        lead = self._lead()
        for rung, above, fraction, trust in zip(self._rungs, self._rungs[1:], fractions, trusts, strict=False):
            if not rung.waiting:
                continue
            places = int(max(fraction * len(rung), self._fewest(policy, above)) + 0.5)
            first, ahead = rung.first_waiting(self._order(trust))
            # A latecomer that ranks this high goes on even if the places are taken.
            top = 1 if policy is _LEAN else places
            has_place = len(rung.promoted) < places or ahead < top
            number = first if has_place else rung.first_catching_up(lead)
            if number is None:
                continue
            if self._price(self._trials[number]) + max(self._unpruned.length, above.epoch) - rung.epoch <= in_hand:
                return self._trials[number]
        return None

    def _runner_up(self, fractions: list[float], trusts: list[float]) -> _Trial | None:
        """For budget left over at the close: the next trial of the rung that is least over its fraction."""
        excess = {
            level: (len(rung.promoted) + 1) / (fractions[level] * len(rung))
            for level, rung in enumerate(self._rungs)
            if rung.waiting
        }
        if not excess:
            return None
        level = min(excess, key=excess.__getitem__)
        first, _ = self._rungs[level].first_waiting(self._order(trusts[level]))
        return self._trials[first]

    def _leader(self, epochs_left: float) -> _Trial | None:
        """The best trial that has finished or still can.

        Once several have ended past their peak, a stopping rule is at work, and that is how trials finish.
        """
        while self._changed:
            self._update_standing(self._trials[self._changed.pop()])
        numbers = self._contenders.best(1, budget=epochs_left)
        if len(self._past_peak) >= _LEADERS:
            numbers += self._past_peak.best(1)
        candidates = [self._trials[number] for number in numbers]
        return min(candidates, key=lambda state: (state.best.value, -state.epoch, state.number), default=None)

    def _update_standing(self, state: _Trial) -> None:
        self._contenders.discard(state.number)
        self._past_peak.discard(state.number)
        if state.failed or state.best.value == math.inf:
            return
        if not state.ended or state.epoch >= self.epochs:
            self._contenders.put(state.number, state.best.value, -state.epoch, cost=self._epochs_to_horizon(state))
        if state.ended and state.peaked:
            self._past_peak.put(state.number, state.best.value, -state.epoch)

    def _epochs_to_horizon(self, state: _Trial) -> int:
        """The epochs from here to the horizon that no job has been promised."""
        if state.ended:
            return 0
        if state.paused:
            return self.epochs - state.epoch + self._price(state)
        return self.epochs - max(state.epoch, state.until)
