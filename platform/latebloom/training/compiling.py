"""torch compiles eight variants of a function at most and then runs it uncompiled. A warm worker meets far more."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from latebloom.config.loop_settings import LoopSettings
from latebloom.training.task import Task

_OPTIMIZER_PARAMS = ("lr", "weight_decay")
_PLAIN = (bool, int, float, str)


class CompiledCode:
    """What this process has compiled. It is kept for a trial that differs only in `lr` or `weight_decay`."""

    def __init__(self) -> None:
        self._task: weakref.ref[Task] | None = None
        self._description = ""

    def make_room(self, task: Task, model: nn.Module, params: Mapping[str, Any], settings: LoopSettings) -> None:
        others = {name: value for name, value in params.items() if name not in _OPTIMIZER_PARAMS}
        # Those two can reach the compiled code too, through an attribute.
        attributes = [plain_attributes(owner) for owner in (task, *model.modules())]
        description = repr([model, others, attributes, settings])
        if self._task is None or self._task() is not task or self._description != description:
            torch.compiler.reset()
        self._task = weakref.ref(task)
        self._description = description


def has_compiled_part(model: nn.Module) -> bool:
    """By `torch.compile(part)` or `part.compile()`."""
    return any(hasattr(part, "_orig_mod") or vars(part).get("_compiled_call_impl") for part in model.modules())


def plain_attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if isinstance(value, _PLAIN)}
