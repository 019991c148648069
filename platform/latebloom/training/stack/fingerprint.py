"""Everything but its tensors that decides what a trial's forward call computes.

A stack runs one member's code on the tensors of all, so its members must agree in all of this.
"""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range}
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 1000  # of a list or a dict, and
_MOST_ELEMENTS = 1_000_000  # of an array. Larger ones are alike only if they are the same object.
_DEPTH = 8

Holder = tuple[dict[Any, Any], Any] | CellType
"""A place that holds the trial's `hp`."""


@dataclass(frozen=True)
class Fingerprint:
    parts: dict[str, Hashable]  # by a name that a user would know
    dropouts: dict[str, float] = field(default_factory=dict)  # each nn.Dropout's rate, which is not among the parts
    holders: list[Holder] = field(default_factory=list, compare=False)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.blake2b(repr(self.parts).encode(errors="backslashreplace"), digest_size=16).digest()

    def differences(self, other: "Fingerprint") -> list[str]:
        return [name for name in self.parts | other.parts if self.parts.get(name) != other.parts.get(name)]


def take_fingerprint(
    model: nn.Module, task: Any, hp: Any, own_state: Mapping[str, tuple[dict[Any, Any], Any, Any]]
) -> Fingerprint:
    modules = dict(model.named_modules(prefix="model"))
    tensors = [
        *model.named_parameters("model", remove_duplicate=False),
        *model.named_buffers("model", remove_duplicate=False),
    ]
    names = {id(each): name for name, each in [*modules.items(), *tensors]} | {id(task): "task", id(hp): "hp"}
    describer = _Describer(names, hp)
    parts: dict[str, Hashable] = {}
    dropouts = {}
    for name, tensor in tensors:
        parts[f"the shape of {name}"] = (names[id(tensor)], tensor.shape, tensor.dtype, tensor.requires_grad)
    for path, module in modules.items():
        children = tuple((name, names.get(id(child))) for name, child in module._modules.items())
        parts[f"the kind of {path}"] = (id(type(module)), children)
        attributes = vars(module)
        for name in attributes.keys() - _OF_EVERY_MODULE:
            if name == "p" and type(module) is nn.Dropout:
                dropouts[path.removeprefix("model").removeprefix(".")] = module.p
            else:
                parts[f"{path}.{name}"] = describer.held(attributes, name, attributes[name])
    for name, (owner, key, value) in own_state.items():
        parts[name] = describer.held(owner, key, value)
    return Fingerprint(dict(sorted(parts.items())), dropouts, describer.holders)


class _Describer:
    def __init__(self, names: dict[int, str], hp: Any) -> None:
        self.holders: list[Holder] = []
        self._names = names
        self._hp = hp

    def held(self, owner: dict[Any, Any], key: Any, value: Any, depth: int = _DEPTH) -> Hashable:
        if value is self._hp:
            self.holders.append((owner, key))
            return "hp"
        return self._describe(value, depth)

    def _in_cell(self, cell: CellType, depth: int) -> Hashable:
        try:
            value = cell.cell_contents
        except ValueError:
            return None
        if value is self._hp:
            self.holders.append(cell)
            return "hp"
        return self._describe(value, depth)

    def _describe(self, value: Any, depth: int) -> Hashable:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:
            return "float", repr(value)  # NaN is unequal to itself.
        if id(value) in self._names and value is not self._hp:  # An hp that cannot be replaced there is no token.
            return "the", self._names[id(value)]
        if not depth or isinstance(value, type | ModuleType):
            return "object", id(value)
        depth -= 1
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return describe_array(value)
        if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
            items = dict.items(value)
            return id(kind), *((self._describe(key, depth), self.held(value, key, each, depth)) for key, each in items)
        if isinstance(value, list | tuple | set | frozenset) and len(value) <= _MOST_ITEMS:
            return id(kind), *(self._describe(each, depth) for each in value)
        if kind is FunctionType:
            cells = tuple(self._in_cell(cell, depth) for cell in value.__closure__ or ())
            return id(value.__code__), cells, self._describe((value.__defaults__, value.__kwdefaults__), depth)
        if kind is MethodType:
            return "method", self._describe((value.__func__, value.__self__), depth)
        if kind is BuiltinFunctionType:
            return value.__qualname__, self._describe(value.__self__, depth)
        if kind is ref:
            return self._describe(value(), depth)
        if kind is partial:
            return "partial", self._describe((value.func, value.args, value.keywords), depth)
        if hasattr(value, "__dict__") and not hasattr(kind, "__slots__") and not isinstance(value, dict | list):
            return id(kind), self._describe(vars(value), depth)
        return "object", id(value)


def describe_array(array: Any) -> Hashable:
    """Equal for arrays with equal contents, if they are small, and otherwise for the same memory."""
    if not isinstance(array, Tensor):
        is_small = array.size <= _MOST_ELEMENTS and not array.dtype.hasobject
        return (str(array.dtype), array.shape, hash(array.tobytes())) if is_small else ("object", id(array))
    if array.layout != torch.strided or array.is_meta:
        return "object", id(array)
    if array.numel() > _MOST_ELEMENTS:
        return array.dtype, array.shape, array.stride(), array.device, array.data_ptr()
    content = array.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return array.dtype, array.shape, hash(content.tobytes())
