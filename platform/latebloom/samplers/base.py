"""The contract between a sampler and whatever drives it: a live search or a replay."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from latebloom.config.best import Best
from latebloom.config.space import Point, Space

TPE_STARTUP = 10  # results that TPE waits for, which is Optuna's own default


@dataclass
class TrialHistory:
    """A trial as a sampler sees it. Lower is better; `values[i]` was measured at `epochs[i]` and may be NaN."""

    point: Point
    epochs: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    failed: bool = False  # diverged, or ended by an error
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


class Sampler(ABC):
    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.seed = seed

    @abstractmethod
    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        """Point number `index`, which keeps the `fixed` values. `history` holds every trial so far, in order."""
