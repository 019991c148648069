"""What the finalists' reruns on fresh, paired seeds show."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from latebloom.results.ranking import finalists, rerun_name
from latebloom.storage.state import SweepState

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


def interval(values: Sequence[float], level: float = LEVEL) -> Interval:
    """Student's t interval for a mean."""
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    count = len(values)
    margin = float(stdtrit(count - 1, (1 + level) / 2)) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


def compare(values: dict[str, list[float | None]], sign: int) -> list[Finalist]:
    """The leader first. A finalist that failed on more seeds ranks below one that failed on fewer."""
    sound = {name: [value for value in each if value is not None] for name, each in values.items()}
    order = sorted(values, key=lambda name: (-len(sound[name]), sign * statistics.fmean(sound[name] or [0])))
    # The leader is picked after looking, so any pair could have been the one compared: all share the 5%.
    level = 1 - (1 - LEVEL) / max(math.comb(len(order), 2), 1)
    leader = order[0]
    compared = []
    for name in order:
        pairs = zip(values[name], values[leader], strict=True)
        gaps = [sign * (own - lead) for own, lead in pairs if own is not None and lead is not None]
        behind = interval(gaps, level) if len(gaps) > 1 and name != leader else None
        tied = behind is not None and behind.low <= 0 and len(sound[name]) == len(sound[leader])
        own_interval = interval(sound[name]) if len(sound[name]) > 1 else None
        compared.append(Finalist(name, values[name], own_interval, behind, tied))
    return compared


def confirmed(state: SweepState) -> list[Finalist]:
    """Nothing until every rerun of every finalist has ended."""
    values: dict[str, list[float | None]] = {}
    for finalist in finalists(state):
        for repeat in range(1, state.sweep["search"]["confirm"]["seeds"] + 1):
            rerun = state.trials.get(rerun_name(finalist.name, repeat))
            if rerun is None or not rerun.status.is_finished:
                return []
            values.setdefault(finalist.name, []).append(rerun.best_value if rerun.usable else None)
    return compare(values, state.sign) if values else []
