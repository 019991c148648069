"""The one rule for a trial's best value."""

import math
from dataclasses import dataclass


@dataclass
class Best:
    """The lowest finite value so far, and when it was first reached. Values are signed so that lower is better."""

    value: float = math.inf
    at: int | None = None  # an epoch, or whatever else the caller counts in; None until there is a finite value

    def update(self, value: float, at: int) -> bool:
        """Returns whether this is a new best."""
        if not math.isfinite(value) or value >= self.value:
            return False
        self.value = value
        self.at = at
        return True
