"""From throughput at several worker counts to the choice: more workers per trial, or more trials at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_MARGIN = 1.1  # More workers must beat fewer by this much, as timings are noisy and groups take time to start.


@dataclass(frozen=True)
class Layout:
    workers: int  # per trial
    speedup: float  # of one trial, over the fewest workers measured
    efficiency: float  # the same, per worker
    trials_at_once: int
    search_time: float  # relative to the fewest workers measured


@dataclass(frozen=True)
class Advice:
    layouts: list[Layout]
    for_search: int  # workers per trial
    for_one_trial: int
    text: str


def worker_counts(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})


def advise(throughput: Mapping[int, float], capacity: int, trials: int, concurrency: int | None = None) -> Advice:
    """`capacity` is the workers that the cluster holds. Trials are taken to be equally long, so they run in waves."""
    fewest = min(throughput)
    at_once = {workers: min(capacity // workers, trials, concurrency or trials) for workers in sorted(throughput)}
    times = {workers: math.ceil(trials / count) / throughput[workers] for workers, count in at_once.items()}
    speedups = {workers: throughput[workers] / throughput[fewest] for workers in at_once}
    layouts = {
        workers: Layout(
            workers=workers,
            speedup=speedup,
            efficiency=speedup * fewest / workers,
            trials_at_once=at_once[workers],
            search_time=times[workers] / times[fewest],
        )
        for workers, speedup in speedups.items()
    }
    search = layouts[min(w for w in times if times[w] <= _MARGIN * min(times.values()))]
    single = layouts[min(w for w in speedups if _MARGIN * speedups[w] >= max(speedups.values()))]

    setting = f"resources.workers={search.workers}, {search.trials_at_once:,} at a time"
    if len(layouts) == 1:
        text = f"Only one worker count was measured, so there is nothing to compare: {setting}."
    elif search.workers == fewest:
        verb = "Run more trials at once" if search.trials_at_once > 1 else "Keep the trials small"
        text = f"{verb}: {setting}. More workers per trial would not clearly shorten this search."
    else:
        text = (
            f"Give each trial more workers: {setting}. "
            f"The search then takes {search.search_time:.0%} of its time with {fewest} per trial."
        )
    if single.workers != search.workers:
        text += f" To train one configuration, use {single.workers} workers: {single.speedup:.2g} times as fast."
    return Advice(list(layouts.values()), search.workers, single.workers, text)
