"""muP's table: how each of a tensor's settings differs from what it is at the base width."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["input", "hidden", "output", "vector", "fixed"]


def role_of(fan_in_grows: bool, fan_out_grows: bool, is_matrix: bool) -> Role:
    if fan_in_grows:
        return "hidden" if fan_out_grows else "output"
    if fan_out_grows:
        return "input" if is_matrix else "vector"
    return "fixed"


@dataclass(frozen=True)
class TensorScaling:
    """Every number is a ratio to the base width, where all are 1.

    A tensor that is stored `multiplier` times too small acts as one of the right size with a factor in the forward
    pass, if its rate and the rest follow. That is how a factor is put into a model, or taken out, without a hook.
    """

    role: Role
    fan_in: float = 1.0
    fan_out: float = 1.0
    multiplier: float = 1.0

    @property
    def init_std(self) -> float:
        exponent = 1.0 if self.role == "output" else 0.5
        return 1 / (self.fan_in**exponent * self.multiplier)

    @property
    def adam_rate(self) -> float:
        return 1 / (self.fan_in * self.multiplier)

    @property
    def sgd_rate(self) -> float:
        return self.fan_out / (self.fan_in * self.multiplier**2)

    @property
    def gradient(self) -> float:
        """The size of an entry of the gradient, which Adam's eps must follow."""
        return self.multiplier / self.fan_out
