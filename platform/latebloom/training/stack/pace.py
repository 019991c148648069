"""Whether stacks of one kind of model are any faster than its trials alone."""

import math
from dataclasses import dataclass, field

_ROUNDS = 3  # The fastest of so many counts, as anything else on the machine only slows one down.
_LEAST_GAIN = 1.05


@dataclass
class Pace:
    alone: float = math.inf  # seconds for a step
    _stacked: dict[int, list[float]] = field(default_factory=dict)  # by size: seconds for a step of one member

    def note_alone(self, seconds: float) -> None:
        self.alone = min(self.alone, seconds)

    def note_stacked(self, size: int, seconds: float) -> None:
        self._stacked[size] = sorted([*self._stacked.get(size, ()), seconds / size])[:_ROUNDS]

    def gain(self, size: int) -> float | None:
        """None until it is known."""
        rounds = self._stacked.get(size, [])
        return self.alone / rounds[0] if len(rounds) == _ROUNDS else None

    def is_worthwhile(self, size: int) -> bool:
        """A stack is taken to be no faster than a larger one, unless it has been seen to be."""
        if (own := self.gain(size)) is not None:
            return own >= _LEAST_GAIN
        gains = {other: gain for other in self._stacked if (gain := self.gain(other)) is not None}
        is_hopeless = any(other > size and gain < _LEAST_GAIN for other, gain in gains.items())
        return not is_hopeless or any(other < size and gain >= _LEAST_GAIN for other, gain in gains.items())
