"""Replay `tpe` and `search.learn_from` on recorded curves, and print the figures of docs/samplers.md.

Usage: python benchmarks/samplers.py FOLDER [tpe] [optuna] [learning] [OPTIONS]

FOLDER holds the taskset_*, lcbench_* and nasbench_* tables.
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from pruning import cell, heading, show

from latebloom.config.space import Choice, Point, Space
from latebloom.config.sweep import MAX_TRIALS
from latebloom.replay.curves import Curves, read_curves
from latebloom.replay.lookup import Coordinates
from latebloom.replay.simulation import Replay, regrets, replay
from latebloom.samplers.base import EarlierSweep, Sampler, TrialHistory
from latebloom.samplers.earlier import opening_points, rank_trials
from latebloom.samplers.registry import make_sampler
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.registry import make_scheduler

Tables = dict[str, Curves]
PARTS = ("tpe", "optuna", "learning")
GROUPS = {
    "Held out": (
        "taskset_imdb_patch128_lstm128_embed128_bs64",
        "taskset_imdb_patch32_irnn64_relu_avg_bs128",
        "taskset_imdb_patch32_vrnn128_tanh_bs128",
        "nasbench_nlp_wikitext2",
    ),
    "Tuned on": (
        "taskset_imdb_patch128_lstm128_avg_bs64",
        "taskset_imdb_patch32_gru128_bs128",
        "taskset_imdb_patch32_lstm128_bs128",
        "lcbench_blood_transfusion",
    ),
}
ASHA_REPEATS = 200
EARLIER_BUDGET = 5


def load(folder: Path, name: str) -> Curves:
    metric, mode = ("val_balanced_accuracy", "max") if name.startswith("lcbench") else ("val_loss", "min")
    return read_curves(folder / f"{name}.parquet", metric, mode)


def asha(table: Curves, budget: int, workers: int) -> Replay:
    return replay(table, partial(make_scheduler, "asha"), budget, workers, ASHA_REPEATS)


def tpe(table: Curves, budget: int, workers: int, repeats: int) -> Replay:
    return replay(table, Promote, budget, workers, repeats, partial(make_sampler, "tpe"))


def optuna_hyperband(table: Curves, budget: int, workers: int, repeats: int) -> Replay:
    """Optuna's TPE and Hyperband pruner at their defaults, finding configurations as a replay does."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    coordinates = Coordinates(table.curves)
    found = [optuna_search(table, coordinates, budget, workers, seed) for seed in range(repeats)]
    return Replay([], regrets(table, found))


def optuna_search(table: Curves, coordinates: Coordinates, budget: int, workers: int, seed: int) -> float:
    """The best value seen. Workers take turns, an evaluation each."""
    study = optuna.create_study(
        study_name=str(seed),  # Hyperband hashes it to assign brackets
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=table.horizon),
    )
    generator = np.random.default_rng(seed)
    unused: list[int] = []

    def evaluations():
        while True:
            trial = study.ask()
            point = {}
            for dimension in coordinates.space.dimensions:
                if isinstance(dimension.distribution, Choice):
                    point[dimension.key] = trial.suggest_categorical(dimension.key, dimension.distribution.values)
                else:
                    point[dimension.key] = trial.suggest_float(dimension.key, 0, 1)
            if not unused:
                unused.extend(generator.permutation(len(table.curves)).tolist())
            curve = table.curves[unused.pop(int(coordinates.distances(point)[unused].argmin()))]
            for before, epoch, value in zip([0, *curve.epochs], curve.epochs, curve.values, strict=False):
                yield epoch - before, value
                trial.report(value, epoch)
                if epoch < curve.epochs[-1] and trial.should_prune():
                    break
            if epoch == curve.epochs[-1] and not curve.diverged:
                study.tell(trial, curve.best)
            else:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)

    left = budget * table.horizon
    best = math.inf
    for cost, value in map(next, itertools.cycle([evaluations() for _ in range(workers)])):
        left -= cost
        if left < 0:
            break
        if math.isfinite(value):
            best = min(best, value)
    return best


class Learning(Sampler):
    """As a live search with `learn_from`: the earlier sweep's best few first, and then the sampler."""

    def __init__(self, name: str, earlier: Sequence[EarlierSweep], space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._sampler = make_sampler(name, space, seed)
        self._sampler.learn_from(earlier)
        self._openings = opening_points(space, earlier, MAX_TRIALS)
        self.history: Sequence[TrialHistory] = []

    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        self.history = history
        return self._sampler.sample(index, self._openings[index] if index < len(self._openings) else fixed, history)


def earlier_search(table: Curves, sampler: str, seed: int) -> EarlierSweep:
    """One replayed search, with no more of each curve than it paid for."""
    samplers = []
    seen: dict[int, TrialHistory] = {}

    class Watched(Promote):
        def observe(self, trial, epoch, value, *others, **keywords):
            seen.setdefault(int(trial), TrialHistory({})).add(epoch, value)
            super().observe(trial, epoch, value, *others, **keywords)

    def make(space: Space, seed: int) -> Sampler:
        samplers.append(Learning(sampler, [], space, seed))
        return samplers[0]

    replay(table, Watched, EARLIER_BUDGET, 1, 1, make, seed)
    points = [trial.point for trial in samplers[0].history]
    sound = {number: trial.best.value for number, trial in seen.items() if math.isfinite(trial.values[-1])}
    best_first = sorted(seen, key=lambda number: sound.get(number, math.inf))
    return rank_trials([(points[number], sound.get(number)) for number in best_first])


def reversed_sweep(earlier: EarlierSweep) -> EarlierSweep:
    return rank_trials([(trial.point, -trial.rank) for trial in reversed(earlier)])


def ratio(result: Replay, peer: Replay) -> float:
    return (result.regret + 1e-9) / (peer.regret + 1e-9)


def mean_ratio(ratios: Sequence[float]) -> str:
    """One table solved every time would make a geometric mean 0, so no ratio counts as less than a tenth."""
    return f"{statistics.geometric_mean(max(each, 0.1) for each in ratios):.2f}"


def against_asha(
    search: Callable[..., Replay], groups: dict[str, Tables], budget: int, workers: int, repeats: int
) -> None:
    title = f"{search.__name__}: budget {budget}, workers {workers}, {repeats} repeats"
    heading(title, "table", "regret", "ASHA's", "ratio")
    pooled = []
    for group, tables in groups.items():
        ratios = []
        for name, table in tables.items():
            result, peer = search(table, budget, workers, repeats), asha(table, budget, workers)
            ratios.append(ratio(result, peer))
            show(name, cell(result), cell(peer), f"{ratios[-1]:.2f}")
        show(f"*{group}, geometric mean*", "", "", mean_ratio(ratios))
        pooled += ratios
    show("*All, geometric mean*", "", "", mean_ratio(pooled))


def learning(group: str, tables: Tables, sampler: str, repeats: int) -> None:
    """Each repeat has an earlier search of its own, on each of the other tables in turn."""
    columns = ("cold", "learning", "ratio", "misled", "ratio")
    heading(f"{group}: learning with {sampler}, budget 5, {repeats} repeats", "table", *columns)
    helped, harmed = [], []
    for name, table in tables.items():
        sources = itertools.cycle(other for other in tables.values() if other is not table)
        found: list[list[float]] = [[], [], []]
        for seed in range(repeats):
            earlier = earlier_search(next(sources), sampler, repeats + seed)
            for taught, column in zip(([], [earlier], [reversed_sweep(earlier)]), found, strict=True):
                column += replay(table, Promote, 5, 1, 1, partial(Learning, sampler, taught), seed).regrets
        cold, warm, misled = (Replay([], column) for column in found)
        helped.append(ratio(warm, cold))
        harmed.append(ratio(misled, cold))
        show(name, cell(cold), cell(warm), f"{helped[-1]:.2f}", cell(misled), f"{harmed[-1]:.2f}")
    show("*geometric mean*", "", "", mean_ratio(helped), "", mean_ratio(harmed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--budgets", type=int, nargs="+", default=(5, 20))
    parser.add_argument("--workers", type=int, nargs="+", default=(1, 4))
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    groups = {group: {name: load(arguments.folder, name) for name in GROUPS[group]} for group in arguments.groups}

    for part, search in (("tpe", tpe), ("optuna", optuna_hyperband)):
        if part in parts:
            for budget, workers in itertools.product(arguments.budgets, arguments.workers):
                against_asha(search, groups, budget, workers, arguments.repeats)
    if "learning" in parts:
        for (group, tables), sampler in itertools.product(groups.items(), ("random", "tpe")):
            taskset = {name: table for name, table in tables.items() if name.startswith("taskset")}
            learning(group, taskset, sampler, arguments.repeats)


if __name__ == "__main__":
    main()
