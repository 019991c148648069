"""How the best value of each parameter moves with model size and data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from latebloom.scaling.searched_runs import SearchedRuns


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


class TransferLaw:
    runs: SearchedRuns
    warnings: list[str]

    def predict(self, size: float, data: float) -> Prediction:
        raise NotImplementedError

    def as_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def plot(self, path: str, predictions: Sequence[Prediction] = ()) -> None:
        raise NotImplementedError


def fit_transfer(runs: SearchedRuns) -> TransferLaw:
    raise NotImplementedError
