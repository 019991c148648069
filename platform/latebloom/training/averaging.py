"""A running mean or an exponential moving average of the weights, which evaluation borrows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from latebloom.config.loop_settings import Average


class Averaging:
    def __init__(self, model: nn.Module, settings: Average | None) -> None:
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._decay = settings.decay if settings and settings.kind == "ema" else None
        self._mean: list[Tensor] = []
        self._count = 0
        self.started = False

    @torch.no_grad()
    def update(self) -> None:
        self._count += 1
        if self._count == 1:
            self._mean = [weight.detach().clone() for weight in self._weights]
            return
        fraction = 1 / self._count if self._decay is None else 1 - self._decay
        torch._foreach_lerp_(self._mean, self._weights, fraction)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the average, if there is one yet."""
        if not self._count:
            yield
            return
        raw = [weight.detach().clone() for weight in self._weights]
        self._set(self._mean)
        try:
            yield
        finally:
            self._set(raw)

    @torch.no_grad()
    def _set(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        """The raw weights; the average is what a checkpoint stores as the model."""
        return {"started": self.started, "count": self._count, "raw": self._weights if self._count else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this once the model holds the checkpoint's weights."""
        self.started, self._count = state["started"], state["count"]
        if self._count:
            self._mean = [weight.detach().clone() for weight in self._weights]
            self._set(state["raw"])
