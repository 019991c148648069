"""How often the intervals of the law along one line hold the outcome.

    python benchmarks/line_law.py [overtraining.csv]

The table is that of Gadre et al. 2024, with the columns train_set, chinchilla_multiplier, params, tokens and
loss_c4_val.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from latebloom.scaling.line_law import fit_line_law

LADDERS = 200
Case = tuple[np.ndarray, np.ndarray]  # the steps and the target, as rows (size, data, loss)


def synthetic(steps: int) -> Iterator[Case]:
    """Each step has four times the size, on the same, twice or four times the data. The law has two terms."""
    random = np.random.default_rng(steps)
    powers = np.array([*range(steps), steps + 1], float)
    for _ in range(LADDERS):
        size, data = 4**powers, random.choice([1, 2, 4]) ** powers
        floor, a, b = random.uniform(0.5, 2, 3)
        loss = floor + a / size ** random.uniform(0.15, 0.6) + b / data ** random.uniform(0.15, 0.6)
        runs = np.column_stack([size, data, loss * np.exp(random.normal(0, 0.01, steps + 1))])
        yield runs[:-1], runs[-1]


def published_lines(path: str) -> list[np.ndarray]:
    lines = defaultdict(list)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            run = [float(row[column]) for column in ("params", "tokens", "loss_c4_val")]
            lines[row["train_set"], float(row["chinchilla_multiplier"])].append(run)
    return [np.array(sorted(runs)) for runs in lines.values()]


def report(name: str, cases: Iterable[Case]) -> None:
    held, errors, widths = [], [], []
    for steps, (size, data, loss) in cases:
        sizes, amounts, losses = steps.T.tolist()
        value, low, high, _ = fit_line_law(sizes, amounts, losses).forecast(size, data)
        held.append(low <= loss <= high)
        errors.append(abs(value / loss - 1))
        widths.append((high - low) / loss)
    medians = f"median error {np.median(errors):.1%}, median width {np.median(widths):.0%}"
    print(f"{name}: {sum(held)} of {len(held)} inside, {medians}")


def main() -> None:
    for steps in (3, 4, 6):
        report(f"synthetic, {steps} steps", synthetic(steps))
    for path in sys.argv[1:]:
        lines = published_lines(path)
        report("the fourth size from three", [(runs[:3], runs[3]) for runs in lines if len(runs) > 3])
        report("larger sizes from four", [(runs[:4], run) for runs in lines for run in runs[4:]])


if __name__ == "__main__":
    main()
