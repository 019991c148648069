"""The last resort for a tied readout's factor: a hook in training, and an untied readout in what is handed out.

Either way the readout has one more buffer, so that a new, tied model refuses the weights instead of predicting wrongly.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from latebloom.training.weights import load_weights, uncompiled_name, weights_of

_FACTOR = "mup_factor_use_load_model"  # torch names it in its error.
_HOOK = "_mup_hook"


def _scale_input(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0] * getattr(module, _FACTOR),)


def scale_readout(readout: Any, factor: float) -> None:
    readout.register_buffer(_FACTOR, torch.tensor(factor, dtype=readout.weight.dtype))
    setattr(readout, _HOOK, readout.register_forward_pre_hook(_scale_input))


def _scaled_readouts(weights: Mapping[str, Any]) -> list[str]:
    return [key.removesuffix(f".{_FACTOR}") for key in weights if key.endswith(f".{_FACTOR}")]


def untied_weights(weights: Mapping[str, Tensor]) -> Any:
    """With each readout's factor in its own weight. They suit a model whose hooks have been removed."""
    paths = _scaled_readouts(weights)
    untied: Any = copy.copy(weights) if paths else weights  # with its metadata
    for path in paths:
        factor = weights[f"{path}.{_FACTOR}"]
        untied[f"{path}.weight"] = weights[f"{path}.weight"] * factor
        untied[f"{path}.{_FACTOR}"] = torch.ones_like(factor)
    return untied


def load_without_hooks(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Into a model that was built without `loop.mup`."""
    _untie(model, weights)
    load_weights(model, untied_weights(weights))


def remove_hooks(model: nn.Module) -> None:
    """The model predicts as it did."""
    _untie(model, weights_of(model))


def _untie(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    modules = {uncompiled_name(path): module for path, module in model.named_modules()}
    for path in _scaled_readouts(weights):
        readout: Any = modules.get(path)
        if readout is None:
            continue
        if hook := vars(readout).pop(_HOOK, None):
            hook.remove()
        weight = readout.weight.detach() * getattr(readout, _FACTOR, 1)
        readout.weight = nn.Parameter(weight, readout.weight.requires_grad)
        readout.register_buffer(_FACTOR, weight.new_ones(()))
        if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
            config = model.config = copy.deepcopy(model.config)  # Transformers would tie it again on loading.
            config.tie_word_embeddings = False  # type: ignore[union-attr]


def drop_marks(model: nn.Module) -> None:
    """For a format that records by itself that the readout is untied."""
    for module in model.modules():
        if hasattr(module, _FACTOR):
            delattr(module, _FACTOR)
