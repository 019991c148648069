"""Which axes of a parameter its layer sums over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ELEMENTWISE = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.PReLU)


@dataclass(frozen=True)
class Layout:
    summed_axes: tuple[int, ...] = ()  # none for a table or a bias
    groups: int = 1  # that share out the summed axes

    def fan_in(self, shape: tuple[int, ...]) -> float:
        return math.prod(shape[axis] for axis in self.summed_axes) / self.groups

    def fan_out(self, shape: tuple[int, ...]) -> float:
        return math.prod(shape) / self.fan_in(shape)


def _layout_in(module: nn.Module, name: str, axes: int) -> Layout | None:
    if isinstance(module, _ELEMENTWISE) or (axes == 1 and name.startswith(("bias", "in_proj_bias"))):
        return Layout()
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and name.startswith("weight_"):
        return Layout((1,))
    if isinstance(module, nn.MultiheadAttention):
        return Layout((1,)) if name.endswith("proj_weight") else Layout()
    if name not in ("weight", "weight_orig") or axes < 2:  # Pruning renames it.
        return None
    if isinstance(module, (nn.Linear, nn.Bilinear, *_CONVOLUTIONS)):
        return Layout(tuple(range(1, axes)))
    if isinstance(module, _TRANSPOSED):
        return Layout((0, *range(2, axes)), module.groups)
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return Layout((0,))
    return None


def _owners(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for module in model.modules():
        for own_name, parameter in module.named_parameters(recurse=False):
            yield names[id(parameter)], module, own_name, parameter


def known_layouts(model: nn.Module) -> dict[str, list[Layout]]:
    """By the layers that hold each parameter, of which a tied one has several. Empty where no layer tells."""
    layouts: dict[str, list[Layout]] = {}
    for name, module, own_name, parameter in _owners(model):
        layout = _layout_in(module, own_name, parameter.ndim)
        layouts.setdefault(name, []).extend([layout] if layout else [])
    return layouts
