"""A running mean or an exponential moving average of the weights that training changes."""

from typing import Any

import torch
from torch import Tensor, nn

from latebloom.config.loop_settings import Average


def _precise_copy(weight: Tensor) -> Tensor:
    """In 16 bits, a small share of a small difference rounds to nothing, and the average would stand still."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)


class Averaging:
    def __init__(self, model: nn.Module, settings: Average | None) -> None:
        self._model = model
        self._decay = settings.decay if settings and settings.kind == "ema" else None
        self.weights: list[Tensor] = []  # empty until the first update
        self._mean: list[Tensor] = []
        self._count = 0
        self.started = False

    def follow_parameters(self) -> None:
        """Take in those that have become trainable. They have stood still so far, so each is its own average."""
        if not self._count:
            return
        means = {id(weight): mean for weight, mean in zip(self.weights, self._mean, strict=True)}
        self.weights = [weight for weight in self._model.parameters() if weight.requires_grad or id(weight) in means]
        self._mean = []
        for weight in self.weights:
            mean = means.get(id(weight))
            self._mean.append(mean if mean is not None and mean.shape == weight.shape else _precise_copy(weight))

    @torch.no_grad()
    def update(self) -> None:
        self._count += 1
        if self._count == 1:
            self.follow_parameters()
            return
        decay = self._decay
        # The divisor is Adam's correction. Without it, the first step's weights stand in for an endless past.
        share = 1 / self._count if decay is None else (1 - decay) / (1 - decay**self._count)
        weights = [
            weight if weight.dtype == mean.dtype else weight.to(mean.dtype)
            for weight, mean in zip(self.weights, self._mean, strict=True)
        ]
        if weights:
            torch._foreach_lerp_(self._mean, weights, share)

    @torch.no_grad()
    def apply(self) -> None:
        """Overwrite the weights with their average."""
        for weight, mean in zip(self.weights, self._mean, strict=True):
            weight.copy_(mean)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint stores the average as its model, so `precise` has only what that would round."""
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        pairs = list(zip(self.weights, self._mean, strict=True))
        return {
            "started": self.started,
            "count": self._count,
            "names": [names[id(weight)] for weight in self.weights],
            "precise": {names[id(weight)]: mean for weight, mean in pairs if weight.dtype != mean.dtype},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this while the model holds the checkpoint's weights."""
        self.started = state["started"]
        self._count = state["count"]
        parameters = dict(self._model.named_parameters())
        self.weights = [parameters[name] for name in state["names"]]
        self._mean = [
            _precise_copy(state["precise"].get(name, weight)).to(weight.device)
            for name, weight in zip(state["names"], self.weights, strict=True)
        ]
