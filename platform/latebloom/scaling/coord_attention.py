"""Attention logits, which are seldom any module's output, as torch's functions are given them."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from latebloom.scaling.coord_factors import factor_of, operation_of

_POSITIONS = 128  # of queries and of keys: all pairs of a long context would not fit in memory
_SOFTMAXES = (torch.softmax, F.softmax, Tensor.softmax)
_KEEP_THE_SIZE = ("add", "iadd", "masked_fill", "stack", "cat")
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)

ATTENTION_LOGITS = "attention logits"
SOFTMAX_INPUT = "softmax input"


class LogitWatcher(TorchFunctionMode):
    """While it is entered, `on_logits` gets the kind and the values of all logits, and their aligned size if known.

    That is their size if each query pointed along its key. Training takes them that way, too slowly for a few steps
    to show a scale of 1/sqrt(d) for certain.
    """

    def __init__(self, on_logits: Callable[[str, Tensor, float | None], None]) -> None:
        super().__init__()
        self._on_logits = on_logits
        self._aligned = WeakTensorKeyDictionary()  # of matrix products, on their way to a softmax perhaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self._dot_product(*args, **kwargs)
        elif func is F.multi_head_attention_forward:  # The calls that it makes do not come here.
            self._dot_product(*_queries_and_keys(_MULTI_HEAD.bind(*args, **kwargs).arguments))
        elif func in _SOFTMAXES:
            logits = args[0] if args else kwargs["input"]
            self._on_logits(SOFTMAX_INPUT, logits, self._aligned.get(logits))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and args:
            aligned = self._aligned_after(operation_of(func), args, result)
            if aligned is not None:
                self._aligned[result] = aligned
        return result

    def _dot_product(self, query: Tensor, key: Tensor, *_: Any, scale: float | None = None, **__: Any) -> None:
        """Of tensors shaped (..., heads, positions, head size), before any mask."""
        if query.is_nested:
            query, key = query.unbind()[0], key.unbind()[0]
        query, key = query[..., :_POSITIONS, :], key[..., :_POSITIONS, :]
        if min(query.ndim, key.ndim) > 2 and query.shape[-3] > key.shape[-3]:  # Several query heads share a key head.
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
        head_size = query.shape[-1]
        scale = head_size**-0.5 if scale is None else scale
        self._on_logits(ATTENTION_LOGITS, query @ key.mT * scale, _aligned_product(query, key, head_size * scale))

    def _aligned_after(self, operation: str, args: Any, result: Tensor) -> float | None:
        """Follows attention that is written out: a product, which is then scaled, masked and reshaped."""
        if operation in ("matmul", "bmm") and len(args) == 2:
            return _aligned_product(args[0], args[1], args[0].shape[-1])
        if operation == "einsum" and len(args) == 3 and isinstance(args[0], str):
            return _aligned_product(args[1], args[2], _summed_size(args[0], args[1]))
        if operation == "mul" and len(args) == 2 and all(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args):
            return _aligned_product(args[0], args[1], 1)
        source = args[0][-1] if operation in ("stack", "cat") else args[0]
        before = self._aligned.get(source) if isinstance(source, Tensor) else None
        if before is None or operation in _KEEP_THE_SIZE:
            return before
        if operation == "sum":
            return before * args[0].numel() / max(result.numel(), 1)
        factor = factor_of(operation, args)
        return None if factor is None else before * factor


def _aligned_product(left: Tensor, right: Tensor, terms: float) -> float | None:
    if not all(part.is_floating_point() and part.layout == torch.strided and part.numel() for part in (left, right)):
        return None
    return terms * float(left.square().mean().sqrt() * right.square().mean().sqrt())


def _summed_size(equation: str, left: Tensor) -> int:
    """How many terms each result of an einsum of two tensors adds up."""
    operands, _, result = equation.replace(" ", "").partition("->")
    left_letters, _, right_letters = operands.partition(",")
    leading, _, trailing = left_letters.partition("...")
    sizes = dict(zip(leading, left.shape, strict=False)) | dict(zip(trailing[::-1], left.shape[::-1], strict=False))
    return math.prod(size for letter, size in sizes.items() if letter in right_letters and letter not in result)


def _queries_and_keys(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if given.get("use_separate_proj_weight"):
        weights = given["q_proj_weight"], given["k_proj_weight"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)

    def heads(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        projected = F.linear(inputs[:_POSITIONS], weight, bias)  # (positions, batch, width)
        return projected.unflatten(-1, (given["num_heads"], -1)).movedim(0, -2)

    return heads(given["query"], weights[0], biases[0]), heads(given["key"], weights[1], biases[1])
