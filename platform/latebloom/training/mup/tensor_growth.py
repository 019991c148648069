"""How one parameter grows with the width, from its shapes, its layers and its uses at two widths."""

import math
from dataclasses import dataclass
from typing import TypeVar

from latebloom.training.mup.layouts import Layout
from latebloom.training.mup.rules import Role, role_of
from latebloom.training.mup.uses import Use

Item = TypeVar("Item")
Pair = tuple[Item, Item]  # at the base width, and at the other
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorGrowth:
    shapes: Pair[Shape]
    layouts: Pair[Layout]
    is_guess: bool = False
    readout: Layout | None = None  # of its second use, if it is tied
    # The model's own factors on its effect, at the other width over the base.
    gain: float = 1.0
    readout_gain: float = 1.0

    @property
    def is_tied(self) -> bool:
        return self.readout is not None

    @property
    def role(self) -> Role:
        return _role(self.shapes, self.layouts)

    def fans(self, shape: Shape, groups: int) -> tuple[float, float]:
        """Its fan-in and fan-out with this shape, over those at the base."""
        return _fans((self.shapes[0], shape), (self.layouts[0], Layout(self.layouts[0].summed_axes, groups)))

    @property
    def other_fans(self) -> tuple[float, float]:
        return _fans(self.shapes, self.layouts)


def _fans(shapes: Pair[Shape], layouts: Pair[Layout]) -> tuple[float, float]:
    if not all(map(math.prod, shapes)):
        return 1.0, 1.0
    fan_in = layouts[1].fan_in(shapes[1]) / layouts[0].fan_in(shapes[0])
    return fan_in, layouts[1].fan_out(shapes[1]) / layouts[0].fan_out(shapes[0])


def _is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def _role(shapes: Pair[Shape], layouts: Pair[Layout]) -> Role:
    fan_in, fan_out = _fans(shapes, layouts)
    return role_of(fan_in != 1, fan_out != 1, _is_matrix(shapes[1]) or bool(layouts[0].summed_axes))


def _gain(uses: Pair[list[Use]], role: Role) -> float:
    """Of the factors next to a tensor, only two kinds are its own: growing after an input, shrinking at a readout.

    Others belong to what surrounds it, such as an attention scale on the queries or the root inside a norm.
    """
    if not all(uses):
        return 1.0
    base, other = uses[0][0], uses[1][0]
    own = other.own_gain / base.own_gain
    after = other.gain_after / base.gain_after
    if role in ("input", "vector"):
        is_additive = base.layout is not None or base.call.name in ("add", "linear", "conv1d", "conv2d", "conv3d")
        return own * max(after, 1.0) if is_additive else 1.0
    if role == "hidden":
        return own
    return own * min(after * other.gain_before / base.gain_before, 1.0)


def growth_of(shapes: Pair[Shape], known: Pair[list[Layout]], uses: Pair[list[Use]]) -> TensorGrowth:
    seen = [(use.layout, use.layout) for use in uses[0] if use.layout]
    layouts = seen or list(zip(*known, strict=False))
    if not layouts:
        has_plain_uses = bool(uses[0]) and all(use.is_as_activations for use in uses[0])
        is_vector = has_plain_uses or not _is_matrix(shapes[1])
        growing = [axis for axis, size in enumerate(shapes[0]) if size != shapes[1][axis]]
        layout = Layout() if is_vector or growing in ([], [0]) else Layout((growing[-1],))
        is_guess = shapes[0] != shapes[1] and not is_vector
        return TensorGrowth(shapes, (layout, layout), is_guess, gain=_gain(uses, _role(shapes, (layout, layout))))
    by_role = {_role(shapes, pair): pair for pair in reversed(layouts)}
    as_input = by_role.get("input") or by_role.get("vector")
    if "output" not in by_role or as_input is None:
        return TensorGrowth(shapes, layouts[0], gain=_gain(uses, _role(shapes, layouts[0])))
    readout = by_role["output"][0]

    def uses_with(layout: Layout) -> Pair[list[Use]]:
        return [use for use in uses[0] if use.layout == layout], [use for use in uses[1] if use.layout == layout]

    gains = _gain(uses_with(as_input[0]), "input"), _gain(uses_with(readout), "output")
    return TensorGrowth(shapes, as_input, False, readout, *gains)
