"""What a model holds outside its state dict and a checkpoint can keep: plain attributes and unsaved buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latebloom.training import trees

_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype}


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or isinstance(value, np.integer | np.floating | np.bool_)


def is_storable(value: Any) -> bool:
    """Whether it comes back from a checkpoint as the same kind of thing."""
    if type(value) is Tensor:
        is_trained = value.requires_grad and value.is_leaf
        return value.layout == torch.strided and not (is_trained or value.is_meta or value.is_nested)
    if type(value) is dict:
        return all(is_scalar(key) and is_storable(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_storable, value))
    return is_scalar(value)


def are_equal(first: Any, second: Any) -> bool:
    """For storable values, on any device. NaN equals NaN."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        first, second = (each.dequantize() if each.is_quantized else each.to_dense().cpu() for each in (first, second))
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
    if is_scalar(first) and is_scalar(second):
        return bool(first == second or (first != first and second != second))
    if type(first) is not type(second) or len(first) != len(second):
        return False
    if isinstance(first, dict):
        return are_equal(list(first.items()), list(second.items()))
    return all(map(are_equal, first, second))


def stored(value: Any, is_buffer: bool) -> dict[str, Any]:
    """A frozen copy, in the form that `set_values` takes."""
    devices: list[str] = []
    trees.each(lambda tensor: devices.append(tensor.device.type), value)
    return {"value": trees.frozen(value), "buffer": is_buffer, "on_cpu": set(devices) <= {"cpu"}}


def set_values(model: nn.Module, values: Mapping[str, Mapping[str, Any]]) -> None:
    """`values` are named as in a state dict. Those of modules that this model lacks are passed over."""
    modules = dict(model.named_modules())
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    for key, entry in values.items():
        path, _, name = key.rpartition(".")
        if path not in modules:
            continue
        value = trees.frozen(entry["value"])
        if entry["buffer"] or not entry["on_cpu"]:
            value = trees.moved(value, device)
        if entry["buffer"]:
            modules[path].register_buffer(name, value, persistent=False)
        else:
            setattr(modules[path], name, value)
