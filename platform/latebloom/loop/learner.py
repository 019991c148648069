"""A task made concrete for one trial: its parameters, model and data on this rank."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from . import randomness
from .batches import Feed, open_feed
from .params import parameters
from .ranks import Ranks
from .settings import LoopSettings
from .task import Task

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_METHODS = [name for name, member in vars(Task).items() if callable(member) and not name.startswith("_")]


class Learner:
    def __init__(self, task: Task, params: Mapping[str, Any], settings: LoopSettings, ranks: Ranks) -> None:
        self.task, self.settings, self.ranks, self.name = task, settings, ranks, type(task).__name__
        for method in _METHODS:
            if method in vars(task):
                raise InputError(f"{self.name} sets self.{method}, which hides the method {method}(). Rename it.")
        task.hp = parameters(task.Params, params)
        with randomness.apart(0):
            if derived := task.derived_params(task.hp):
                task.hp = parameters(task.Params, {**params, **derived})
        self.hp = task.hp
        self._feeds: dict[str, Feed | None] = {}
        randomness.seed(settings.seed, ranks.device)
        self.model = task.model(self.hp)
        if not isinstance(self.model, nn.Module):
            raise InputError(f"{self.name}.model returned {self.model!r:.80}. Return an nn.Module.")
        self.model.to(ranks.device)
        if settings.compile:
            self.model.compile()
        self.loss_weights = dict(task.loss_weights(self.hp))

    def feed(self, split: str) -> Feed | None:
        if split not in self._feeds:
            self._feeds[split] = open_feed(self.task, split, self.settings, self.ranks)
        return self._feeds[split]

    def required_feed(self, split: str) -> Feed:
        feed = self.feed(split)
        if feed is None:
            raise InputError(f'{self.name}.data("{split}") returned None, so there is no {split} split. Return one.')
        return feed

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.settings.precision)
        return nullcontext() if dtype is None else torch.autocast(self.ranks.device.type, dtype)

    def with_total(self, losses: dict[str, float]) -> dict[str, float]:
        """The losses, and as `loss` their weighted sum, unless one has that name."""
        if "loss" in losses or not losses:
            return losses
        return {**losses, "loss": sum(self.loss_weights.get(name, 1) * value for name, value in losses.items())}

    def weight_norms(self) -> dict[str, float]:
        named = [(_plain(name), tensor) for name, tensor in self.model.named_parameters() if tensor.numel()]
        norms = torch.stack([torch.linalg.vector_norm(tensor.detach()).double() for _, tensor in named]).tolist()
        sizes = [tensor.numel() for _, tensor in named]
        each = {f"weight_norm/{name}": n / size**0.5 for (name, _), n, size in zip(named, norms, sizes, strict=True)}
        return {**each, "weight_norm/total": (sum(norm * norm for norm in norms) / sum(sizes)) ** 0.5}


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {_plain(key): value for key, value in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = {_plain(key): key for key in model.state_dict()}
    try:
        model.load_state_dict({own.get(key, key): value for key, value in weights.items()})
    except RuntimeError as error:
        raise InputError(
            f"the checkpoint does not fit this model. Use the parameters and code that trained it.\n{error}"
        ) from None
