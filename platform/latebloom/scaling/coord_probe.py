"""Measures every layer of one model on a fixed batch: its output, and how training has changed that."""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from latebloom.scaling.coord_attention import LogitWatcher
from latebloom.scaling.coord_factors import FactorWatcher, without_stored_factors
from latebloom.scaling.coord_verdict import ALIGNED, COUNT, FACTOR, MODEL_OUTPUT, Reading
from latebloom.training import rng
from latebloom.training.learner import Learner
from latebloom.training.tensors import put_back, writable
from latebloom.training.weights import listed, uncompiled_name

_MOST_VALUES = 2**16  # kept of one tensor
_MASKED = -9000.0  # Masks are written as -inf, as the lowest float, or as -1e9 or -1e4.
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_MODEL = ""

Outputs = dict[str, list[Tensor]]  # by layer, the sampled values of each call


class Probe:
    """Make it before training, and call `read` at any step."""

    def __init__(self, learner: Learner, batch: Any, is_stream: bool) -> None:
        self._learner = learner
        self._batch = batch
        self._is_stream = is_stream
        self._modules = _layers(learner.model)
        self._calls: list[tuple[str, dict[str, list[Tensor]]]] = []  # under way, each with its untrained outputs
        self._is_replaying = False
        self._weights: dict[str, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)  # each with its first value
        self._called = {_MODEL}
        self._with_logits: set[str] = set()
        self._counts: dict[str, float] = {}  # of the values in each layer's first output
        self._outputs: Outputs = {}
        self._aligned: dict[str, list[float]] = {}
        self._updates: dict[tuple[str, str], list[Tensor]] = {}
        self._observe()
        self._start = self._outputs
        self._assign_weights()

    def _assign_weights(self) -> None:
        """A matrix belongs to the nearest module above it that is called. nn.MultiheadAttention's out_proj is not."""
        for name, weight in self._learner.model.named_parameters(remove_duplicate=False):
            if not weight.requires_grad or nn.parameter.is_lazy(weight) or weight.ndim < 2:
                continue
            owner = name.rpartition(".")[0]
            while owner not in self._called:
                owner = owner.rpartition(".")[0]
            own_name = uncompiled_name(name.removeprefix(f"{owner}."))
            self._weights[owner][own_name] = weight, weight.detach().clone()

    def blind_spots(self) -> dict[str, str]:
        """Warnings by topic, of what the forward call did not show."""
        found = {}
        attention = [
            uncompiled_name(name)
            for name, module in self._modules.items()
            if name in self._called and _is_attention(module)
            if not any(f"{inner}.".startswith(f"{name}.") for inner in self._with_logits)
        ]
        if attention:
            found["unseen_logits"] = (
                f"No attention logits were seen in {listed(attention)}, so their scale was not checked. Under muP it "
                "is proportional to 1 / head size, unless the heads keep their size and grow in number."
            )
        modules = self._learner.model.named_modules()
        scripted = [name for name, module in modules if isinstance(module, torch.jit.ScriptModule)]
        if scripted:
            found["scripted"] = (
                f"{scripted[0] or 'The model'} is TorchScript, so the layers in it were not measured one by one. "
                "Leave it unscripted for this check."
            )
        return found

    def sizes_at_start(self) -> dict[Reading, float]:
        sizes = {Reading(layer, "size", 0): _rms(_unmasked(calls)) for layer, calls in self._start.items()}
        return sizes | {Reading(layer, "size", 0, COUNT): count for layer, count in self._counts.items()}

    def read(self, step: int) -> dict[Reading, float]:
        self._observe()
        readings = {}
        for layer, before in self._start.items():
            now = self._outputs.get(layer)
            if now is None:
                continue
            if [len(call) for call in now] != [len(call) for call in before]:  # An expert was sent other rows.
                readings[Reading(layer, "size", step)] = _rms(_unmasked(now))
                continue
            first, last = torch.cat(before), torch.cat(now)
            is_shown = ~(first <= _MASKED)
            readings[Reading(layer, "size", step)] = _rms(last[is_shown])
            readings[Reading(layer, "change", step)] = _rms((last - first)[is_shown])
        for (layer, weight), differences in self._updates.items():
            readings[Reading(layer, "update", step, weight)] = _rms(torch.cat(differences))
        for layer, sizes in self._aligned.items():
            readings[Reading(layer, "size", step, ALIGNED)] = max(sizes)
        return readings

    def factors(self) -> dict[Reading, float]:
        """For each layer, the number that its output may have to be multiplied by. Call it after `read`."""
        factors = self._factor_watcher.factors
        if self._learner.mup:
            sizes = {layer: _rms(_unmasked(calls)) for layer, calls in self._outputs.items()}
            with without_stored_factors(self._learner):
                self._observe(with_updates=False)
            outputs = self._outputs.items()
            factors = {layer: _rms(_unmasked(calls)) / sizes[layer] for layer, calls in outputs if sizes.get(layer)}
        return {Reading(layer, "size", 0, FACTOR): factors.get(layer, 1.0) for layer in self._start}

    def _observe(self, with_updates: bool = True) -> None:
        self._with_updates = with_updates
        self._factor_watcher = FactorWatcher()
        self._outputs = defaultdict(list)
        self._updates = defaultdict(list)
        self._aligned = defaultdict(list)
        with ExitStack() as stack:
            stack.enter_context(_without_trace(self._learner))
            for name, module in self._modules.items():
                # Outermost, so that what the task's own hooks do counts as the layer's work.
                before = module.register_forward_pre_hook(partial(self._before, name), prepend=True, with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(partial(self._after, name)))
            stack.enter_context(self._factor_watcher)
            stack.enter_context(LogitWatcher(self._on_logits))
            self._before(_MODEL, self._forward, (), {})
            self._after(_MODEL, None, (), self._forward())

    def _forward(self) -> Any:
        learner = self._learner
        batch = copy.deepcopy(self._batch)  # A model may write into its input.
        if self._is_stream:
            return learner.forward_stream(learner.model, batch, None)[0]
        return learner.forward(learner.model, batch)

    def _before(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Run the layer on this input with each of its matrices in turn as it was before training."""
        if self._is_replaying:
            return
        self._called.add(name)
        untrained = {}
        self._is_replaying = True
        weights = self._weights.get(name, {}) if self._with_updates else {}
        for own_name, (weight, first) in weights.items():
            with _holding(weight, first), rng.fork(device=self._learner.context.device):
                untrained[own_name] = [_sampled(tensor) for _, tensor in _tensors(call(*args, **kwargs))]
        self._is_replaying = False
        self._calls.append((name, untrained))

    def _after(self, name: str, _module: Any, _args: Any, output: Any) -> None:
        if self._is_replaying:
            return
        _, untrained = self._calls.pop()
        layer = uncompiled_name(name) or MODEL_OUTPUT
        values = []
        for path, tensor in _tensors(output):
            values.append(_sampled(tensor))
            row = layer if len(values) == 1 else layer + path
            self._outputs[row].append(values[-1])
            self._counts.setdefault(row, tensor.numel())
            if len(values) == 1:
                self._factor_watcher.follow(layer, tensor)
        for own_name, others in untrained.items():
            if values and others and len(values[0]) == len(others[0]):
                self._updates[layer, own_name].append((values[0] - others[0])[~(others[0] <= _MASKED)])

    def _on_logits(self, kind: str, logits: Tensor, aligned: float | None) -> None:
        if self._is_replaying:
            return
        caller, _ = self._calls[-1]
        layer = f"{uncompiled_name(caller)} ({kind})".lstrip()
        self._with_logits.add(caller)
        self._outputs[layer].append(_sampled(logits))
        if aligned is not None:
            self._aligned[layer].append(aligned)


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """A parametrisation, such as weight_norm, is a module whose output is a weight. A scripted one takes no hook."""
    holders = [module for module in model.modules() if isinstance(module, ParametrizationList | torch.jit.ScriptModule)]
    left_out = {model, *(part for holder in holders for part in holder.modules())}
    return {
        name: module
        for name, module in model.named_modules()
        if module not in left_out and not isinstance(module, _DROPOUTS)
    }


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(("attention", "attn"))


@contextmanager
def _without_trace(learner: Learner) -> Iterator[None]:
    """Training's mode, in which BatchNorm normalises, but without dropout. Other noise is the same at each reading."""
    model = learner.model
    dropouts = [module for module in model.modules() if isinstance(module, _DROPOUTS) and module.training]
    ready = [buffer for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    buffers = [(buffer, buffer.clone()) for buffer in writable(ready)]
    for dropout in dropouts:
        dropout.eval()
    with torch.no_grad(), rng.fork(learner.settings.seed, learner.context.device):
        yield
        for buffer, before in buffers:
            put_back(buffer, before)
    for dropout in dropouts:
        dropout.train()


@contextmanager
def _holding(weight: Tensor, value: Tensor) -> Iterator[None]:
    trained = weight.detach().clone()
    weight.data.copy_(value)
    yield
    weight.data.copy_(trained)


def _tensors(output: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Those that hold coordinates, with where they are. Integers and masks do not, nor does a lone loss."""
    if isinstance(output, Tensor):
        if (output.is_floating_point() or output.is_complex()) and output.ndim and output.numel():
            yield path, output
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from _tensors(value, f"{path}[{key}]")
    elif isinstance(output, list | tuple):
        for index, value in enumerate(output):
            yield from _tensors(value, f"{path}[{index}]")
    elif dataclasses.is_dataclass(output):
        for field in dataclasses.fields(output):
            yield from _tensors(getattr(output, field.name, None), f"{path}.{field.name}")


def _sampled(tensor: Tensor) -> Tensor:
    """A flat copy of values that are spread evenly over every axis."""
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.detach().to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    stride = max(math.ceil(len(flat) / _MOST_VALUES), 1)
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride].to(torch.float32, copy=True)


def _unmasked(calls: list[Tensor]) -> Tensor:
    values = torch.cat(calls)
    return values[~(values <= _MASKED)]


def _rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item() if len(values) else 0.0
