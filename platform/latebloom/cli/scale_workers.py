"""`latebloom scale workers`: throughput by worker count."""

import math
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.cli.options import Address, Json, Overrides, SweepFile, Verbose
from latebloom.cli.printing import print_json, print_table
from latebloom.errors import InputError, Interrupted, SearchError, SettingError

if TYPE_CHECKING:
    from latebloom.config.sweep import Sweep


def workers(
    sweep: SweepFile,
    overrides: Overrides = None,
    max_workers: Annotated[int | None, typer.Option(help="Default: as many as the running nodes hold.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each worker count, after warming up.")] = 10,
    address: Address = None,
    dir: Annotated[str, typer.Option("--dir", help="The results folder, which is not sent to a cluster.")] = "runs",
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Time the middle configuration on 1, 2, 4, ... workers, and advise how many to give a trial."""
    from latebloom.config.sweep_file import read_sweep

    if max_workers is not None and max_workers < 1:
        raise InputError(f"--max-workers must be at least 1, got {max_workers}.")
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be above 0, got {seconds:g}. Try 10.")
    read = read_sweep(sweep, overrides or ())
    if 0 < read.resources.gpus < 1:
        raise InputError("the workers of one trial cannot share a GPU. Add the override resources.gpus=1.")
    try:
        with redirect_stdout(sys.stderr):  # Ray relays whatever the workers print.
            room, measured, failed = _measure(read, max_workers, seconds, address, dir)
    except SettingError as error:
        raise read.located(error) from None
    except Interrupted as stop:
        raise typer.Exit(128 + stop.signal) from None

    from latebloom.results.formatting import count_of
    from latebloom.scaling.workers import advise
    from latebloom.search.points import trial_limit

    trials = trial_limit(read)
    rates = {count: found["samples_per_second"] for count, found in measured.items()}
    advice = advise(rates, room, trials, read.search.concurrency)
    rows = [asdict(layout) | measured[layout.workers] for layout in advice.layouts]
    if as_json:
        choice = {"for_search": advice.for_search, "for_one_trial": advice.for_one_trial, "advice": advice.text}
        print_json(
            {"sweep": read.name, "capacity": room, "trials": trials, "measured": rows, **choice, "failed": failed}
        )
        return
    print(f"{read.name}: up to {trials:,} trials, on a cluster with room for {count_of(room, 'worker')}.")
    cells = {
        "workers": "{workers}",
        "samples/s": "{samples_per_second:,.1f}",
        "range": "{slowest:,.1f} to {fastest:,.1f}",
        "speed-up": "{speedup:.2f}",
        "efficiency": "{efficiency:.0%}",
        "start-up": "{startup_seconds:.0f} s",
        "trials at once": "{trials_at_once}",
        "search time": "{search_time:.0%}",
    }
    print_table(list(cells), [[cell.format_map(row) for cell in cells.values()] for row in rows])
    print(advice.text)
    if any(row["fastest"] > 1.5 * row["slowest"] for row in rows):
        print("Warning: the timings vary widely. Repeat on an idle cluster, or with more --seconds.")
    for count, problem in failed.items():
        print(f"Warning: no figure for resources.workers={count}: {problem}")


def _measure(
    sweep: "Sweep", max_workers: int | None, seconds: float, address: str | None, dir: str
) -> tuple[int, dict[int, dict[str, float]], dict[int, str]]:
    """The workers that the cluster holds, the figures by worker count, and why any count has none."""
    from latebloom.results.formatting import count_of
    from latebloom.scaling.workers import worker_counts
    from latebloom.search.signals import Signals
    from latebloom.storage.store import Store
    from latebloom.worker.task_loading import locate_code
    from latebloom.worker.task_validation import validate_task

    reference = locate_code(sweep)
    reference.task_class()
    validate_task(reference, [sweep.configuration(sweep.space.middle())["params"]])
    from latebloom.backends.ray.connection import connect
    from latebloom.backends.ray.throughput import OutOfMemory, measure, room_for_ranks

    measured = {}
    failed = {}
    with connect(address, reference, Store(dir)) as found, Signals():
        now, possible = room_for_ranks(sweep.resources)
        most = min(max_workers, possible) if max_workers else now
        if not most:
            raise InputError("no running node holds a worker. Give --max-workers to let the autoscaler add nodes.")
        for count in worker_counts(most):
            print(f"Timing {count_of(count, 'worker')}...", flush=True)
            try:
                measured[count] = asdict(measure(sweep, found, count, seconds))
            except OutOfMemory as error:
                failed[count] = str(error)
            except SearchError as error:
                failed[count] = str(error)
                break
    if not measured:
        raise SearchError(failed[max(failed)])
    return max(now, most), measured, failed
