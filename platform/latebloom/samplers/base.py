"""The contract between a sampler and whatever drives it: a live search or a replay."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from latebloom.config.best import Best
from latebloom.config.space import Point, Space

TPE_STARTUP = 10  # results that TPE waits for


@dataclass
class TrialHistory:
    """A trial as a sampler sees it. Lower is better; `values[i]` was measured at `epochs[i]` and may be NaN."""

    point: Point
    epochs: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    failed: bool = False  # diverged, skipped, or ended by an error
    others: tuple[float, ...] = ()  # the objectives after the first, at its best epoch, with lower as better
    violation: float = 0.0  # how far it is from meeting the constraints; 0 once an evaluation has met them
    best: Best = field(default_factory=Best, init=False)

    def __post_init__(self) -> None:
        for epoch, value in zip(self.epochs, self.values, strict=True):
            self._update_best(epoch, value)

    def add(self, epoch: int, value: float) -> None:
        self.epochs.append(epoch)
        self.values.append(value)
        self._update_best(epoch, value)

    def _update_best(self, epoch: int, value: float) -> None:
        if epoch > 0:  # Epoch 0 measures the initial weights, not the configuration.
            self.best.update(value, epoch)


class EarlierTrial(NamedTuple):
    """A trial of a sweep in `search.learn_from`. Its values of the metric are left behind, as they do not compare."""

    point: Point  # may lack keys of the space, have others, and lie outside it
    rank: float  # from 0 for the best of its sweep to 1 for a failure


EarlierSweep = Sequence[EarlierTrial]
"""The best first."""


class Sampler(ABC):
    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.seed = seed

    def learn_from(self, earlier: Sequence[EarlierSweep]) -> None:  # noqa: B027
        """Take in what other sweeps found, before the first sample. The caller tries their best points itself."""

    @abstractmethod
    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        """Point number `index`, which keeps the `fixed` values. `history` holds every trial so far, in order."""
