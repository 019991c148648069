"""The objects that a user gives to `trial.epochs`, as a checkpoint's files and back."""

import copy
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from latebloom.errors import InputError
from latebloom.training import rng, trees
from latebloom.training.checkpoints import deserialize
from latebloom.training.weights import are_same_weights, load_tensors, parameter_count, weights_of
from latebloom.worker.own_code.link import Files, Resume

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ARRAY = "$array"
_SCHEDULED_OPTIONS = ("lr", "betas", "momentum")


def unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, DistributedDataParallel | nn.DataParallel):
        module = module.module
    return module


def spread(objects: Mapping[str, Any]) -> dict[str, Any]:
    """A list or a dict of things that have a state dict, such as optimizers, as `name_0`, `name_1` or `name_key`."""
    found: dict[str, Any] = {}
    for name, thing in objects.items():
        members: Mapping[Any, Any] = thing if isinstance(thing, dict) else {}
        if isinstance(thing, list | tuple):
            members = dict(enumerate(thing))
        if members and all(hasattr(member, "state_dict") for member in members.values()):
            found |= {f"{name}_{key}": member for key, member in members.items()}
        else:
            found[name] = thing
    return found


def model_among(objects: Mapping[str, Any]) -> nn.Module | None:
    """What `model.pt` holds: the module called `model`, or the only one, or else all of them by name."""
    modules = {name: unwrapped(each) for name, each in objects.items() if isinstance(each, nn.Module)}
    if "model" in modules or len(modules) < 2:
        return modules.get("model", next(iter(modules.values()), None))
    return nn.ModuleDict(modules)


class LoopState:
    """The keys of its files are part of the checkpoint format."""

    def __init__(self, objects: Mapping[str, Any], device: torch.device) -> None:
        for name, thing in objects.items():
            _check_restorable(name, thing)
        self.objects = {name: thing for name, thing in objects.items() if thing is not None}
        self.model = model_among(self.objects)
        self._device = device
        self.modules = {name: unwrapped(each) for name, each in self.objects.items() if isinstance(each, nn.Module)}
        self._scored: dict[str, Tensor] | None = None

    @property
    def parameters(self) -> int | None:
        return None if self.model is None else parameter_count(self.model)

    def note_scored_weights(self) -> None:
        """The code may change them before the epoch ends, as when it swaps an average out again."""
        self._scored = self._weights()

    def forget_scored_weights(self) -> None:
        self._scored = None

    def files(self) -> Files:
        state: dict[str, Any] = {
            "objects": {name: _state_of(name, thing) for name, thing in self._others().items()},
            "modules": {name: switches_of(module) for name, module in self.modules.items()},
            "groups": self._group_names(),
        }
        files: Files = {"state.pt": state, "random.pt": rng.Snapshot.take(self._device).state_dict()}
        if (weights := self._weights()) is not None:
            files["model.pt"] = weights
            if self._scored is not None and not are_same_weights(self._scored, weights):
                files["model.pt"] = self._scored
                state["changed_model"] = weights
        return files

    def load(self, resume: Resume, horizon: int) -> None:
        state = deserialize(resume.files["state.pt"])
        others = self._others()
        if unlike := (others.keys() ^ state["objects"].keys()) | (self.modules.keys() ^ state["modules"].keys()):
            raise InputError(
                f'the checkpoint does not fit: trial.epochs was given "{min(unlike)}" only then, or only now. '
                "Undo that edit, or start another sweep."
            )
        if self.model is not None:
            load_tensors(self.model, state.get("changed_model") or deserialize(resume.files["model.pt"]))
        # Built for the new horizon, a scheduler would be given the old one again with its state.
        rebuilt = {} if resume.horizon == horizon else schedulers_among(others)
        as_built = [(group, copy.copy(group)) for each in rebuilt.values() for group in each.optimizer.param_groups]
        self._regroup(state["groups"])
        for name, thing in others.items():
            if name not in rebuilt:
                _restore(thing, _with_arrays(state["objects"][name]))
        for name, module in self.modules.items():
            set_switches(module, state["modules"][name])
        if rebuilt:
            step_again(rebuilt, state["objects"], [options for _, options in as_built])
        if resume.has_same_ranks:
            rng.Snapshot.from_state_dict(deserialize(resume.files["random.pt"])).restore(self._device)
        else:
            rng.seed(rng.derive(torch.initial_seed(), resume.epoch), self._device)

    def _weights(self) -> dict[str, Tensor] | None:
        return None if self.model is None else trees.frozen(weights_of(self.model), "the model")

    def _others(self) -> dict[str, Any]:
        """All that `model.pt` does not hold."""
        if "model" in self.modules:
            return {name: self.modules.get(name, each) for name, each in self.objects.items() if name != "model"}
        return {name: thing for name, thing in self.objects.items() if name not in self.modules}

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{prefix}.{name}": weight
            for prefix, module in self.modules.items()
            for name, weight in module.named_parameters()
        }

    def _group_names(self) -> dict[str, list[list[str | None]]]:
        """Each optimizer's parameters by group, as the loop may add a group when it unfreezes a layer."""
        names = {id(weight): name for name, weight in self._named_parameters().items()}
        return {
            name: [[names.get(id(weight)) for weight in group["params"]] for group in thing.param_groups]
            for name, thing in self.objects.items()
            if isinstance(thing, Optimizer)
        }

    def _regroup(self, saved: Mapping[str, list[list[str | None]]]) -> None:
        weights = self._named_parameters()
        present = self._group_names()
        for name, groups in saved.items():
            if groups != present[name] and all(member in weights for group in groups for member in group):
                regrouped = [{"params": [weights[str(member)] for member in group]} for group in groups]
                self.objects[name].param_groups[:] = regrouped


def _check_restorable(name: str, thing: Any) -> None:
    has_state = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    if thing is None or has_state or isinstance(thing, (*GENERATORS, dict, list, Tensor)):
        return
    raise InputError(
        f"trial.epochs cannot restore {name}, a {type(thing).__name__}. It takes whatever has state_dict and "
        "load_state_dict, a tensor, a random generator, or a dict or list of numbers, which is the place for a counter."
    )


def switches_of(module: nn.Module) -> dict[str, Any]:
    """What a loop may change in a module, and its state dict does not hold."""
    return {
        "frozen": [name for name, weight in module.named_parameters() if not weight.requires_grad],
        "in_eval": [name for name, part in module.named_modules() if not part.training],
    }


def set_switches(module: nn.Module, switches: Mapping[str, list[str]]) -> None:
    frozen = set(switches["frozen"])
    in_eval = set(switches["in_eval"])
    for name, weight in module.named_parameters():
        if weight.requires_grad == (name in frozen):
            weight.requires_grad = name not in frozen
    for name, part in module.named_modules():
        part.training = name not in in_eval


def _state_of(name: str, thing: Any) -> Any:
    state: Any
    if isinstance(thing, nn.Module):
        return trees.frozen(weights_of(thing), name)
    if isinstance(thing, torch.Generator):
        state = thing.get_state()
    elif isinstance(thing, np.random.Generator):
        state = thing.bit_generator.state
    elif isinstance(thing, np.random.RandomState):
        state = thing.get_state()
    elif isinstance(thing, random.Random):
        state = thing.getstate()
    else:
        state = thing.state_dict() if hasattr(thing, "state_dict") else thing
    return trees.frozen(trees.map_leaves(_without_array, state), name)


def _restore(thing: Any, state: Any) -> None:
    if isinstance(thing, nn.Module):
        load_tensors(thing, state)
    elif isinstance(thing, torch.Generator | np.random.RandomState):
        thing.set_state(state)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif isinstance(thing, random.Random):
        thing.setstate(state)
    elif isinstance(thing, Tensor):
        thing.detach().copy_(state)
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(state)
    elif isinstance(thing, list):
        thing[:] = state
    else:
        placed = {key: _beside(thing.get(key), value) for key, value in state.items()}
        thing.clear()
        thing.update(placed)


def _beside(present: Any, saved: Any) -> Any:
    """An optimizer may hold a tensor that the code keeps in a dict, so that one stays the same object."""
    if not (isinstance(present, Tensor) and isinstance(saved, Tensor)):
        return saved
    if not present.requires_grad:
        return saved.to(present.device)
    present.detach().copy_(saved)
    return present


def _without_array(leaf: Any) -> Any:
    """torch loads no NumPy array without unpickling code."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(leaf.copy())}
    return leaf


def _with_arrays(state: Any) -> Any:
    if type(state) is dict:
        return state[_ARRAY].numpy() if _ARRAY in state else {key: _with_arrays(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_with_arrays, state))
    return state


def schedulers_among(objects: Mapping[str, Any]) -> dict[str, LRScheduler]:
    """Those that follow the count of their steps, and so can be stepped again."""
    return {
        name: thing
        for name, thing in objects.items()
        if isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau)
    }


def step_again(schedulers: Mapping[str, LRScheduler], saved: Mapping[str, Any], as_built: list[dict]) -> None:
    """Take the schedulers from their start to where they were. `as_built` has the options of each one's groups."""
    groups = [group for scheduler in schedulers.values() for group in scheduler.optimizer.param_groups]
    by_first_weight = {id(options["params"][0]): options for options in as_built if options["params"]}
    for group in groups:
        options = by_first_weight.get(id(group["params"][0]), {}) if group["params"] else {}
        group.update({key: options[key] for key in _SCHEDULED_OPTIONS if key in options})
    steps = {name: _steps_taken(saved[name]) - _steps_taken(each.state_dict()) for name, each in schedulers.items()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a step without an update
        for step in range(max(steps.values())):
            for name, scheduler in schedulers.items():
                if step < steps[name]:
                    scheduler.step()


def _steps_taken(state: Mapping[str, Any]) -> int:
    """A ChainedScheduler leaves the counting to its parts."""
    return state["last_epoch"] if "last_epoch" in state else _steps_taken(state["_schedulers"][0])
