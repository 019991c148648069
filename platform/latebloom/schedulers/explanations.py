"""What `promote` says of its rungs: why a trial waits, and how far early results could be trusted."""

import math
from bisect import bisect_left, bisect_right, insort

from latebloom.schedulers.rung import Order, Rung


def why_waiting(rung: Rung, number: int, order: Order, is_first: bool, is_catching_up: bool) -> str:
    place = rung.ahead_of(number, order) + 1
    if math.isinf(rung.values[number]):
        basis = "a value that is not finite"
    elif order.trust < 1 and rung.agreement is not None:
        basis = "value and training metric" if is_first else "value, trend and training metric"
    else:
        basis = "value" if is_first else "value and trend"
    if order.by_cost and rung.has_costs and math.isfinite(rung.values[number]):
        basis += ", weighed by the time that an epoch takes"
    ranked = f"ranked {place} of {len(rung)} at epoch {rung.epoch} by {basis}"
    if is_catching_up:
        return f"{ranked}; it is catching up with the leader, and would go on given more time"
    if not rung.promoted:
        return f"{ranked}; none has gone on yet"
    if place <= len(rung.promoted):
        if is_first:
            return f"{ranked}; {len(rung.promoted)} went on, but the ranking has changed since"
        return f"{ranked}; {len(rung.promoted)} went on, for their rank at the time or because they were catching up"
    return f"{ranked}; {len(rung.promoted)} went on"


def rank_findings(rungs: list[Rung], leader: tuple[str, int] | None, trusts: list[float]) -> str | None:
    """`leader` is the name and number of the best trial that reached the second rung."""
    first = rungs[0]
    deep = _deepest_comparable_rung(rungs)
    if deep is None or not any(math.isfinite(value) for value in rungs[1].values.values()):
        return None
    pairs, wrong = _pairs_and_reversals([(first.values[number], value) for number, value in deep.values.items()])
    if pairs:
        sentences = [
            f"Rank at epoch {first.epoch} proved wrong by epoch {deep.epoch} for {wrong} of {pairs} pairs "
            f"of trials ({wrong / pairs:.0%})."
        ]
    else:
        sentences = [f"The {len(deep)} trials that reached epoch {deep.epoch} were tied at epoch {first.epoch}."]
    if leader:
        name, number = leader
        place = 1 + sum(value < first.values[number] for value in first.values.values())
        sentences.append(
            f"The best of the trials that reached epoch {rungs[1].epoch} is {name}, "
            f"which ranked {place} of {len(first)} at epoch {first.epoch}."
        )
    if trusts[0] < 0.5:
        sign = "Most trials got worse" if first.agreement is None else "Training and validation disagreed"
        sentences.append(f"{sign} early on, so more trials were continued.")
    return " ".join(sentences)


def _deepest_comparable_rung(rungs: list[Rung]) -> Rung | None:
    """The deepest rung with enough trials for a rate to mean something, or else the second, if it has a pair."""
    for rung in reversed(rungs[1:]):
        if len(rung) >= 5:
            return rung
    if len(rungs) > 1 and len(rungs[1]) >= 2:
        return rungs[1]
    return None


def _pairs_and_reversals(values: list[tuple[float, float]]) -> tuple[int, int]:
    """Of (early, late) values: the pairs that differ early, and how many of those are the other way round late."""
    ordered = sorted(values)
    earlies = [early for early, _ in ordered]
    pairs = sum(bisect_left(earlies, early) for early in earlies)
    reversals = 0
    lates: list[float] = []
    for _, late in ordered:
        reversals += len(lates) - bisect_right(lates, late)
        insort(lates, late)
    return pairs, reversals
