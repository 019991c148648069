"""What a task's own initialisation does with width, and how to turn that into what muP asks for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from latebloom.errors import SettingError
from latebloom.training.mup.rules import Role, TensorScaling

_MOST_CONSTANTS = 8
_NOISE_LIMIT = 4.0  # in units of 1/sqrt(count), which is over five standard errors of a measured spread
_SAME = 1e-6


def power_of(ratio: float, growth: float, noise: float = 0.0) -> float:
    """The exponent that makes `ratio` of `growth`. One that is all but a multiple of a half is taken for that."""
    exponent = math.log(ratio) / math.log(growth)
    nearest = round(2 * exponent) / 2
    return nearest if abs(exponent - nearest) < 0.01 + noise / abs(math.log(growth)) else exponent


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
    noise: float = 0.0  # the most that those may be off, as a fraction, since constants have replaced some draws

    @classmethod
    def of(cls, base: Tensor, mirrored: Tensor, other: Tensor) -> Self:
        """From two builds at the base width whose draws mirror each other, and one at another width."""
        base, mirrored, other = (_real(tensor.detach()) for tensor in (base, mirrored, other))
        is_random = base != mirrored
        constants = _few_values(base[~is_random])
        if constants is None:
            return cls("given")
        if not is_random.any():
            if len(constants) > 1:
                return cls("pattern")
            return cls("constant", 0.0, (), _spread(*_squares(base, 0, ())), _spread(*_squares(other, 0, ())))
        centre = float((base + mirrored)[is_random].mean()) / 2
        if abs(centre) < 2 * _spread(*_squares(base, centre, constants)):
            centre = 0.0  # Unlike the 1 of a gain, such a mean is part of the scale.
        spreads = [_spread(*_squares(tensor, centre, constants)) for tensor in (base, other)]
        drawn = int(is_random.sum())
        noise = _NOISE_LIMIT / 2 * math.sqrt(1 / drawn - 1 / base.numel())
        return cls("random", centre, constants, spreads[0], spreads[1], noise)

    def is_scalable(self, role: Role) -> bool:
        """A constant that does not grow, such as a temperature, follows the width only if the task means it to."""
        has_rule = self.kind == "random" or (self.kind == "constant" and role not in ("hidden", "fixed"))
        return has_rule and self.spread > 0 and self.other_spread > 0

    def own_ratio(self, squares: float, count: float, growths: Sequence[tuple[float, float]]) -> float:
        """The task's spread at the trial's width, over that at the base.

        `growths` are sizes that it may be a power of, each as a ratio at the other width and at the trial's. Such a
        law is free of noise, so the first that the tensor bears out is taken. Otherwise the measurement stands.
        """
        measured = _spread(squares, count) / self.spread
        tolerance = _NOISE_LIMIT / math.sqrt(count) + self.noise if self.kind == "random" else _SAME
        laws = [(own, power_of(self.other_spread / self.spread, other, self.noise)) for other, own in growths]
        for own, exponent in sorted(laws, key=lambda law: law[1] % 0.5 != 0):
            if abs(measured / own**exponent - 1) <= tolerance:
                return own**exponent
        return measured


def refuse_rescaling(name: str, is_frozen: bool, scheme: Scheme, scaling: TensorScaling) -> None:
    """`scaling` is that at the scheme's other width."""
    if scheme.kind == "given" and (scaling.fan_in != 1 or not _is_one(scaling.multiplier)):
        raise SettingError(
            "loop.mup",
            f'"{name}" has the same values whatever the seed, as pretrained weights do, and muP would rescale them. '
            "Let the width set only layers that start from torch's random numbers, or remove loop.mup.",
        )
    factor = 1 / scaling.multiplier
    if scheme.is_scalable(scaling.role):
        factor = scaling.init_std * scheme.spread / scheme.other_spread
    is_zero = scheme.kind == "constant" and not scheme.spread
    if is_frozen and not is_zero and not math.isclose(factor, 1, rel_tol=0.02 + scheme.noise):
        raise SettingError(
            "loop.mup",
            f'"{name}" is frozen, and muP would rescale it. Train it, keep its layer apart from the width, or '
            "remove loop.mup.",
        )


@torch.no_grad()
def rescale(
    values: Tensor,
    scheme: Scheme,
    scaling: TensorScaling,
    growths: Sequence[tuple[float, float]],
    pooled: Callable[[Sequence[float]], Sequence[float]],
) -> None:
    """`values` may be a shard of the tensor, and `pooled` sums numbers over its shards."""
    values = _real(values)
    whole = 1 / scaling.multiplier
    factor = 1.0  # on the random part
    if scheme.is_scalable(scaling.role):
        squares, count = pooled(_squares(values, scheme.centre, scheme.constants))
        if squares:
            factor = scaling.init_std * scaling.multiplier / scheme.own_ratio(squares, count, growths)
    if not (scheme.centre or any(scheme.constants)):
        if not _is_one(factor * whole):
            values.mul_(factor * whole)
    elif not (_is_one(factor) and _is_one(whole)):
        is_constant = torch.isin(values, values.new_tensor(scheme.constants))
        values.copy_(torch.where(is_constant, values, scheme.centre + (values - scheme.centre) * factor) * whole)


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < _SAME


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _few_values(tensor: Tensor) -> tuple[float, ...] | None:
    """Its distinct values, unless they are many. Its start mostly tells, which spares sorting a large one."""
    for part in (tensor.reshape(-1)[:4096], tensor):
        distinct = part.unique()
        if len(distinct) > _MOST_CONSTANTS:
            return None
    return tuple(distinct.tolist())
