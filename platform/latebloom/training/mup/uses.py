"""What a traced forward pass shows of each parameter: the axes that it is summed over, and the factors around it."""

from collections.abc import Iterator
from dataclasses import dataclass

from latebloom.training.mup.layouts import Layout
from latebloom.training.mup.trace import Call, Trace, Value, gain_after, gain_before

# With the position of the first factor.
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "grouped_mm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_LOOKUPS = ("embedding", "embedding_bag", "getitem", "index_select")
# Where a parameter stands in for activations, as positions, class tokens and learned queries do.
_AS_ACTIVATIONS = ("add", "sub", "cat", "concat", "stack", "where", "layer_norm", "rms_norm", "linear", "lstm", "gru")

Operand = tuple[Value, tuple[int, ...]]  # with its summed axes


@dataclass(frozen=True)
class Use:
    call: Call
    layout: Layout | None  # None where it is added or multiplied entry by entry, or the call is not understood
    own_gain: float  # a constant on the parameter itself
    gain_before: float  # on what it multiplies
    gain_after: float

    @property
    def is_as_activations(self) -> bool:
        return self.call.name in _AS_ACTIVATIONS


def product_in(call: Call) -> list[Operand]:
    """The factors, if the call is a sum of products."""
    if call.name in ("linear", *_CONVOLUTIONS):
        given, weight = call.argument(0, "input"), call.argument(1, "weight")
        if call.name == "linear":
            return [(given, (len(given.shape) - 1,)), (weight, (len(weight.shape) - 1,))]
        return [(given, (1,)), (weight, tuple(range(1, len(weight.shape))))]
    if call.name in _PRODUCTS and len(call.inputs) >= _PRODUCTS[call.name] + 2:
        left, right = call.inputs[_PRODUCTS[call.name] :][:2]
        return [(left, (len(left.shape) - 1,)), (right, (max(len(right.shape) - 2, 0),))]
    if call.name == "einsum" and isinstance(call.args[0], str) and len(call.inputs) > 1:
        return list(_einsum_operands(call.args[0].replace(" ", ""), call.inputs))
    return []


def _einsum_operands(equation: str, operands: list[Value]) -> Iterator[Operand]:
    given, arrow, kept = equation.partition("->")
    if not arrow:
        kept = "".join(letter for letter in given if given.count(letter) == 1)
    for term, operand in zip(given.split(","), operands, strict=True):
        letters = term.replace("...", "." * (len(operand.shape) - len(term) + 3))
        yield operand, tuple(axis for axis, letter in enumerate(letters) if letter != "." and letter not in kept)


def _layout_of(operand: Value, summed: tuple[int, ...], parameter: Value) -> Layout | None:
    """However the parameter was transposed or sliced, an axis of it keeps its stride."""
    own_axes = {stride: axis for axis, stride in enumerate(parameter.strides) if parameter.shape[axis] > 1}
    found = []
    for axis in summed:
        size = operand.shape[axis]
        covered = 1
        while covered < size:  # A view may have joined several axes.
            own_axis = own_axes.get(operand.strides[axis] * covered)
            if own_axis is None:
                return None
            found.append(own_axis)
            covered *= parameter.shape[own_axis]
        if covered > size and len(operand.shape) > len(parameter.shape):  # or split one, as into heads
            return None
    # An axis of size 1 has no stride to tell it by, but it may grow.
    if len(found) < len(summed) and operand is parameter:
        return Layout(summed)
    return Layout(tuple(sorted(found)))


def _use(call: Call, value: Value, parameter: Value) -> Use:
    layout = None
    before = 1.0
    operands = product_in(call)
    others = [operand for operand, _ in operands if operand is not value]
    if len(others) < len(operands):
        is_weight = call.name not in ("linear", *_CONVOLUTIONS) or value is operands[1][0]
        if is_weight and (call.name == "linear" or not any(other.weight for other in others)):
            layout = _layout_of(value, next(axes for operand, axes in operands if operand is value), parameter)
            before = gain_before(others[0]) if others else 1.0
    elif call.name in _LOOKUPS:
        layout = Layout()
    return Use(call, layout, gain_before(value), before, gain_after(call))


def uses_in(trace: Trace) -> dict[str, list[Use]]:
    uses: dict[str, list[Use]] = {name: [] for name in trace.parameters}
    for call in trace.calls:
        source = call.passed_on()
        for value in call.inputs if call.outputs and source is None else ():
            if value.weight:
                uses[value.weight].append(_use(call, value, trace.parameters[value.weight]))
    return uses
