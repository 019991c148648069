"""Two sweeps side by side: which found the better configuration at equal compute, and how surely."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from latebloom.errors import InputError, SearchError
from latebloom.results.contender import Contender, Repeats, contender
from latebloom.results.equal_compute import UNITS, Unit, cut_back, fair_unit, spent
from latebloom.results.formatting import count_of
from latebloom.results.gap import Gap, gap_between
from latebloom.results.sweep_differences import Difference, sweep_differences
from latebloom.storage.state import SweepState

Outcome = Literal["better", "tie", "uncertain"]


@dataclass(frozen=True)
class Side:
    label: str  # as the user named it
    state: SweepState


@dataclass(frozen=True)
class Matchup:
    """The two sweeps' best configurations at one point."""

    contenders: tuple[Contender | None, Contender | None]
    values: tuple[float | None, float | None]  # the means behind `gap`, or else the values in the search
    gap: Gap | None
    outcome: Outcome
    ahead: str | None  # the sweep with the better value, however slightly
    verdict: str

    @property
    def winner(self) -> str | None:
        return self.ahead if self.outcome == "better" else None


@dataclass(frozen=True)
class Comparison:
    sides: tuple[Side, Side]
    unit: Unit  # the one that decides
    why_unit: str
    budgets: dict[Unit, float]  # what the shorter search spent
    at_equal: dict[Unit, Matchup]
    at_end: Matchup
    differences: list[Difference]
    notes: list[str]


def compare_sweeps(a: Side, b: Side, unit: Unit | None = None) -> Comparison:
    _refuse_unlike_goals(a, b)
    final = contender(a.state, a.state), contender(b.state, b.state)
    for side, best in zip((a, b), final, strict=True):
        if best is None:
            raise SearchError(
                f"{side.label} ({side.state.status}) has no trial with a usable {side.state.metric}, so there is "
                "nothing to compare. `latebloom status` says what became of its trials."
            )
    unit, why_unit = (unit, "you asked for them") if unit else fair_unit(a.state, b.state)
    budgets = {each: min(spent(a.state, each), spent(b.state, each)) for each in UNITS}
    at_equal = {each: _match_at(a, b, each, budget) for each, budget in budgets.items()}
    at_end = _match(a, b, *final)
    differences = sweep_differences(a.state, b.state)
    notes = [*_notes_on_cut(a, b, unit, at_equal, at_end), *_notes_on_sweeps(a, b, differences)]
    return Comparison((a, b), unit, why_unit, budgets, at_equal, at_end, differences, notes)


def _refuse_unlike_goals(a: Side, b: Side) -> None:
    metric = a.state.metric
    if metric != b.state.metric:
        raise InputError(
            f"{a.label} is ranked by {metric} and {b.label} by {b.state.metric}, so neither can be called better. "
            "Run both with one metric, or see each winner's other scores with `latebloom eval NAME`."
        )
    if a.state.sign != b.state.sign:
        low, high = (a, b) if a.state.sign > 0 else (b, a)
        raise InputError(
            f"{low.label} minimises {metric} and {high.label} maximises it, so one of them looked for the worst "
            "configuration. Run that one again with the right mode, under a new name."
        )


def _match_at(a: Side, b: Side, unit: Unit, budget: float) -> Matchup:
    first, second = ((cut_back(side.state, unit, budget), side.state) for side in (a, b))
    leaders = _match(a, b, contender(*first), contender(*second))
    # The longer search would have confirmed a stand-in or something better. So one can win for it, but not lose.
    stand_ins = _match(a, b, contender(*first, stand_in=True), contender(*second, stand_in=True))
    longer = a if spent(a.state, unit) > budget else b
    return stand_ins if stand_ins.winner == longer.label else leaders


def _match(a: Side, b: Side, first: Contender | None, second: Contender | None) -> Matchup:
    contenders = first, second
    if first is None or second is None:
        values = (first.value if first else None, second.value if second else None)
        if first is second:
            return Matchup(contenders, values, None, "uncertain", None, "Neither had a result yet.")
        ahead, behind = (a, b) if first else (b, a)
        return Matchup(contenders, values, None, "uncertain", ahead.label, f"{behind.label} had no result yet.")

    repeats = chosen_repeats(first, second)
    gap = None
    if repeats:
        gap = gap_between(repeats[0].values, repeats[1].values, (repeats[0].choices, repeats[1].choices))
    own, other = gap.means if gap else (first.value, second.value)
    if own == other:
        verdict = f"A tie: both have {a.state.metric} {own:.5g}{'' if gap else ', without repeats'}."
        return Matchup(contenders, (own, other), gap, "tie", None, verdict)

    place = 0 if a.state.sign * own < a.state.sign * other else 1
    leader = (a, b)[place].label
    lead = f"{abs(other - own):.3g} in {a.state.metric}"
    outcome: Outcome = "uncertain"
    if gap is None or repeats is None:
        named = ((a.label, first), (b.label, second))
        lacking = [f"{label}'s {best.trial}" for label, best in named if not _has_repeats(best)]
        verdict = (
            f"Undecided: {leader} is ahead by {lead}, but that may be luck. "
            f"There is only one seed of {' and of '.join(lacking)}."
        )
    else:
        outcome, verdict = _judged(gap, leader, lead, repeats[place], repeats[1 - place], flip=other < own)
    return Matchup(contenders, (own, other), gap, outcome, leader, verdict)


def _is_enough(repeats: Repeats | None) -> bool:
    return repeats is not None and len(repeats.values) > 1


def _has_repeats(best: Contender) -> bool:
    return _is_enough(best.reruns) or _is_enough(best.members)


def chosen_repeats(first: Contender, second: Contender) -> tuple[Repeats, Repeats] | None:
    """Fresh seeds before the search's own folds, and like with like before unlike."""
    for own, other in (
        (first.reruns, second.reruns),
        (first.members, second.members),
        (first.reruns, second.members),
        (first.members, second.reruns),
    ):
        if own and other and _is_enough(own) and _is_enough(other):
            return own, other
    return None


def _judged(gap: Gap, leader: str, lead: str, own: Repeats, other: Repeats, flip: bool) -> tuple[Outcome, str]:
    """`own` are the leader's. With `flip`, the gap is negated so that the lead is positive."""
    noun = "seeds" if own.kind == other.kind == "reruns" else "repeats"
    basis = f"{gap.counts[0]} paired {noun}" if gap.paired else f"{gap.counts[0]} and {gap.counts[1]} unpaired {noun}"
    if gap.adjusted is None:
        return "uncertain", (
            f"Undecided: {leader} is ahead by {lead} on {basis}, but by the same on each, so they cannot measure "
            "chance. Check that the seed or fold reaches the code, or use a finer metric."
        )
    low, high = (-gap.adjusted.high, -gap.adjusted.low) if flip else (gap.adjusted.low, gap.adjusted.high)
    allowing = f", widened for picking the best of {gap.choices}" if gap.choices > 1 else ""
    measured = f"{lead} on {basis} (95% interval {low:.3g} to {high:.3g}{allowing})"
    if not gap.is_clear:
        return "tie", f"A tie: {leader} is ahead by {measured}, which chance can explain."
    if own.failed * (other.failed + len(other.values)) > other.failed * (own.failed + len(own.values)):
        return "uncertain", (
            f"Undecided: {leader} is ahead by {measured}, but that leaves out "
            f"{count_of(own.failed, 'seed')} on which it failed, and the other failed less often."
        )
    return "better", f"{leader} is better, by {measured}."


def _notes_on_cut(a: Side, b: Side, unit: Unit, at_equal: dict[Unit, Matchup], at_end: Matchup) -> Iterator[str]:
    for side, then, now in zip((a, b), at_equal[unit].contenders, at_end.contenders, strict=True):
        assert now is not None
        if then and then.trial != now.trial:
            yield f"At equal compute the best of {side.label} was {then.trial}. In the end it was {now.trial}."
        if now.reruns and now.reruns.failed:
            yield f"{side.label}'s {now.trial} gave no usable value on {count_of(now.reruns.failed, 'fresh seed')}."
    by_seconds, by_epochs = at_equal["seconds"].ahead, at_equal["epochs"].ahead
    if by_seconds and by_epochs and by_seconds != by_epochs:
        yield f"The unit matters: {by_seconds} is ahead at equal seconds, and {by_epochs} at equal epochs."
    if at_end.gap and not at_equal[unit].gap:
        shorter, longer = sorted((a, b), key=lambda side: spent(side.state, unit))
        yield f"For an interval at equal compute, extend {shorter.label} until it has spent as much as {longer.label}."
    without = [side.label for side in (a, b) if not side.state.sweep["search"]["confirm"]]
    if without and at_end.outcome == "uncertain":
        yield f"For an interval, run {' and '.join(without)} again with search.confirm.seeds=5, which adds reruns."


def _notes_on_sweeps(a: Side, b: Side, differences: list[Difference]) -> Iterator[str]:
    if a.state.id == b.state.id:
        yield "These are one sweep, or copies of one, so they share their trials."
    for side in (a, b):
        if side.state.status != "finished":
            yield f"{side.label} has not finished ({side.state.status}), so its end is only how far it has come."
        if side.state.warnings.keys() & {"edited", "edited_while_running"}:
            yield f"{side.label}'s code was edited along the way, so some of its trials ran another version."
        if sources := side.state.sweep["search"].get("learn_from"):
            yield f"{side.label} learnt from {', '.join(sources)}, whose compute is not counted as its own."
    if any(len(side.state.sweep.get("objectives") or ()) > 1 for side in (a, b)):
        yield f"Only one objective, {a.state.metric}, is compared. `latebloom status` shows a sweep's front."
    keys = {difference.key.partition(".")[0] for difference in differences if difference.kind == "setting"}
    if "constraints" in keys:
        yield "The constraints differ, and each sweep's best meets only its own."
    if any(difference.key == "loop.steps_per_epoch" for difference in differences):
        yield "loop.steps_per_epoch differs, so equal epochs are not equal work."
    if "one_result" in keys:
        yield "One sweep counts each trial's last value and the other its best, and an epoch of the first is a trial."
    if keys & {"task", "task_args"} or any(difference.kind == "code" for difference in differences):
        yield f"The code or its arguments differ. This holds only if both measure {a.state.metric} on the same data."
