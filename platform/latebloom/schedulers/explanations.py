"""What `promote` says of its rungs: why a trial waits, and how far early results could be trusted."""

import math
from bisect import bisect_left, bisect_right, insort

from latebloom.schedulers.rung import Order, Rung


def why_waiting(rung: Rung, number: int, order: Order, is_first: bool, is_catching_up: bool) -> str:
    place = rung.ahead_of(number, order) + 1
    basis = _basis(rung, number, order, is_first)
    ranked = f"at epoch {rung.epoch} it ranked {place} of {len(rung)}{basis}"
    continued = len(rung.promoted)
    if is_catching_up:
        return f"{ranked}; it is catching up with the leader, and would train further given more time"
    if len(rung) == 1:
        return f"at epoch {rung.epoch} it waits for other trials to compare it with"
    if not continued:
        return f"{ranked}, and no trial had trained further yet"
    further = f"{ranked}, and {continued} trained further"
    if place > continued:
        return further
    if is_first:
        return f"{further}; some were chosen before it ranked this high"
    return f"{further}; they ranked higher when they were chosen, or were improving faster"


def _basis(rung: Rung, number: int, order: Order, is_first: bool) -> str:
    """What the rank goes by, where that is more than the metric."""
    if math.isinf(rung.values[number]):
        return " (its value was not finite)"
    counted = [] if is_first else ["its trend"]
    if order.trust < 1 and rung.agreement is not None:
        counted.append("its training score")
    if order.by_cost and rung.has_costs:
        counted.append("its time per epoch")
    return f" (counting {' and '.join(counted)})" if counted else ""


def rank_findings(rungs: list[Rung], leader: tuple[str, int] | None, trusts: list[float]) -> str | None:
    """`leader` is the name and number of the best trial that reached the second rung."""
    first = rungs[0]
    deep = _deepest_comparable_rung(rungs)
    if deep is None or not any(math.isfinite(value) for value in rungs[1].values.values()):
        return None
    pairs, wrong = _pairs_and_reversals([(first.values[number], value) for number, value in deep.values.items()])
    if pairs and not wrong:
        sentences = [
            f"Early results: the order at epoch {first.epoch} held to epoch {deep.epoch} "
            f"({pairs} of {pairs} pairs of trials)."
        ]
    elif pairs:
        sentences = [
            f"Early results: in {wrong} of {pairs} pairs of trials ({wrong / pairs:.0%}), the one that was ahead at "
            f"epoch {first.epoch} was behind at epoch {deep.epoch}."
        ]
    else:
        sentences = [
            f"Early results: the {len(deep)} trials that reached epoch {deep.epoch} tied at epoch {first.epoch}."
        ]
    if leader:
        name, number = leader
        place = 1 + sum(value < first.values[number] for value in first.values.values())
        sentences.append(
            f"{name}, which later had the best value, ranked {place} of {len(first)} at epoch {first.epoch}."
        )
    if trusts[0] < 0.5:
        sign = "Most trials got worse" if first.agreement is None else "Training and validation disagreed"
        sentences.append(f"{sign} early on, so more trials than usual trained further.")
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
