"""A task made concrete for one trial: its parameters, model and data on this rank."""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import describe
from latebloom.errors import InputError, SettingError, nearest
from latebloom.training import rng
from latebloom.training.compiling import CompiledCode, has_compiled_part
from latebloom.training.data.loader import make_loader
from latebloom.training.data.source import BatchSource
from latebloom.training.eval_mode import eval_mode_warning
from latebloom.training.mup.kept_surveys import survey_model
from latebloom.training.mup.parametrization import Mup
from latebloom.training.mup.survey import Survey
from latebloom.training.parallel import DistributedContext
from latebloom.training.parallelism.placement import blocks_of, place_model
from latebloom.training.single_samples import SingleSamples, batch_norms
from latebloom.training.task import Task, set_params
from latebloom.training.tensors import put_back as put_back
from latebloom.training.tensors import writable as writable
from latebloom.training.weights import uncompiled_name

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FULL_PRECISION = nullcontext()
_handed_out: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id: modules that trials train
_compiled_code = CompiledCode()
_METHODS = [name for name, member in vars(Task).items() if callable(member) and not name.startswith("_")]


def _python_warning(topic: str, text: str) -> None:
    warnings.warn(text, stacklevel=1)


def _warn_once(on_warning: Callable[[str, str], None], warned_of: set[str], topic: str, text: str) -> None:
    if topic not in warned_of:
        warned_of.add(topic)
        on_warning(topic, text)


def _nobody_listens() -> None:
    pass


class Learner:
    def __init__(
        self,
        task: Task,
        params: Mapping[str, Any],
        settings: LoopSettings,
        context: DistributedContext,
        on_warning: Callable[[str, str], None] = _python_warning,
        heartbeat: Callable[[], object] = _nobody_listens,
    ) -> None:
        self.heartbeat = heartbeat  # called for each batch outside the training steps, to show that nothing hangs
        # No method of this object: a reference cycle would keep the model in memory after its trial.
        self._warn_once = partial(_warn_once, on_warning, set())
        self.task = task
        self.settings = settings
        self.context = context
        self.name = type(task).__name__
        for method in _METHODS:
            if method in vars(task) and method != "sample_weights":  # `make_loader` warns of that one.
                raise InputError(f"{self.name} sets self.{method}, which hides the method {method}(). Rename it.")
        set_params(task, params, context.device)
        survey = _survey(task, params, settings, context) if settings.mup else None
        self.hp = task.hp
        self.described_params = describe(self.hp)  # now, as the task may change a list in hp
        self._loaders: dict[str, BatchSource | None] = {}
        rng.seed(settings.seed, context.device)
        self.model = task.model(self.hp)
        if not isinstance(self.model, nn.Module):
            raise InputError(f"{self.name}.model returned {self.model!r:.80}. Return an nn.Module.")
        if isinstance(self.model, nn.DataParallel | DistributedDataParallel):
            self.model = self.model.module
        trainable = [part for part in self.model.modules() if _has_trainable_weights(part)]
        if any(id(part) in _handed_out for part in trainable):
            raise InputError(
                f"{self.name}.model returned trainable weights that an earlier trial has used, so this one would go on "
                "from there. Build a new model in each call, or return copy.deepcopy of a pretrained one."
            )
        self.mup = Mup(survey, self.model, self.described_params) if survey else None
        self.parallelism = place_model(task, self.model, context)
        if self.mup:
            self.mup.initialize(self.model, self.parallelism, context)
            for topic, text in self.mup.notes.items():
                self.warn(topic, text)
        self.recomputed_blocks = self._blocks_to_recompute()
        _handed_out.update((id(part), part) for part in trainable)
        self._kept_in_eval = [part for part in self.model.modules() if self.model.training and not part.training]
        self._eval_mode_warning = eval_mode_warning(self.name, self.model, self._kept_in_eval)
        if settings.activations:
            modules = dict(self.model.named_modules())
            if unknown := set(settings.activations.modules) - modules.keys():
                name = min(unknown)
                raise SettingError("loop.activations.modules", f'the model has no "{name}". {nearest(name, modules)}')
        self.forward: Callable[[Any, Any], Any] = task.forward
        self.forward_stream: Callable[[Any, Any, Any], Any] = task.forward_stream
        if settings.compile or has_compiled_part(self.model):
            _compiled_code.make_room(task, self.model, self.described_params, settings)
        if settings.compile:  # `Module.compile` silently skips torch's own classes, nn.Sequential among them.
            self.forward = torch.compile(task.forward)
            self.forward_stream = torch.compile(task.forward_stream)
        self._single_samples = None
        if layers := batch_norms(self.model, context.size):
            self._single_samples = SingleSamples(layers, self._warn_once)
            self.forward = partial(self._single_samples.call, self.forward)
            self.forward_stream = partial(self._single_samples.call, self.forward_stream)
        self.loss_weights = dict(task.loss_weights(self.hp))

    def _blocks_to_recompute(self) -> list[nn.Module]:
        if not self.settings.activation_checkpointing:
            return []
        if blocks := blocks_of(self.task, self.model):
            return list(blocks.values())
        raise SettingError(
            "loop.activation_checkpointing",
            "the model has no blocks to compute again. Keep its layers in an nn.ModuleList, or return them from "
            f"{self.name}.model_blocks.",
        )

    def warn(self, topic: str, text: str) -> None:
        """Name the cause and the remedy. A search shows one warning a topic: at once, and again in its verdict."""
        self._warn_once(topic, text)

    def train_mode(self) -> None:
        """Parts that the task left in eval mode, such as a frozen BatchNorm, stay there."""
        if self._eval_mode_warning:
            self.warn("eval_mode", self._eval_mode_warning)
        self.model.train()
        for part in self._kept_in_eval:
            part.training = False

    def loader(self, split: str) -> BatchSource | None:
        if split not in self._loaders:
            loader = make_loader(self.task, split, self.settings, self.context, self._warn_once, self.heartbeat)
            if loader is not None and self._single_samples:
                loader = replace(loader, on_batch=self._single_samples.note)
            self._loaders[split] = loader
        return self._loaders[split]

    def required_loader(self, split: str) -> BatchSource:
        loader = self.loader(split)
        if loader is None:
            raise InputError(f'{self.name}.data("{split}") returned None, so there is no {split} split. Return one.')
        return loader

    def close(self) -> None:
        """End the loader workers."""
        for loader in self._loaders.values():
            if loader is not None:
                loader.close()

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.settings.precision)
        if dtype is None:
            return _FULL_PRECISION
        # Its cache would hold a copy of every block that has been gathered.
        return torch.autocast(self.context.device.type, dtype, cache_enabled=not self.parallelism.is_sharded)

    def with_total(self, losses: dict[str, float]) -> dict[str, float]:
        """The losses, and as `loss` their weighted sum, unless one has that name."""
        if "loss" in losses or not losses:
            return losses
        return {**losses, "loss": sum(self.loss_weights.get(name, 1) * value for name, value in losses.items())}

    def spread_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Saved values by the names of their parameters, spread over the ranks as those are."""
        if not self.parallelism.is_sharded:
            return weights
        spread: Any = copy.copy(weights)  # with a state dict's metadata
        for full_name, parameter in self.model.named_parameters(remove_duplicate=False):
            for name in {full_name, uncompiled_name(full_name)} & weights.keys():
                spread[name] = self.parallelism.like(weights[name], parameter)
        return spread

    def weight_norms(self) -> dict[str, float]:
        named = [(uncompiled_name(name), tensor) for name, tensor in self.model.named_parameters() if _has_norm(tensor)]
        norms = self.parallelism.norms([tensor for _, tensor in named]).tolist()
        sizes = [tensor.numel() for _, tensor in named]
        metrics = {}
        for (name, _), norm, size in zip(named, norms, sizes, strict=True):
            metrics[f"weight_norm/{name}"] = norm / size**0.5
        metrics["weight_norm/total"] = (sum(norm * norm for norm in norms) / sum(sizes)) ** 0.5
        return metrics


def _survey(task: Task, params: Mapping[str, Any], settings: LoopSettings, context: DistributedContext) -> Survey:
    try:
        return survey_model(task, params, settings, context.device)
    except SettingError as error:
        if error.__cause__:  # If the trial's own model fails or is skipped too, the base width is not to blame.
            Learner(task, params, settings.model_copy(update={"mup": None}), context)
        raise


def _has_trainable_weights(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters(recurse=False))


def _has_norm(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.numel() > 0 and (tensor.is_floating_point() or tensor.is_complex())
