"""Runs a ladder, and then a direct search at its target's size that costs at least four times as much.

Usage: python benchmarks/ladder.py [SWEEP] [--seed 2] [--dir runs]

Cost is the workers' time in training and evaluating. Both searches resume, so the same command goes on after a break.
"""

import argparse
import math

import latebloom as lb
from latebloom.config.overrides import as_yaml
from latebloom.results.ladder import LadderState
from latebloom.results.result import Result
from latebloom.storage.store import Store

COST_RATIO = 4


def seconds(result: Result) -> float:
    return sum(row["seconds"] for trial in result.trials for row in trial.history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", nargs="?", default="transformer_ladder")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--dir", default="runs")
    arguments = parser.parse_args()
    seed = f"search.seed={arguments.seed}"
    name = f"ladder-seed{arguments.seed}"
    ladder = lb.search(arguments.sweep, [seed, f"name={name}"], dir=arguments.dir)
    print(f"{ladder.verdict} Its settings: {ladder.predicted}.", *ladder.warnings, sep="\n", flush=True)

    target = LadderState.read(Store(arguments.dir) / name).target.stage
    at_target = [seed, "ladder=null", *(f"{key}={as_yaml(value)}" for key, value in target.values.items())]
    trials, each, cost = 0, seconds(ladder.target), 0.0
    while cost < COST_RATIO * seconds(ladder):
        trials += math.ceil((COST_RATIO * seconds(ladder) - cost) / each)
        overrides = [*at_target, f"name={name}-direct", f"search.trials={trials}"]
        direct = lb.search(arguments.sweep, overrides, dir=arguments.dir)
        cost = seconds(direct)
        each = cost / trials
    for trial in sorted(direct.trials, key=lambda trial: [trial.params[key] for key in ladder.predicted]):
        print({key: float(f"{trial.params[key]:.3g}") for key in ladder.predicted}, trial.best_value)
    print(f"The ladder cost {seconds(ladder):.0f} s, of which its target took {seconds(ladder.target):.0f} s.")
    print(f"The direct search of {trials} trials cost {cost:.0f} s, or {cost / seconds(ladder):.1f} times as much.")
    print(f"The target's value is {ladder.best.best_value / direct.best.best_value - 1:+.2%} from the direct best.")


if __name__ == "__main__":
    main()
