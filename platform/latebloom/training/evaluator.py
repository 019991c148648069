"""The interface that `Task.evaluate` is handed. The implementation is in evaluation.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from latebloom.training.means import Mean

Value = TypeVar("Value")


class Evaluator(ABC):
    """What `Task.evaluate` scores with. `epoch` and `rank` say where it runs; the rest is its three methods."""

    epoch: int
    rank: int

    @abstractmethod
    def score(
        self,
        split: str,
        forward: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        scores: Callable[[Any, Any], Mapping[str, Mean]] | None = None,
    ) -> dict[str, float]:
        """Pool `scores(output, batch)` over the split, shared among the ranks. Call it on all of them.

        `forward(batch, state)` returns the output and the next state (None unless the data is `lb.Streams`).
        Both default to the task's own.
        """

    @abstractmethod
    def batches(self, split: str, batch_size: int | None = None) -> Iterator[Any]:
        """Every batch of the split, whole, in order and on the device, for this rank alone."""

    @abstractmethod
    def once(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0 alone, and give every rank its result. Call it on all of them."""
