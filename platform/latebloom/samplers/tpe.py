"""Optuna's TPE, shown every trial that has a result: paused, pruned and running as well as finished."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from latebloom.config.space import Choice, Dimension, Distribution, Point, Space
from latebloom.samplers.base import TPE_STARTUP, TrialHistory
from latebloom.samplers.random import Random

_RANDOM_EVERY = 3  # most results are early ones, and TPE alone would crowd around whatever starts fastest
_SHOWN = 100  # bounds the cost of a sample, which the driver pays between jobs
_GOOD = _SHOWN // 10  # TPE models the best tenth of what it is shown


class Tpe(Random):
    """Each sample comes from a new study, because a paused trial's result can still change and Optuna's cannot.

    Optuna sees a range as its quantiles and a choice as its positions, so it needs no rules of its own for
    steps on a log scale or for values that cannot be hashed.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._distributions = {dimension.key: _optuna_distribution(dimension) for dimension in space.dimensions}

    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        scored = [number for number, trial in enumerate(history) if trial.failed or len(trial.values)]
        if len(scored) < TPE_STARTUP or index % _RANDOM_EVERY == 0:
            return super().sample(index, fixed, history)
        ranked = sorted(scored, key=lambda number: _objective(history[number]))
        if len(ranked) > _SHOWN:
            rest = np.linspace(_GOOD, len(ranked) - 1, _SHOWN - _GOOD).astype(int)
            ranked = ranked[:_GOOD] + [ranked[place] for place in rest]
        places = sorted((number, place) for place, number in enumerate(ranked))
        starting = [trial for trial in history[-_SHOWN // 4 :] if not trial.failed and not len(trial.values)]
        seed = int(np.random.SeedSequence([self.seed % 2**64, index]).generate_state(1)[0])
        with _quiet():
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=TPE_STARTUP, multivariate=True, group=True)
            study = optuna.create_study(sampler=sampler)
            study.add_trials(self._optuna_trial(history[number].point, place) for number, place in places)
            study.add_trials(self._optuna_trial(trial.point, None) for trial in starting)
            asked = study.ask()
            return self.space.point(lambda dimension: _suggest(asked, dimension), fixed)

    def _optuna_trial(self, point: Point, place: int | None) -> FrozenTrial:
        params = {}
        for dimension in self.space.dimensions:
            if dimension.key in point:
                position = _position(dimension.distribution, point[dimension.key])
                if position is not None:
                    params[dimension.key] = position
        return create_trial(
            state=TrialState.RUNNING if place is None else TrialState.COMPLETE,
            value=place,
            params=params,
            distributions={key: self._distributions[key] for key in params},
        )


def _objective(trial: TrialHistory) -> float:
    """The best value so far. It favours trials that trained longer, which the scheduler chose on evidence."""
    return math.inf if trial.failed else trial.best.value


def _optuna_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension.distribution, Choice):
        return CategoricalDistribution(range(dimension.distribution.count))
    return FloatDistribution(0, 1)


def _suggest(trial: optuna.Trial, dimension: Dimension) -> Any:
    distribution = dimension.distribution
    if isinstance(distribution, Choice):
        return distribution.nth(trial.suggest_categorical(dimension.key, range(distribution.count)))
    return distribution.at(trial.suggest_float(dimension.key, 0, 1))


def _position(distribution: Distribution, value: Any) -> float | None:
    """The inverse of `_suggest`. None for a value outside the space, as a configuration to try first may have."""
    if not distribution.holds(value):
        return None
    if isinstance(distribution, Choice):
        return distribution.values.index(value)
    return distribution.quantile(value)


@contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)
