"""The scheduler `asha`."""

from ray.tune.schedulers import ASHAScheduler

from latebloom.schedulers.ray_rule import RayRule


class Asha(RayRule):
    """Ray's `ASHAScheduler`: rungs at `grace` times the powers of `factor`, each passed by the best 1 in `factor`."""

    def __init__(self, epochs: int, grace: int | None = None, factor: float | None = None) -> None:
        self._factor = factor or 4
        first = min(grace or 1, epochs)
        rule = ASHAScheduler("epoch", "value", "min", max_t=epochs, grace_period=first, reduction_factor=self._factor)
        super().__init__(epochs, rule, first, lambda epoch: epoch * self._factor)

    def _criterion(self) -> str:
        return f"and ASHA continues the best 1 in {self._factor:g}"
