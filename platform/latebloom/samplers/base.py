"""The contract between a sampler and whatever drives it: a live search or a replay."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from latebloom.config.space import Point, Space


@dataclass(frozen=True)
class TrialHistory:
    """A trial as a sampler sees it. Lower is better; `values[i]` was measured at `epochs[i]` and may be NaN."""

    point: Point
    epochs: list[int]
    values: list[float]
    failed: bool = False  # diverged, or ended by an error


class Sampler(ABC):
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed = space, seed

    @abstractmethod
    def sample(self, index: int, fixed: Point, tried: Sequence[TrialHistory]) -> Point:
        """Point number `index`, which keeps the `fixed` values. `tried` holds every trial so far, in order."""
