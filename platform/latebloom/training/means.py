"""Metrics as a sum and a weight, so that batches and ranks add up exactly and are divided once."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latebloom.errors import InputError
from latebloom.training.kept_scores import KeptScores

_NUMBERS = (int, float)
_NARROW = {torch.float32, torch.float16, torch.bfloat16}


class UndefinedMetric(Exception):
    """Raised by a `finish` with the cause. The metric is then NaN."""


class Mean(NamedTuple):
    """What `mean` returns. `finish` turns the pooled mean into the reported number, as a root does for RMSE."""

    total: Any  # a tensor; or `KeptScores`, which `finish` then gets undivided
    weight: Tensor | float
    finish: Callable[[Any], float] | None = None


def mean(values: Tensor | float, weight: Tensor | float = 1) -> Mean:
    """The weighted mean of `values`. `weight` is per element and is broadcast to them: a mask, say.

    An element of weight 0 is left out even if it is NaN, but its gradient is not: clean NaN targets first.
    """
    if not isinstance(values, Tensor):
        values = torch.as_tensor(values)
    # Half precision overflows in a sum, and whole numbers stay exact in double.
    wide = torch.float32 if values.dtype in _NARROW else torch.float64
    if type(weight) in _NUMBERS and weight:
        total = values.sum(dtype=wide)
        return Mean(total if weight == 1 else total * weight, values.numel() * weight)
    if isinstance(weight, Real):  # Copying a number to a GPU would wait for it.
        weight = values.new_full((), float(weight), dtype=wide)
    weight = torch.as_tensor(weight, dtype=wide, device=values.device).detach()
    try:
        weight = weight.broadcast_to(values.shape)
    except RuntimeError:
        raise InputError(
            f"lb.mean cannot broadcast a weight of shape {tuple(weight.shape)} to values of shape "
            f"{tuple(values.shape)}. Give the weight the same number of dimensions."
        ) from None
    return Mean((torch.where(weight != 0, values.to(wide), 0) * weight).sum(), weight.sum(dtype=torch.float64))


def named_means(returned: Any, method: str) -> Mapping[str, Mean]:
    """What a task's `losses` or `scores` returned, once it is seen to have the right form."""
    if isinstance(returned, (dict, Mapping)) and returned:
        for value in returned.values():
            if not isinstance(value, Mean):
                break
        else:
            return returned
    raise InputError(
        f'{method} must return named means, such as {{"loss": lb.mean(per_sample_loss)}}, but gave {returned!r:.120}.'
    )


def _addable(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    # Reading a GPU's number waits for the GPU, so those stay there until the pass ends.
    if value.is_cpu and not value.ndim:
        return value.item()
    return value.detach().double()


def _on_host(value: Any) -> Any:
    if isinstance(value, KeptScores):
        return value.joined()
    if not isinstance(value, Tensor):
        return value
    return value.cpu() if value.ndim else value.item()


class _Arriving:
    """A GPU's number on its way to the host."""

    def __init__(self, number: Tensor) -> None:
        self._copy = number.to("cpu", non_blocking=True)  # torch pins the memory of such a copy.
        self._done = torch.cuda.current_stream(number.device).record_event()

    def value(self) -> float | None:
        return self._copy.item() if self._done.query() else None


class Sums:
    """Running totals and weights by name, in double precision."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Any]] = {}  # the fields of a Mean
        self._arriving: _Arriving | None = None

    def add(self, means: Mapping[str, Mean]) -> None:
        for name, (total, weight, finish) in means.items():
            entry = self._sums.get(name)
            if entry is None:
                entry = [KeptScores() if type(total) is KeptScores else 0, 0, finish]
                self._sums[name] = entry
            if type(total) is KeptScores:
                entry[0].extend(total)
            else:
                entry[0] = entry[0] + (total if type(total) in _NUMBERS else _addable(total))
            entry[1] = entry[1] + (weight if type(weight) in _NUMBERS else _addable(weight))

    def finite(self, wait: bool = True) -> bool:
        """Without `wait`, a GPU is not waited for: the answer is for the totals as an earlier such call found them."""
        total = sum([entry[0] for entry in self._sums.values()])
        if wait or not isinstance(total, Tensor) or total.is_cpu:
            return math.isfinite(total)
        earlier = self._arriving.value() if self._arriving else 0.0
        if earlier is None:
            return True
        self._arriving = _Arriving(total)
        return math.isfinite(earlier)

    def on_host(self) -> dict[str, Mean]:
        return {
            name: Mean(_on_host(total), _on_host(weight), finish)
            for name, (total, weight, finish) in self._sums.items()
        }

    def values(self, on_undefined: Callable[[str, str], None] | None = None) -> dict[str, float]:
        """Each name's mean; NaN where nothing had any weight. `on_undefined` gets a name and why else it is NaN."""
        values = {}
        for name, (total, weight, finish) in self.on_host().items():
            if not weight:
                values[name] = math.nan
            elif finish is None:
                values[name] = float(total / weight)
            else:
                try:
                    values[name] = float(finish(total if isinstance(total, KeptScores) else total / weight))
                except UndefinedMetric as cause:
                    values[name] = math.nan
                    if on_undefined:
                        on_undefined(name, str(cause))
        return values
