"""What a transfer law reports."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A parameter's best value and its 95% interval. All three are None where `withheld` says why."""

    value: float | None
    low: float | None
    high: float | None
    nearest: float  # the best value in the nearest cell, which is the baseline
    withheld: str | None = None


@dataclass(frozen=True, kw_only=True)
class Prediction:
    size: float
    data: float
    params: dict[str, Estimate]
    warnings: list[str]  # those about this target


@dataclass(frozen=True, kw_only=True)
class Interval:
    """A number and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class ParameterLaw:
    """best = coefficient * size^size_exponent * data^data_exponent.

    If `is_linear`, best = coefficient + size_exponent * ln(size) + data_exponent * ln(data). An exponent is None where
    that column never varied on its own. Where data rose with size, the exponent of size is that of the two together.
    """

    is_linear: bool
    coefficient: Interval | None = None
    size_exponent: Interval | None = None
    data_exponent: Interval | None = None
    formula: str | None = None  # such as "lr = 0.31 * params^-0.52 * tokens^0.25"
    withheld: str | None = None  # why there is no law; all the above are then None


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """A parameter's best value in one cell. An end of the interval is None where the runs set no limit."""

    value: float
    low: float | None
    high: float | None
    best_run: float  # its value in the cell's best run
    edge: str | None  # "low" or "high" where the best lies at that end of what was tried


@dataclass(frozen=True, kw_only=True)
class CellOptimum:
    size: float
    data: float
    runs: int
    failed: int  # settings that diverged or were stopped
    best_loss: float
    params: dict[str, Optimum]


@dataclass(frozen=True, kw_only=True)
class HeldOutCell:
    """A gap is how much worse than the cell's best the run nearest to a setting is: 0.001 is 0.1%.

    It is None if that run has no loss.
    """

    size: float
    data: float
    params: dict[str, Estimate]  # as predicted without this cell; where one is withheld, its `nearest` is scored
    best: dict[str, float]  # the cell's best run
    baseline: dict[str, float]  # the best run of the nearest cell that was fitted
    gap: float | None
    baseline_gap: float | None


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    is_given: bool  # The caller gave these runs. Otherwise they are the largest, and the law was fitted again without.
    cells: list[HeldOutCell]
    gap: float | None  # the mean; None if any is
    baseline_gap: float | None
    baseline_wins: bool
