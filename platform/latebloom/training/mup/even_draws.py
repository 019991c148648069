"""Random draws without the luck, so that even a tensor of one number shows the scale of its initialisation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_MOST_STRATIFIED = 2**18  # Beyond this there is too little luck to be worth a permutation.


class EvenDraws(TorchDispatchMode):
    """Each uniform or normal tensor gets just the spread that was asked for. The other `sign` mirrors every draw.

    A TorchFunctionMode would not see the draws inside the functions of torch.nn.init.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign = sign
        self._generator = torch.Generator().manual_seed(0)  # A model may seed the global one by itself.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = func.overloadpacket
        if kind in (_aten.uniform_, _aten.rand, _aten.rand_like):
            low, high = _two_numbers(args[1:] if kind is _aten.uniform_ else ())
            self._fill(result, self._uniform, (low + high) / 2, (high - low) / 12**0.5)
        elif kind in (_aten.normal_, _aten.randn, _aten.randn_like):
            self._fill(result, self._normal, *_two_numbers(args[1:] if kind is _aten.normal_ else ()))
        elif func is _aten.normal.float_float:
            self._fill(result, self._normal, *_two_numbers(args[:2]))
        return result

    def _fill(self, tensor: Tensor, draw: Callable[[int], Tensor], mean: float, std: float) -> None:
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            tensor.copy_(draw(tensor.numel()).mul_(self._sign * std).add_(mean).view(tensor.shape))

    def _uniform(self, count: int) -> Tensor:
        if count > _MOST_STRATIFIED:
            return torch.empty(count, device="cpu").uniform_(-(3**0.5), 3**0.5, generator=self._generator)
        # An even number of points has none at zero, which its mirror image could not be told from.
        points = torch.linspace(-1, 1, count + count % 2, device="cpu")[:count]
        return _unit(points)[torch.randperm(count, generator=self._generator, device="cpu")]

    def _normal(self, count: int) -> Tensor:
        return _unit(torch.randn(count, generator=self._generator, device="cpu"))


def _two_numbers(given: tuple[float, ...]) -> tuple[float, float]:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    first, second = (*given, *(0.0, 1.0)[len(given) :])
    return first, second


def _unit(values: Tensor) -> Tensor:
    return values.div_(values.square().mean().sqrt())
