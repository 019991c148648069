"""Replay schedulers on recorded curves, and print the figures of docs/pruning.md.

Usage: python benchmarks/pruning.py FOLDER [budget] [seconds] [trials] [pauses] [stacks] [decision] [OPTIONS]

FOLDER holds the taskset_*, lcbench_*, nasbench_*, nmtlc_* and grokking_* tables. Those in benchmarks/tables join them.
--held-out keeps to the tables that `promote` was not tuned on.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from latebloom.replay.curves import Curve, Curves, read_curves
from latebloom.replay.simulation import Replay, replay
from latebloom.schedulers.base import Job, NewTrial, RemainingBudget, Scheduler
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.registry import make_scheduler

Tables = dict[str, Curves]
BUDGETS = (5, 20)
WORKERS = (1, 4)

# Each group maps the start of a table's file name to the metrics that are replayed on it.
GROUPS = {
    "Fine-tuning": {"nmtlc_bloomz": ["val_perplexity"], "nmtlc_xglm": ["val_perplexity"]},
    "Grokking": {"grokking": ["val_loss", "val_accuracy"]},
    "From scratch": {"nmtlc_scratch": ["val_perplexity"]},
    "Public": {"taskset": ["val_loss"], "lcbench": ["val_balanced_accuracy"], "nasbench": ["val_loss"]},
}
TIMED = {"lcbench": ["val_balanced_accuracy"]}
TUNED_ON = (
    "nmtlc_bloomz_fr_en",
    "nmtlc_xglm_zh_en",
    "nmtlc_scratch_material_so_en",
    "taskset_imdb_patch128_lstm128_avg_bs64",
    "taskset_imdb_patch32_gru128_bs128",
    "taskset_imdb_patch32_vrnn128_tanh_bs128",
    "lcbench_blood_transfusion",
    "grokking_subtraction",
)
PARTS = ("budget", "seconds", "trials", "pauses", "stacks", "decision")


def load(folder: Path, metrics: dict[str, list[str]], held_out: bool = False, with_seconds: bool = False) -> Tables:
    paths = sorted([*folder.glob("*.parquet"), *(Path(__file__).parent / "tables").glob("*.parquet")])
    return {
        f"{path.stem} {metric}": read_curves(path, metric, "max" if "accuracy" in metric else "min", None, with_seconds)
        for family, names in metrics.items()
        for path in paths
        if path.name.startswith(family) and not (held_out and path.stem in TUNED_ON)
        for metric in names
    }


def run(table: Curves, scheduler: str, budget: int, workers: int, repeats: int) -> Replay:
    return replay(table, partial(make_scheduler, scheduler), budget, workers, repeats)


def show(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    show(*columns)
    show(*["---"] * len(columns))


def cell(result: Replay) -> str:
    return f"{result.regret:.3f} ± {result.standard_error or 0:.3f}"


def ratio(results: Iterable[Replay], peers: Iterable[Replay]) -> str:
    """The geometric mean. One table solved every time would make it 0, so no ratio counts as less than a tenth."""
    pairs = zip(results, peers, strict=True)
    return f"{statistics.geometric_mean(max((a.regret + 1e-9) / (b.regret + 1e-9), 0.1) for a, b in pairs):.2f}"


def compare(title: str, tables: Tables, budget: int, workers: int, repeats: int) -> None:
    schedulers = ("promote", "asha", "none")
    heading(f"{title}: budget {budget}, workers {workers}, {repeats} repeats", "table", *schedulers)
    rows = []
    for name, table in tables.items():
        rows.append([run(table, scheduler, budget, workers, repeats) for scheduler in schedulers])
        show(name, *map(cell, rows[-1]))
    if title == "Public":  # Elsewhere ASHA's regret can be 0.
        columns = list(zip(*rows, strict=True))
        show("over ASHA's, geometric mean", *(ratio(column, columns[1]) for column in columns))


def fixed_trials(title: str, tables: Sequence[Curves], trials: int, repeats: int) -> None:
    """With the configurations fixed, no pruning is the ideal, and the question is the price of the saving."""
    cells = []
    ideal = [replay(table, partial(make_scheduler, "none"), None, 1, repeats, trials=trials) for table in tables]
    for name in ("promote", "asha"):
        results = [replay(table, partial(make_scheduler, name), None, 1, repeats, trials=trials) for table in tables]
        pairs = [pair for a, b in zip(results, ideal, strict=True) for pair in zip(a.outcomes, b.outcomes, strict=True)]
        cells.append(f"{sum(a.epochs for a, _ in pairs) / sum(b.epochs for _, b in pairs):.0%}")
        cells.append(f"{statistics.fmean(a.best == b.best for a, b in pairs):.0%}")
        cells.append(f"{statistics.fmean(a.regret - b.regret for a, b in zip(results, ideal, strict=True)):.3f}")
    show(title, trials, *cells)


class Heedless(Promote):
    """Decides as if pauses were free."""

    @property
    def avoids_pauses(self) -> bool:
        return False


def costly_pauses(tables: Sequence[Curves], fraction: float, trials: int | None, workers: int, repeats: int) -> None:
    """A pause costs `fraction` of a whole trial. Without `trials`, the budget is 5."""

    def replays(make: Callable[[int], Scheduler]) -> list[Replay]:
        budget = None if trials else 5
        return [
            replay(table, make, budget, workers, repeats, trials=trials, pause_cost=fraction * table.horizon)
            for table in tables
        ]

    ideal = replays(partial(make_scheduler, "none"))
    cells = []
    for results in (replays(Promote), replays(Heedless)):
        pairs = [pair for a, b in zip(results, ideal, strict=True) for pair in zip(a.outcomes, b.outcomes, strict=True)]
        times = [a.duration / b.duration for a, b in pairs]
        cells.append(f"{statistics.fmean(times):.2f} ({max(times):.2f})" if trials else "")
        cells.append(f"{statistics.fmean(result.regret for result in results):.3f}")
    limit = f"{trials} trials" if trials else "budget 5"
    show(limit, workers, f"{fraction:.0%}", *cells, f"{statistics.fmean(result.regret for result in ideal):.3f}")


def stacks(title: str, tables: Sequence[Curves], trials: int | None, budget: int | None, repeats: int) -> None:
    """Two workers, without `search.stack` and with 32. A budget counts epochs, which a stack makes cheaper."""
    tables = [table for table in tables if len(table.curves) >= (trials or 0)]
    cells = []
    for stack in (1, 32):
        results = [replay(table, Promote, budget, 2, repeats, trials=trials, stack=stack) for table in tables]
        lengths = [o.epochs / table.horizon for table, each in zip(tables, results, strict=True) for o in each.outcomes]
        busy = [outcome.epochs / outcome.duration for each in results for outcome in each.outcomes]
        figures = (statistics.fmean(values) for values in ([each.regret for each in results], lengths, busy))
        cells += map(format, figures, (".3f", ".1f", ".1f"))
    show(title, f"{trials} trials" if trials else f"budget {budget}", *cells)


def by_seconds(tables: Tables, budget: int, workers: int, repeats: int) -> None:
    for name, table in tables.items():
        weighed, ignored = (replay(table, Promote, budget, workers, repeats, shows_seconds=on) for on in (True, False))
        show(name, budget, workers, cell(weighed), cell(ignored), ratio([weighed], [ignored]))


def decision_time(trials: int) -> None:
    """With low trust and with seconds, which is when ranking takes the most work."""
    draw = random.Random(0)
    epochs = list(range(1, 51))
    curves = []
    for _ in range(1000):
        floor, pace = draw.random(), draw.random()
        values = [floor + pace / epoch for epoch in epochs]
        curves.append(Curve(epochs, values, [draw.random()] * 50, {}, [draw.lognormvariate(0, 1)] * 50))
    times: list[float] = []

    class Timed(Promote):
        def choose(self, budget: RemainingBudget) -> Job | NewTrial | None:
            start = time.process_time()
            choice = super().choose(budget)
            if len(self._trials) >= trials:
                times.append(1000 * (time.process_time() - start))
            return choice

    replay(Curves(curves, 50, "val_loss", None, "min"), Timed, trials / 9, repeats=1)
    print(
        f"\nCPU time of {len(times):,} decisions from {trials:,} trials on: mean {statistics.fmean(times):.2f} ms, ",
        end="",
    )
    print(f"99th percentile {statistics.quantiles(times, n=100)[-1]:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--held-out", action="store_true", help="leave out the tables that promote was tuned on")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--budgets", type=int, nargs="+", default=BUDGETS)
    parser.add_argument("--workers", type=int, nargs="+", default=WORKERS, help="for the budget and seconds parts")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    loaded = {title: load(arguments.folder, metrics, arguments.held_out) for title, metrics in GROUPS.items()}
    groups = {title: tables for title, tables in loaded.items() if tables}

    if "budget" in parts:
        for title, tables in groups.items():
            for budget in arguments.budgets:
                for workers in arguments.workers:
                    compare(title, tables, budget, workers, arguments.repeats)
    if "seconds" in parts:
        heading(f"By seconds, {arguments.repeats} repeats", "table", "budget", "workers", "weighed", "ignored", "ratio")
        timed = load(arguments.folder, TIMED, arguments.held_out, with_seconds=True)
        for budget in arguments.budgets:
            for workers in arguments.workers:
                by_seconds(timed, budget, workers, arguments.repeats)
    if "trials" in parts:
        columns = [f"{name}: {what}" for name in ("promote", "asha") for what in ("cost", "same best", "added regret")]
        heading(f"A fixed number of trials, against no pruning, {arguments.repeats} repeats", "tables", "n", *columns)
        for title, tables in groups.items():
            for trials in (12, 80):
                fixed_trials(title, list(tables.values()), trials, arguments.repeats)
    if "pauses" in parts:
        columns = [f"{name}: {what}" for name in ("weighed", "ignored") for what in ("time (worst)", "regret")]
        heading(f"Costly pauses, {arguments.repeats} repeats", "limit", "workers", "pause", *columns, "none: regret")
        pooled = [table for tables in groups.values() for table in tables.values()]
        for limit, workers in ((4, 1), (12, 1), (12, 4), (None, 1)):
            for fraction in (0.02, 0.25):
                costly_pauses(pooled, fraction, limit, workers, arguments.repeats)
    if "stacks" in parts:
        columns = [f"{name}: {what}" for name in ("2", "2 x 32") for what in ("regret", "whole trials", "at once")]
        heading(f"Stacks, {arguments.repeats} repeats", "tables", "limit", *columns)
        for title, tables in groups.items():
            for trials, budget in ((80, None), (None, 20)):
                stacks(title, list(tables.values()), trials, budget, arguments.repeats)
    if "decision" in parts:
        decision_time(10_000)


if __name__ == "__main__":
    main()
