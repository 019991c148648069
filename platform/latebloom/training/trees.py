"""Tensors nested in tuples, lists and dicts: batches, recurrent state and checkpoints."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latebloom.errors import InputError

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype}


def each(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to every tensor, together with the ones in the same place in `others`."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: each(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [each(function, *leaves) for leaves in zip(tree, *others, strict=True)]
        return _rebuilt(tree, items)
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Through plain dicts, lists and tuples only, so that a subclass such as a state dict stays as it is."""
    if type(tree) is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value) for value in tree)
    return function(tree)


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the same type, with other items."""
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    return type(sequence)(items)


def moved(tree: Any, device: torch.device) -> Any:
    """Whatever has a `to` method moves itself, as a PackedSequence or a tokenizer's output must."""
    if device.type == "cpu":
        return tree
    if hasattr(tree, "to"):
        return tree.to(device)
    if isinstance(tree, Mapping):
        return {key: moved(value, device) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [moved(value, device) for value in tree]
        return _rebuilt(tree, items)
    return tree


def concatenated(trees: list[Any]) -> Any:
    """Concatenate along the first axis."""
    if len(trees) == 1:
        return trees[0]
    return each(lambda *tensors: torch.cat(tensors), *trees)


def frozen(tree: Any, where: str = "checkpoint") -> Any:
    """A copy on the CPU that later training cannot change, and that loads with `weights_only=True`."""
    if type(tree) in _PLAIN:
        return tree
    if isinstance(tree, Tensor):
        return tree.detach().to("cpu", copy=True)
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, Mapping):
        copy = {frozen(key, where): frozen(value, f"{where}.{key}") for key, value in tree.items()}
        if hasattr(tree, "_metadata"):  # A state dict's, from which modules read the layout of their weights.
            weights: Any = OrderedDict(copy)
            weights._metadata = frozen(tree._metadata, where)
            return weights
        return Counter(copy) if isinstance(tree, Counter) else copy
    if isinstance(tree, list | tuple):
        items = [frozen(value, where) for value in tree]
        return items if isinstance(tree, list) else tuple(items)
    raise InputError(
        f"{where} holds a {type(tree).__name__}, which cannot be loaded without unpickling code. "
        "Keep state as tensors, numbers and text, in lists, tuples and dicts."
    )
