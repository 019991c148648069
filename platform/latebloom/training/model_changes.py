"""How a model and its optimizer differ from those that the task built, apart from their state dicts.

A checkpoint keeps *values*: plain attributes, unsaved buffers, and which weights are trainable. It cannot keep
*parts*, which are code and objects: modules, parametrizations, new parameters and hooks. It only names those.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod

from latebloom.training.model_values import are_equal, is_scalar, is_storable, set_values, stored

_TORCHS_OWN = frozenset(vars(nn.Module()))
# torch has no public way to list hooks.
_MODULE_HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "gradient pre-hook",
    "_backward_hooks": "gradient hook",
}
_TENSOR_HOOKS = {"_backward_hooks": "gradient hook", "_post_accumulate_grad_hooks": "gradient post-hook"}
_OPTIMIZER_HOOKS = {"_optimizer_step_pre_hooks": "optimizer pre-hook", "_optimizer_step_post_hooks": "optimizer hook"}


def affects_outputs(part: str) -> bool:
    return not part.startswith(("gradient ", "optimizer "))


def module_part(path: str) -> str:
    return f'module "{path}"' if path else "the model's class"


def attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


class _Identity:
    """Equal for the very same object. Holding the object keeps its id from being used again."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.thing is other.thing


def _fingerprint(thing: Any) -> Any:
    """Differs once the thing is replaced, or an item or a plain field of it is."""
    if is_scalar(thing):
        return repr(thing)
    if isinstance(thing, Mapping):
        return [(_fingerprint(key), _fingerprint(item)) for key, item in thing.items()]
    if isinstance(thing, list | tuple | set):
        return [_fingerprint(item) for item in thing]
    if isinstance(thing, np.ndarray):
        return thing.shape, zlib.crc32(thing.tobytes())
    if isinstance(thing, nn.Module | Tensor):
        return _Identity(thing)
    fields = getattr(thing, "__dict__", {})
    return _Identity(thing), {name: repr(value) for name, value in fields.items() if is_scalar(value)}


@dataclass
class _Survey:
    values: dict[str, tuple[Any, bool]] = field(default_factory=dict)  # each with whether it is a buffer; not copies
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)  # fingerprints, by a description for people

    def add_hooks(self, owner: Any, kinds: Mapping[str, str], where: str) -> None:
        for attribute, kind in kinds.items():
            if registered := getattr(owner, attribute, None):
                hooks = [hook for hook in registered.values() if not isinstance(hook, BasePruningMethod)]
                for number, hook in enumerate(hooks, 1):
                    self.parts[f"{kind} {number}{where}"] = _fingerprint(hook)

    def add_module(self, path: str, module: nn.Module) -> None:
        prefix = f"{path}." if path else ""
        label = f'"{path}"' if path else "the model"
        self.parts[module_part(path)] = _Identity(module), type(module)
        self.add_hooks(module, _MODULE_HOOKS, f" on {label}")
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        attributes = attributes_of(module)
        for name in list(attributes):
            if f"{name}_orig" in parameters and f"{name}_mask" in buffers:  # The state dict tells all about pruning.
                parameters[name] = parameters.pop(f"{name}_orig")
                del attributes[name], buffers[f"{name}_mask"]
        for name, parameter in parameters.items():
            self.parameters[prefix + name] = parameter
            shape = None if is_lazy(parameter) else parameter.shape
            self.parts[f'parameter "{prefix}{name}"'] = _Identity(parameter), shape, parameter.dtype
            self.add_hooks(parameter, _TENSOR_HOOKS, f' on "{prefix}{name}"')
        for name, value in (attributes | buffers).items():
            if name in buffers and name not in module._non_persistent_buffers_set:
                self.parts[f'buffer "{prefix}{name}"'] = True
            elif is_storable(value):
                self.values[prefix + name] = value, name in buffers
            else:
                self.parts[_attribute(prefix + name)] = _fingerprint(value)

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.add_hooks(optimizer, _OPTIMIZER_HOOKS, "")
        own = {id(parameter) for parameter in self.parameters.values()}
        for number, group in enumerate(optimizer.param_groups):
            if others := [tensor for tensor in group["params"] if id(tensor) not in own]:
                # No state dict holds these, so each update to them counts as a change.
                content = [float(torch.linalg.vector_norm(tensor.detach())) for tensor in others]
                self.parts[f"optimizer group {number}, with tensors outside the model"] = repr(content)

    def stored_values(self) -> dict[str, dict[str, Any]]:
        return {key: stored(*entry) for key, entry in self.values.items()}

    def trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self.parameters.items()}

    def values_unlike(self, earlier: Mapping[str, Mapping[str, Any]]) -> list[str]:
        return [
            key
            for key, (value, _) in self.values.items()
            if key not in earlier or not are_equal(value, earlier[key]["value"])
        ]

    def parts_unlike(self, earlier: Mapping[str, Any]) -> list[str]:
        return [key for key in {**self.parts, **earlier} if self.parts.get(key) != earlier.get(key)]


def _attribute(key: str) -> str:
    return f'attribute "{key}"'


class ModelChanges:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model = model
        self._optimizer = optimizer
        built = self._survey()
        self._built_values = built.stored_values()
        self._built_trainable = built.trainable()
        self._built_parts = built.parts
        self._last_parts = dict(built.parts)
        self._scratch: set[str] = set()  # attributes in which the model keeps objects for itself

    def _survey(self) -> _Survey:
        survey = _Survey()
        for path, module in self._model.named_modules():
            survey.add_module(path, module)
        survey.add_optimizer(self._optimizer)
        return survey

    @contextmanager
    def by_the_model(self) -> Iterator[None]:
        """Parts that change inside, as a lazy layer or a cache does, are the model's own affair: it does so again."""
        before = self._survey()
        values = before.stored_values()
        yield
        after = self._survey()
        parts = after.parts_unlike(before.parts)
        if parts:  # A flag that says "set up" must not be restored without what was set up.
            self._scratch.update(map(_attribute, after.values_unlike(values)))
            self._scratch.update(map(_attribute, values.keys() - after.values.keys()))
        for part in parts:
            if part.startswith("attribute "):
                self._scratch.add(part)
            else:
                self._built_parts[part] = self._last_parts[part] = after.parts.get(part)

    def have_parts_changed(self) -> bool:
        """Since the last call."""
        survey = self._survey()
        changed = set(survey.parts_unlike(self._last_parts)) - self._scratch
        self._last_parts = survey.parts
        return bool(changed)

    def state_dict(self) -> dict[str, Any]:
        """Only what differs from the model as built, so that a parameter which PBT changes still takes effect."""
        survey = self._survey()
        removed = [_attribute(key) for key in self._built_values if key not in survey.values]
        parts = dict.fromkeys(survey.parts_unlike(self._built_parts) + removed)
        values = [key for key in survey.values_unlike(self._built_values) if _attribute(key) not in self._scratch]
        trainable = survey.trainable()
        return {
            "parts": [part for part in parts if part not in self._scratch],
            "values": {key: stored(*survey.values[key]) for key in values},
            "trainable": {name: flag for name, flag in trainable.items() if flag != self._built_trainable.get(name)},
            "in_eval": [path for path, module in self._model.named_modules() if not module.training],
        }

    def load_values(self, changed: Mapping[str, Mapping[str, Any]]) -> None:
        """Give the model these values, and for the rest those that it was built with."""
        wanted = {key: entry for key, entry in self._built_values.items() if _attribute(key) not in self._scratch}
        wanted |= {key: dict(entry) for key, entry in changed.items()}
        survey = self._survey()
        keys = [key for key in survey.values_unlike(wanted) if key in wanted]
        keys += [key for key in changed if key not in survey.values]
        set_values(self._model, {key: wanted[key] for key in keys})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_values(state["values"])
        trainable = self._built_trainable | state["trainable"]
        for name, parameter in self._survey().parameters.items():
            parameter.requires_grad = trainable.get(name, parameter.requires_grad)
        in_eval = set(state["in_eval"])
        for path, module in self._model.named_modules():
            module.training = path not in in_eval
