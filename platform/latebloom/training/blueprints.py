"""Modules and parametrizations that a callback added, described well enough to put them into a new model.

A blueprint is data: a class's name, plain attributes and shapes. Building one imports and unpickles nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from latebloom.training import trees
from latebloom.training.model_changes import attributes_of, module_part
from latebloom.training.model_values import is_storable


class NoBlueprint(Exception):
    pass


def _describe(module: nn.Module) -> dict[str, Any]:
    attributes = attributes_of(module)
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    if has_hooks or parametrize.is_parametrized(module) or not is_storable(attributes):
        raise NoBlueprint
    unsaved = module._non_persistent_buffers_set
    # torch's public listings leave out a None, such as the bias of a layer that has none.
    tensors = {**module._parameters, **module._buffers}
    return {
        "class": [type(module).__module__, type(module).__qualname__],
        "attributes": attributes,
        "forms": {name: None if one is None else [list(one.shape), one.dtype] for name, one in tensors.items()},
        "parameters": list(module._parameters),
        "unsaved": {name: tensors[name] for name in tensors if name in unsaved},
        "children": {name: None if child is None else _describe(child) for name, child in module._modules.items()},
    }


def _find_class(home: str, qualname: str) -> type[nn.Module]:
    classes = [nn.Module]
    for known in classes:  # The list grows as it is read.
        classes += type.__subclasses__(known)
    named = [known for known in classes if known.__qualname__ == qualname]
    # A task's file can have another module name in another process. The latest definition counts.
    found = [known for known in named if known.__module__ == home] or list(set(named))
    if len({known.__module__ for known in found}) != 1:
        raise NoBlueprint(qualname)
    return found[-1]


def _build(blueprint: Mapping[str, Any]) -> nn.Module:
    kind = _find_class(*blueprint["class"])
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(trees.frozen(blueprint["attributes"]))
    for name, form in blueprint["forms"].items():
        tensor = None if form is None else torch.ones(form[0], dtype=form[1])
        if name in blueprint["unsaved"]:
            module.register_buffer(name, trees.frozen(blueprint["unsaved"][name]), persistent=False)
        elif name in blueprint["parameters"]:
            module.register_parameter(
                name, None if tensor is None else nn.Parameter(tensor, tensor.is_floating_point())
            )
        else:
            module.register_buffer(name, tensor)
    for name, child in blueprint["children"].items():
        module.add_module(name, None if child is None else _build(child))
    return module


def _is_within(part: str, path: str) -> bool:
    return f'"{path}"' in part or f'"{path}.' in part


def plan_rebuilding(model: nn.Module, parts: Sequence[str]) -> dict[str, Any]:
    """For `rebuild`. `lost` has those of the changed `parts` that it cannot bring back."""
    modules: dict[str, Any] = {}
    parametrizations: dict[str, Any] = {}
    lost = list(parts)
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        try:
            if module_part(f"{prefix}parametrizations") in lost and parametrize.is_parametrized(module):
                chains: Any = module.parametrizations
                parametrizations[path] = {name: [_describe(step) for step in chain] for name, chain in chains.items()}
                covered = [f"{prefix}{name}" for name in ("parametrizations", *chains)]
                lost = [part for part in lost if not any(_is_within(part, name) for name in covered)]
                lost = [part for part in lost if part != module_part(path)]  # torch gives it another class.
            elif path and module_part(path) in lost:
                modules[path] = _describe(module)
                lost = [part for part in lost if not _is_within(part, path)]
        except NoBlueprint:
            continue
    return {"modules": modules, "parametrizations": parametrizations, "lost": lost}


def rebuild(model: nn.Module, plan: Mapping[str, Any]) -> None:
    """The new parts' weights are placeholders until the state dict is loaded."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    for path, blueprint in plan["modules"].items():
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, _build(blueprint).to(device))
    for path, chains in plan["parametrizations"].items():
        for name, chain in chains.items():
            for blueprint in chain:
                step = _build(blueprint).to(device)
                parametrize.register_parametrization(model.get_submodule(path), name, step, unsafe=True)
