"""What the finalists' reruns on fresh, paired seeds show."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from latebloom.results.ranking import finalists, former_finalists, reruns_of
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

LEVEL = 0.95


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Finalist:
    trial: str
    values: list[float | None]  # each seed's best; None where the rerun failed
    interval: Interval | None  # of its mean; None with fewer than two values
    behind: Interval | None  # how much worse than the leader, seed for seed
    tied: bool  # cannot be told from the leader
    diverged: int = 0  # how many of the failed reruns diverged
    infeasible: int = 0  # how many broke a constraint or were skipped; the rest ended in an error

    @property
    def failures(self) -> int:
        """Those that count against it."""
        return self.diverged + self.infeasible


def interval(values: Sequence[float], level: float = LEVEL) -> Interval:
    """Student's t interval for a mean."""
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    count = len(values)
    margin = float(stdtrit(count - 1, (1 + level) / 2)) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


def compare(
    values: dict[str, list[float | None]],
    sign: int,
    diverged: Mapping[str, int] | None = None,
    searched: Mapping[str, float] | None = None,
) -> list[Finalist]:
    """The leader first. A finalist that diverged on more seeds ranks below one that diverged on fewer.

    Any other missing value is an error, which says nothing about the configuration. A finalist with no value at all
    is placed by the one that it had in the search.
    """
    divergences = {name: (diverged or {}).get(name, 0) for name in values}
    sound = {name: [value for value in each if value is not None] for name, each in values.items()}
    means = _comparable_means({name: each for name, each in values.items() if sound[name]})
    scores = {**(searched or {}), **means}
    order = sorted(values, key=lambda name: (divergences[name], sign * scores.get(name, sign * math.inf)))
    # The leader is picked after looking, so any pair could have been the one compared: all share the 5%.
    level = 1 - (1 - LEVEL) / max(math.comb(len(order), 2), 1)
    leader = order[0]
    compared = []
    for name in order:
        pairs = zip(values[name], values[leader], strict=True)
        gaps = [sign * (own - lead) for own, lead in pairs if own is not None and lead is not None]
        behind = interval(gaps, level) if len(gaps) > 1 and name != leader else None
        tied = behind is not None and behind.low <= 0 and divergences[name] == divergences[leader]
        own_interval = interval(sound[name]) if len(sound[name]) > 1 else None
        compared.append(Finalist(name, values[name], own_interval, behind, tied, divergences[name]))
    return compared


def _comparable_means(values: dict[str, list[float | None]]) -> dict[str, float]:
    """Over the seeds that all have, if there are any, so that missing a hard seed is no advantage."""
    shared = [all(value is not None for value in seed) for seed in zip(*values.values(), strict=True)]
    counted = shared if any(shared) else [True] * len(shared)
    means = {}
    for name, each in values.items():
        means[name] = statistics.fmean(value for value in itertools.compress(each, counted) if value is not None)
    return means


def confirmed(state: SweepState) -> list[Finalist]:
    """Nothing until every rerun of every finalist has ended."""
    return compare_reruns(state, [*finalists(state), *former_finalists(state)])


def compare_reruns(state: SweepState, trials: Sequence[TrialState]) -> list[Finalist]:
    values: dict[str, list[float | None]] = {}
    diverged: dict[str, int] = {}
    infeasible: dict[str, int] = {}
    searched: dict[str, float] = {}
    for finalist in trials:
        name = finalist.name
        reruns = reruns_of(state, finalist)
        has_all = len(reruns) == state.sweep["search"]["confirm"]["seeds"]
        if not has_all or not all(rerun.status.is_finished for rerun in reruns):
            return []
        values[name] = [rerun.best_value if rerun.usable else None for rerun in reruns]
        diverged[name] = sum(not rerun.usable and rerun.status is not TrialStatus.ERROR for rerun in reruns)
        infeasible[name] = sum(rerun.is_infeasible or rerun.status is TrialStatus.RULED_OUT for rerun in reruns)
        searched[name] = finalist.best_value or 0.0
    return [
        replace(each, diverged=each.diverged - infeasible[each.trial], infeasible=infeasible[each.trial])
        for each in (compare(values, state.sign, diverged, searched) if values else [])
    ]
