"""Factors by which a layer's output differs from what it stands for, as in `self.head(x) / width`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from latebloom.training.learner import Learner
from latebloom.training.weights import uncompiled_name

_RESHAPES = ("view", "reshape", "flatten", "squeeze", "transpose", "permute", "contiguous", "float", "to")


def operation_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).strip("_")


def factor_of(operation: str, args: Any) -> float | None:
    """By how much the call scales its first argument, if it does no more than that."""
    if operation in _RESHAPES:
        return 1.0
    is_product = operation in ("mul", "rmul", "imul")
    if len(args) != 2 or not (is_product or operation in ("div", "idiv", "truediv", "itruediv")):
        return None
    number = args[1]
    if not (isinstance(number, int | float) or (isinstance(number, Tensor) and number.numel() == 1)) or not number:
        return None
    size = abs(float(number.abs() if isinstance(number, Tensor) else number))
    return size if is_product else 1 / size


class FactorWatcher(TorchFunctionMode):
    """While it is entered, it finds the number that each followed output is next multiplied by."""

    def __init__(self) -> None:
        super().__init__()
        self.factors: dict[str, float] = {}
        self._origins = WeakTensorKeyDictionary()  # each layer that returned the tensor, and the factor since

    def follow(self, layer: str, output: Tensor) -> None:
        self._origins[output] = self._origins.get(output, {}) | {layer: 1.0}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origins = self._origins.get(args[0]) if args and isinstance(args[0], Tensor) else None
        factor = factor_of(operation_of(func), args) if origins else None
        result = func(*args, **(kwargs or {}))
        if origins and factor and isinstance(result, Tensor):
            self._origins[result] = {layer: earlier * factor for layer, earlier in origins.items()}
            if factor != 1:
                self.factors |= self._origins[result]
        return result


@contextmanager
def without_stored_factors(learner: Learner) -> Iterator[None]:
    """`loop.mup` keeps some factors in weights, such as a tied readout's in the norm before it. This undoes it."""
    scalings = learner.mup.tensors if learner.mup else {}
    stored = []
    for name, weight in learner.model.named_parameters():
        scaling = scalings.get(uncompiled_name(name))
        if scaling and scaling.multiplier != 1:
            stored.append((weight, weight.detach().clone()))
            weight.data.mul_(scaling.multiplier)
    yield
    for weight, value in stored:
        weight.data.copy_(value)
