"""What a task's own initialisation does with width, and how to turn that into what muP asks for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from latebloom.errors import SettingError
from latebloom.training.mup.rules import TensorScaling

_MOST_CONSTANTS = 8
_NOISE_LIMIT = 4.0  # in units of 1/sqrt(count), which is over five standard errors of a measured spread
_SAME = 1e-6


def power_of(ratio: float, growth: float) -> float:
    """The exponent that makes `ratio` of `growth`. One that is all but a multiple of a half is taken for that."""
    exponent = math.log(ratio) / math.log(growth)
    nearest = round(2 * exponent) / 2
    return nearest if abs(exponent - nearest) < 0.02 else exponent


def _squares(tensor: Tensor, centre: float, constants: Sequence[float]) -> tuple[float, float]:
    """The sum of squares about the centre, and the count, of the entries that are not constants."""
    values = tensor.detach()
    for constant in constants:
        values = values[values != constant]
    values = values - centre if centre else values
    rows = values.reshape(-1).split(2**16)  # One long sum in single precision loses digits.
    return sum(float(row.to(torch.promote_types(row.dtype, torch.float32)).norm()) ** 2 for row in rows), values.numel()


def _spread(squares: float, count: float) -> float:
    return math.sqrt(squares / count) if count else 0.0


@dataclass(frozen=True)
class Scheme:
    """How one tensor is initialised."""

    # A pattern has a few values, as an identity matrix does. Given values are many, and the same in every build.
    kind: Literal["random", "constant", "pattern", "given"]
    centre: float = 0.0  # of the random entries
    constants: tuple[float, ...] = ()  # among random entries: a padding row's 0, a forget gate's 1
    spread: float = 0.0  # at the base width
    other_spread: float = 0.0

    @classmethod
    def of(cls, base: Tensor, mirrored: Tensor, other: Tensor) -> Self:
        """From two builds at the base width whose draws mirror each other, and one at another width."""
        is_random = base != mirrored
        if not is_random.any():
            distinct = len(base.unique())
            if distinct > 1:
                return cls("pattern" if distinct <= _MOST_CONSTANTS else "given")
            return cls("constant", 0.0, (), _spread(*_squares(base, 0, ())), _spread(*_squares(other, 0, ())))
        constants = tuple(base[~is_random].unique().tolist())
        if len(constants) > _MOST_CONSTANTS:
            return cls("given")
        centre = float((base + mirrored)[is_random].mean()) / 2
        if abs(centre) < 2 * _spread(*_squares(base, centre, constants)):
            centre = 0.0  # Unlike the 1 of a gain, such a mean is part of the scale.
        spreads = [_spread(*_squares(tensor, centre, constants)) for tensor in (base, other)]
        return cls("random", centre, constants, *spreads)

    def own_ratio(self, squares: float, count: float, growths: Sequence[tuple[float, float]]) -> float:
        """The task's spread at the trial's width, over that at the base.

        `growths` are sizes that it may be a power of, each as a ratio at the other width and at the trial's. The first
        such law that the tensor bears out is free of noise. Otherwise, as under Xavier's rule, the measurement stands.
        """
        measured = _spread(squares, count) / self.spread
        # A few numbers can all lie near zero by chance, so the two are compared by difference and not by ratio.
        tolerance = _NOISE_LIMIT / math.sqrt(count) if self.kind == "random" else _SAME
        for other, own in growths:
            if other != 1:
                predicted = own ** power_of(self.other_spread / self.spread, other)
                if abs(measured / predicted - 1) <= max(tolerance, _SAME):
                    return predicted
        return measured


@torch.no_grad()
def rescale(
    name: str,
    values: Tensor,
    is_frozen: bool,
    scheme: Scheme,
    scaling: TensorScaling,
    growths: Sequence[tuple[float, float]],
    pooled: Callable[[Sequence[float]], Sequence[float]],
) -> None:
    """`values` may be a shard of the tensor, and `pooled` sums numbers over its shards."""
    whole = 1 / scaling.multiplier
    factor = 1.0
    if scheme.kind == "given" and (scaling.fan_in != 1 or not _is_one(whole)):
        raise SettingError(
            "loop.mup",
            f'"{name}" has the same values whatever the seed, as pretrained weights do, and muP would rescale them. '
            "Let the width set only layers that start from torch's random numbers, or remove loop.mup.",
        )
    is_scalable = scheme.kind == "random" or (scheme.kind == "constant" and scaling.role != "hidden")
    if is_scalable and scheme.spread and scheme.other_spread:
        squares, count = pooled(_squares(values, scheme.centre, scheme.constants))
        if squares:
            factor = scaling.init_std * scaling.multiplier / scheme.own_ratio(squares, count, growths)
    is_plain = not (scheme.centre or any(scheme.constants))
    if _is_one(factor * whole) and (is_plain or _is_one(whole)):
        return
    if is_frozen:
        raise SettingError(
            "loop.mup",
            f'"{name}" is frozen, and muP would rescale it. Train it, keep its size apart from the width, or '
            "remove loop.mup.",
        )
    if is_plain:
        values.mul_(factor * whole)
        return
    is_constant = torch.isin(values, values.new_tensor(scheme.constants))
    values.copy_(torch.where(is_constant, values, scheme.centre + (values - scheme.centre) * factor) * whole)


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < _SAME
