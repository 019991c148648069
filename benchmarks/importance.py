"""How often the report says that a parameter mattered, on functions where that is known.

Each search has six parameters. The sampler is the real one, and a trial's result is the function plus noise.
"""

import argparse
import math
import random
from collections import Counter

from latebloom.config.loop_settings import Goal
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.results.importance import importances
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.registry import make_sampler
from latebloom.storage.events import Evaluated
from latebloom.storage.trial_state import TrialState

SPACE = Space(
    (
        Dimension("lr", Range(1e-5, 1, log=True)),
        Dimension("decay", Range(0, 1)),
        Dimension("dropout", Range(0, 0.5)),
        Dimension("layers", Range(1, 4, integer=True)),
        Dimension("activation", Choice(tuple("abcdef"))),
        Dimension("norm", Choice((True, False))),
    )
)


def bowl(point):
    return (math.log10(point["lr"]) + 2.3) ** 2 / 2


# Each with the parameters that it depends on. The noise has a standard deviation of 0.2.
FUNCTIONS = {
    "none": (lambda point: 0.0, ()),
    "one": (bowl, ("lr",)),
    "three": (
        lambda point: bowl(point) + 2 * point["decay"] + (point["activation"] not in "ab"),
        ("lr", "decay", "activation"),
    ),
}


def search(function, sampler_name, trials, seed):
    """The trials, the best first."""
    sampler = make_sampler(sampler_name, SPACE, seed)
    noise = random.Random(seed)
    history, states = [], []
    for index in range(trials):
        point = sampler.sample(index, {}, history)
        value = function(point) + noise.gauss(0, 0.2)
        history.append(TrialHistory(point))
        history[-1].add(1, value)
        state = TrialState(f"t{index}", point, {}, {}, "sampler", None, created=index, updated=index)
        evaluation = Evaluated(trial=state.name, epoch=1, step=1, samples=1, seconds=1, metrics={"loss": value})
        state.add_evaluation(evaluation, Goal(metric="loss", mode="min"))
        states.append(state)
    return sorted(states, key=lambda state: state.best_value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--trials", type=int, nargs="+", default=[24, 100])
    options = parser.parse_args()
    for name, (function, real) in FUNCTIONS.items():
        for sampler in ("random", "tpe"):
            for trials in options.trials:
                named = Counter()
                wrong = 0
                for seed in range(options.first_seed, options.first_seed + options.searches):
                    found = importances(search(function, sampler, trials, seed), SPACE.dimensions)
                    mattering = [key for key, each in found.items() if each.matters]
                    named.update(mattering)
                    wrong += any(key not in real for key in mattering)
                shares = "".join(f", {key} {named[key] / options.searches:.0%}" for key in real)
                print(
                    f"{name}, {sampler}, {trials} trials: a wrong one {wrong / options.searches:.0%}{shares}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
