"""Products of two activations, such as attention's scores. Where they sum over a width, muP needs them to be means."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from latebloom.training.mup.initial_weights import power_of
from latebloom.training.mup.trace import Call, Trace, Value, gain_after, gain_before
from latebloom.training.mup.uses import product_in


class _DotProduct(NamedTuple):
    size: float
    scale: float
    call: str


def _is_normalised(value: Value) -> bool:
    while value.maker and (source := value.maker.passed_on()):
        value = source
    if value.maker is None:
        return False
    divisor = value.maker.inputs[-1].maker if value.maker.name == "div" else None
    return value.maker.name == "normalize" or bool(divisor and divisor.name in ("norm", "linalg_vector_norm"))


def _dot_product(call: Call) -> _DotProduct | None:
    if call.name == "multi_head_attention_forward":
        size = call.args[3] / call.args[4]
        return _DotProduct(size, size**-0.5, "nn.MultiheadAttention")
    factors: list[Value] = []
    if call.name == "scaled_dot_product_attention":
        factors = [call.argument(0, "query"), call.argument(1, "key")]
        size = factors[0].shape[-1]
        scale = call.kwargs.get("scale") or size**-0.5
    elif operands := product_in(call):
        factors = [operand for operand, _ in operands]
        size = math.prod(factors[0].shape[axis] for axis in operands[0][1])
        scale = call.kwargs.get("alpha", 1) * gain_after(call)
        if any(factor.weight or factor.is_of_weights for factor in factors):
            return None
    elif call.name == "sum" and (product := call.inputs[0].maker) and product.name == "mul":
        factors = list(dict.fromkeys(product.inputs))  # A square has one.
        size = math.prod(call.inputs[0].shape) / max(math.prod(call.outputs[0].shape), 1)
        scale = gain_after(call)
    if len(factors) < 2 or not all(factor.is_learned for factor in factors) or all(map(_is_normalised, factors)):
        return None
    return _DotProduct(size, abs(scale) * math.prod(map(gain_before, factors)), call.name)


def _dot_products(trace: Trace) -> Iterator[_DotProduct]:
    for call in trace.calls:
        if call.outputs and (product := _dot_product(call)):
            yield product


def _changing(base: Trace, other: Trace) -> list[tuple[_DotProduct, _DotProduct]]:
    products, others = list(_dot_products(base)), list(_dot_products(other))
    if len(products) != len(others):  # A loop over heads makes more calls at the greater width.
        products, others = products[:1], others[:1]
    return [(first, second) for first, second in zip(products, others, strict=False) if first.size != second.size]


def has_growing_heads(base: Trace, other: Trace) -> bool:
    return bool(_changing(base, other))


def attention_note(base: Trace, other: Trace) -> str | None:
    for first, second in _changing(base, other):
        if not (first.size and first.scale and second.scale):
            continue
        exponent = power_of(second.scale / first.scale, second.size / first.size)
        if exponent <= -1:
            continue
        found = {0: "no scale", -0.5: "a scale of 1/sqrt(size)"}.get(exponent, f"a scale of size^{exponent:.2g}")
        remedy = f"Multiply by sqrt({first.size:g})/size" if exponent else f"Multiply by {first.size:g}/size"
        if first.call == "nn.MultiheadAttention":
            remedy = f"Use scaled_dot_product_attention with scale=sqrt({first.size:g})/size"
        return (
            f"loop.mup cannot set an attention scale. In {first.call}, the size of a head (or of another dot product "
            f"of activations) changes with the width, from {first.size:g} at the base, with {found} where muP needs "
            f"1/size. So the best rate may move. {remedy}, or add heads of a fixed size: derive their number from "
            "the width, or give its base value in loop.mup too."
        )
    return None
