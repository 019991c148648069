"""How good the transfer law's predictions are: `python benchmarks/transfer.py [--table steplaw.csv] [--tables 40]`.

Without a table, it measures the intervals on synthetic tables with a known law. The table is that of Li et al. 2025
(arXiv 2503.04715), with the columns params, tokens, lr, batch_size and loss.
"""

import argparse
from dataclasses import replace

import numpy as np
from transfer_tables import Design, measure

from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer import fit_transfer

_GRID = Design()
_LADDER = Design(sizes=3, ratios=1, params=1, values=6, exponent=0.05, reach=64)
DESIGNS = {
    "15 cells, factor-1.4 grid": replace(_GRID, sizes=5, ratios=3, values=11, step=2**0.5),
    "6 cells, factor-2 grid": _GRID,
    "... no noise": replace(_GRID, noise=0),
    "... high noise": replace(_GRID, noise=0.03),
    "... scattered optima": replace(_GRID, scatter=0.2),
    "... lopsided (exponential)": replace(_GRID, bowl="exponential"),
    "... lopsided (kinked), diverged": replace(_GRID, bowl="kinked", cliff=1.2),
    "... pointed, diverged": replace(_GRID, bowl="pointed", cliff=1.2),
    "... target 100x": replace(_GRID, reach=100),
    "6 cells, factor-4 grid": replace(_GRID, values=4, step=4),
    "... lopsided (kinked)": replace(_GRID, values=4, step=4, bowl="kinked"),
    "12 cells, 20 random runs, lopsided": replace(_GRID, sizes=4, ratios=3, random=20, bowl="exponential", cliff=1.5),
    "... kinked, high noise, scattered": replace(
        _GRID, sizes=4, ratios=3, random=20, bowl="kinked", noise=0.03, scatter=0.2
    ),
    "ladder, 3 x 6 runs, target 64x": _LADDER,
    "... steep law": replace(_LADDER, exponent=0.6, bowl="exponential", cliff=1.5),
    "... high noise, scattered": replace(_LADDER, noise=0.03, scatter=0.2),
    "... steep law, high noise": replace(_LADDER, noise=0.03, exponent=0.6),
    "... levelling off": replace(_LADDER, bowl="levelling", values=8),
    "... half stopped early": replace(_LADDER, stopped=0.5, bowl="kinked"),
    "ladder, 2 x 6 runs, target 16x": replace(_LADDER, sizes=2, reach=16),
    "ladder, 3 x 4 runs, factor-4 grid": replace(_LADDER, values=4, step=4, bowl="exponential", reach=16),
    "ladder, 4 x 10 random, 2 parameters": replace(_LADDER, sizes=4, params=2, random=10, reach=16, bowl="exponential"),
    "ladder, 4 x 12 random, 3 parameters": replace(_LADDER, sizes=4, params=3, random=12, reach=16, bowl="kinked"),
}


def report_coverage(tables: int, seed: int) -> None:
    print("| Design | Truth in the interval | Median high / low | Median miss | Withheld |\n|---|---|---|---|---|")
    for number, (name, design) in enumerate(DESIGNS.items()):
        first = seed + 1000 * number
        found = measure(design, range(first, first + tables))
        print(f"| {name} | {found.coverage:.0%} | {found.width:.2f} | {found.miss:.2f}x | {found.withheld:.0%} |")


def select(table: np.ndarray) -> SearchedRuns:
    return SearchedRuns(
        columns=("params", "tokens", "loss"),
        size=table["params"],
        data=table["tokens"],
        loss=table["loss"],
        params={name: table[name] for name in ("lr", "batch_size")},
    )


def gaps(fitted: np.ndarray, held: np.ndarray) -> tuple[float, float]:
    check = fit_transfer(select(fitted), select(held)).held_out
    if check is None or not check.is_given or check.gap is None or check.baseline_gap is None:
        return np.inf, np.inf
    return check.gap, check.baseline_gap


def report_gaps(path: str, limit: float, samples: int) -> None:
    table = np.genfromtxt(path, delimiter=",", names=True)
    fitted, held = table[table["params"] < limit], table[table["params"] >= limit]
    print("All runs: law {:.3%}, nearest cell {:.3%}".format(*gaps(fitted, held)))
    cell_of_run = np.unique(fitted[["params", "tokens"]], return_inverse=True)[1]
    found = []
    for seed in range(samples):
        random = np.random.default_rng(seed)
        rows = [random.permutation(np.flatnonzero(cell_of_run == cell))[:20] for cell in np.unique(cell_of_run)]
        found.append(gaps(fitted[np.concatenate(rows)], held))
    print("20 runs a cell, median: law {:.3%}, nearest cell {:.3%}".format(*np.median(found, axis=0)))
    print("20 runs a cell, worst: law {:.3%}, nearest cell {:.3%}".format(*np.max(found, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", help="the path of steplaw.csv")
    parser.add_argument("--below", type=float, default=5e8, help="fit the smaller models, and predict the others")
    parser.add_argument("--tables", type=int, default=40, help="synthetic tables a design, or samples of the table")
    parser.add_argument("--seed", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.table:
        report_gaps(arguments.table, arguments.below, arguments.tables)
    else:
        report_coverage(arguments.tables, arguments.seed)
