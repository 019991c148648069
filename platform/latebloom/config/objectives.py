"""What a sweep asks of a trial beyond one metric: further objectives, and constraints."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from latebloom.config.loop_settings import Goal
from latebloom.config.validation import Checked, Number
from latebloom.errors import RuledOut, SettingError

PARAMETERS = "parameters"  # the model's size, which needs no reporting
_MOST_OBJECTIVES = 8
_COST = re.compile(r"param|latency|flops|macs|memory|size|bytes|time|second|throughput|(^|[/_])(ms|mb|gb)$", re.I)

Mode = Literal["min", "max"]


class Limits(Checked):
    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs min, max or both, as in {max: 5}.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"no value is at least {self.min:g} and at most {self.max:g}. Swap them.")
        return self

    def excess(self, value: float) -> float:
        """How far the value lies outside, as a fraction of the limit that it breaks."""
        if math.isnan(value):
            return math.inf
        if self.min is not None and value < self.min:
            return (self.min - value) / (abs(self.min) or 1)
        if self.max is not None and value > self.max:
            return (value - self.max) / (abs(self.max) or 1)
        return 0.0

    def __str__(self) -> str:
        ends = (("at least", self.min), ("at most", self.max))
        return " and ".join(f"{words} {limit:,.10g}" for words, limit in ends if limit is not None)


def leading_objective(objectives: Mapping[str, Any]) -> str:
    """The one that picks each trial's best epoch: the first that training improves, which a cost is not."""
    return next((name for name in objectives if not _COST.search(name)), next(iter(objectives)))


def check_objectives(objectives: Mapping[str, Any]) -> None:
    if len(objectives) > _MOST_OBJECTIVES:
        raise SettingError("objectives", f"the limit is {_MOST_OBJECTIVES}. Turn some into constraints.")


class Criteria(Goal):
    """A goal whose best evaluation must meet the constraints, and have a finite value of every objective."""

    others: dict[str, Mode] = Field(default_factory=dict)  # the objectives besides `metric`
    constraints: dict[str, Limits] = Field(default_factory=dict)
    is_of_member: bool = False  # The constraints are on the mean, so each of its runs has a best of its own.

    @classmethod
    def of(cls, sweep: Mapping[str, Any]) -> Self:
        """`sweep` is as recorded."""
        metric = sweep.get("metric")
        others = {name: mode for name, mode in sweep.get("objectives", {}).items() if name != metric}
        constraints = {name: Limits(**limits) for name, limits in sweep.get("constraints", {}).items()}
        # Unchecked, as a script may give its metric any name.
        return cls.model_construct(metric=metric, mode=sweep.get("mode"), others=others, constraints=constraints)

    def for_member(self) -> Self:
        return self.model_copy(update={"is_of_member": True})

    @property
    def also_needs(self) -> list[str]:
        return [name for name in {**self.others, **self.constraints} if name != self.metric]

    def with_size(self, metrics: dict[str, float], parameters: int | None) -> dict[str, float]:
        if parameters is None or PARAMETERS not in (self.metric, *self.also_needs):
            return metrics
        return {PARAMETERS: float(parameters), **metrics}

    def check_size(self, parameters: int) -> None:
        limits = self.constraints.get(PARAMETERS)
        if limits and limits.excess(parameters):
            raise RuledOut(f"it has {parameters:,} parameters, and must have {limits}.")

    def counts(self, metrics: Mapping[str, float]) -> bool:
        if self.is_of_member:
            return True
        has_all = all(math.isfinite(metrics.get(name, math.nan)) for name in self.others)
        return has_all and self.constraints.keys() <= metrics.keys() and not self.violation(metrics)

    def violation(self, metrics: Mapping[str, float]) -> float:
        """0 if no constraint is known to be broken."""
        return sum(limits.excess(metrics[name]) for name, limits in self.constraints.items() if name in metrics)

    def broken(self, metrics: Mapping[str, float]) -> list[str]:
        """A phrase for each reason why an evaluation does not count."""
        phrases = [f"{name} is not reported" for name in self.also_needs if name not in metrics]
        phrases += [f"{name} is {metrics[name]}" for name in self.others if not math.isfinite(metrics.get(name, 0))]
        for name, limits in self.constraints.items():
            if name in metrics and limits.excess(metrics[name]):
                phrases.append(f"{name} is {metrics[name]:,.6g} and must be {limits}")
        return phrases

    def signed_others(self, metrics: Mapping[str, float]) -> tuple[float, ...]:
        """Lower is better, and what is missing or not finite is worst."""
        signed = ((1 if mode == "min" else -1) * metrics.get(name, math.nan) for name, mode in self.others.items())
        return tuple(value if math.isfinite(value) else math.inf for value in signed)
