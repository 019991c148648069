"""Finds, among a loop's variables, those with state that `trial.epochs` was not given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader


def unsaved_warning(variables: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    held = {id(thing) for thing in given.values()}
    for thing in given.values():
        if isinstance(thing, nn.Module):
            held.update(map(id, [*thing.modules(), *thing.parameters()]))
        held.update(map(id, getattr(thing, "_schedulers", ())))  # the parts of a SequentialLR
    optimizers = [thing for thing in [*variables.values(), *given.values()] if isinstance(thing, Optimizer)]
    trained = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}

    names = []
    for name, thing in variables.items():
        if id(thing) in held:
            continue
        if _has_state(thing, trained - held):
            names.append(name)
        elif isinstance(thing, DataLoader) and thing.persistent_workers:
            return (
                f"{name} has persistent_workers, whose random streams no checkpoint can hold, so a pause changes the "
                "order of its samples. Turn that off for exact resuming."
            )
        elif isinstance(thing, DataLoader) and thing.generator is not None and id(thing.generator) not in held:
            names.append(f"{name}.generator")
    if not names:
        return None
    keywords = ", ".join(f"{name.replace('.', '_')}={name}" for name in names)
    return f"A pause would reset {', '.join(names)}. Pass all that changes in the loop: trial.epochs(..., {keywords})."


def counters_warning(names: list[str]) -> str:
    entries = ", ".join(f'"{name}": ...' for name in names)
    return (
        f"The loop carries {', '.join(names)} from epoch to epoch, which a pause would reset. "
        f"Keep that in a dict, and pass it: trial.epochs(..., counts=counts) with counts = {{{entries}}}."
    )


def _has_state(thing: Any, unsaved_weights: set[int]) -> bool:
    if isinstance(thing, torch.amp.GradScaler):
        return thing.is_enabled()
    if isinstance(thing, Optimizer | LRScheduler | AveragedModel):
        return True
    if isinstance(thing, nn.Module):
        return any(id(weight) in unsaved_weights for weight in thing.parameters())
    return id(thing) in unsaved_weights
