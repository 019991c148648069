"""What a trainer in a stack asks of whoever drives it. The answer is written into the request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from latebloom.training.means import Sums


@dataclass
class StepsWanted:
    """The stack takes some of the epoch's steps, or leaves some to the trainer."""

    most: int
    taken: int = 0  # by the stack
    alone: int = 0  # for the trainer to take before it asks again
    seconds: float = 0.0  # its part of the stack's time
    error: Exception | None = None  # raised by this trial's own code meanwhile

    @property
    def is_answered(self) -> bool:
        return bool(self.taken or self.alone)


class Scored(NamedTuple):
    sums: Sums
    batches: int


@dataclass
class ScoresWanted:
    """The trainer scores for itself the splits that the stack does not."""

    splits: list[str]
    scored: dict[str, Scored] = field(default_factory=dict)
    seconds: float = 0.0


Request = StepsWanted | ScoresWanted
