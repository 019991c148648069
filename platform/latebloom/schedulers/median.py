"""The scheduler `median`."""

from ray.tune.schedulers import MedianStoppingRule

from latebloom.schedulers.ray_rule import RayRule

# The median rule reads every trial's history at each decision, and each decision forces an evaluation.
_MEDIAN_GROWTH = 1.25


class Median(RayRule):
    """Ray's `MedianStoppingRule`, asked each time that a trial has trained a quarter longer."""

    def __init__(self, epochs: int, grace: int | None = None) -> None:
        first = grace or 1
        rule = MedianStoppingRule("epoch", "value", "min", grace_period=first)
        super().__init__(epochs, rule, first, lambda epoch: max(epoch + 1, int(epoch * _MEDIAN_GROWTH)))

    def _criterion(self) -> str:
        return "and its best value is worse than the median of the other trials' running means"
