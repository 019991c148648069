"""A dimension as the parameter that an Optuna user would have written for it."""

from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from latebloom.config.overrides import as_yaml
from latebloom.config.space import Choice, Dimension, Range
from latebloom.config.space_changes import UNKNOWN, as_drawn, is_number
from latebloom.config.space_shapes import Beta, Normal, Rounded


class OptunaParameter:
    """Optuna has no normal or beta distribution, and is shown their quantiles. It sees a list or a mapping as text."""

    def __init__(self, dimension: Dimension) -> None:
        self.key = dimension.key
        self.name = dimension.key.removeprefix("params.")
        self._ours = ours = dimension.distribution
        self._by_quantile = isinstance(ours.source if isinstance(ours, Rounded) else ours, Normal | Beta)
        self.distribution: CategoricalDistribution | FloatDistribution | IntDistribution
        if isinstance(ours, Choice):
            self.distribution = CategoricalDistribution(_options(ours))
        elif self._by_quantile:
            self.distribution = FloatDistribution(0, 1)
        else:
            self.distribution = _range(ours)

    def suggest(self, trial: optuna.Trial) -> Any:
        theirs, ours = self.distribution, self._ours
        if isinstance(theirs, CategoricalDistribution):
            return ours.nth(int(theirs.to_internal_repr(trial.suggest_categorical(self.name, theirs.choices))))
        assert isinstance(ours, Range)
        value: float
        if isinstance(theirs, IntDistribution):
            value = trial.suggest_int(self.name, theirs.low, theirs.high, step=theirs.step, log=theirs.log)
        else:
            value = trial.suggest_float(self.name, theirs.low, theirs.high, step=theirs.step, log=theirs.log)
        slack = 0 if ours.integer else 1e-9 * max(abs(theirs.low), abs(theirs.high))
        if not is_number(float(value)) or not theirs.low - slack <= value <= theirs.high + slack:
            raise ValueError(f"{self.name}={value} is outside its range, {theirs.low:g} to {theirs.high:g}")
        if self._by_quantile:
            return ours.at(value)
        if ours.count is None:
            return min(max(float(value), ours.low), ours.high)
        return ours.nth(min(round((value - ours.low) / (ours.step or 1)), ours.count - 1))

    def holds(self, value: Any) -> bool:
        return as_drawn(self._ours, value) is not UNKNOWN

    def shown(self, value: Any) -> Any:
        if isinstance(self._ours, Choice):
            assert isinstance(self.distribution, CategoricalDistribution)
            return self.distribution.choices[self._ours.values.index(value)]
        return self._ours.quantile(value) if self._by_quantile else as_drawn(self._ours, value)


def _options(choice: Choice) -> list[Any]:
    options = [as_yaml(value) if isinstance(value, list | dict) else value for value in choice.values]
    is_ambiguous = len(set(options)) < len(options)  # To Optuna, 1 is 1.0 and true.
    return [as_yaml(value) for value in choice.values] if is_ambiguous else options


def _range(ours: Range) -> FloatDistribution | IntDistribution:
    """Optuna has no steps on a log scale, so there its value is rounded to the nearest."""
    log = ours.log and ours.low > 0
    high = ours.high if ours.count is None else ours.nth(ours.count - 1)
    step = None if log else ours.step
    if ours.integer:
        return IntDistribution(int(ours.low), int(high), log, int(step or 1))
    return FloatDistribution(ours.low, high, log, step)
