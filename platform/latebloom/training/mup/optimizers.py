"""muP's factors on an optimizer. They hold during a step alone, so schedulers and callbacks see the task's groups."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from latebloom.errors import SettingError
from latebloom.training.mup.parametrization import Mup
from latebloom.training.mup.rules import TensorScaling
from latebloom.training.parallelism.base import Parallelism, clipping_factor
from latebloom.training.weights import uncompiled_name

# Their updates do not change with the size of the gradient.
_LIKE_ADAM = (optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax, optim.RMSprop)
_UNSCALED = TensorScaling("fixed")


def _steps_like(optimizer: Any, kind: type[optim.Optimizer]) -> bool:
    return isinstance(optimizer, kind) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)


class ScaledOptimizer:
    def __init__(
        self, optimizer: optim.Optimizer, mup: Mup, model: nn.Module, warn: Callable[[str, str], None]
    ) -> None:
        self._is_sgd = _steps_like(optimizer, optim.SGD)
        if not (self._is_sgd or any(_steps_like(optimizer, kind) for kind in _LIKE_ADAM)):
            raise SettingError(
                "loop.mup",
                f"has no rule for {type(optimizer).__name__}: a rate's factor depends on how the update follows the "
                "size of the gradient. Use torch's Adam, AdamW, SGD, NAdam, Adamax or RMSprop, or remove loop.mup.",
            )
        self._optimizer = optimizer
        self._warn = warn
        self._scalings = {weight: mup.tensors[uncompiled_name(name)] for name, weight in model.named_parameters()}

    def _scaling(self, weight: Any) -> TensorScaling:
        if weight not in self._scalings:
            self._warn(
                "mup_added",
                "A callback has added a parameter, which loop.mup has not seen and trains at the base rate. Build it "
                "in the task's model method.",
            )
        return self._scalings.get(weight, _UNSCALED)

    def _options(self, group: dict[str, Any], scaling: TensorScaling) -> dict[str, Any]:
        rate = scaling.sgd_rate if self._is_sgd else scaling.adam_rate
        # Decay that is added to the gradient is a penalty in the loss, and so the same under any optimizer.
        decay = 1 / (rate if group.get("decoupled_weight_decay") else scaling.sgd_rate)
        factors = {"lr": rate, "weight_decay": decay, "eps": scaling.gradient}
        return group | {key: group[key] * factor for key, factor in factors.items() if key in group}

    def split_groups(self) -> list[dict[str, Any]]:
        groups = []
        for group in self._optimizer.param_groups:
            members: dict[TensorScaling, list[Tensor]] = {}
            for weight in group["params"]:
                members.setdefault(self._scaling(weight), []).append(weight)
            groups += [self._options(group, scaling) | {"params": weights} for scaling, weights in members.items()]
        return groups

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, a step runs on a group for each set of factors. The task's own step hooks come before and after."""
        optimizer = self._optimizer
        own_groups = optimizer.param_groups

        def split(*_: Any) -> None:
            optimizer.param_groups = self.split_groups()

        def join(*_: Any) -> None:
            optimizer.param_groups = own_groups

        with optimizer.register_step_pre_hook(split), optimizer.register_step_post_hook(join) as joining:
            optimizer._optimizer_step_post_hooks.move_to_end(joining.id, last=False)  # type: ignore[attr-defined]
            try:
                yield
            finally:
                join()

    def clip_factor(self, weight: Tensor) -> float:
        return self._scaling(weight).sgd_rate ** 0.5

    @torch.no_grad()
    def clip(self, weights: Sequence[Tensor], max_norm: float, parallelism: Parallelism) -> None:
        """Each gradient's norm counts at its size for the base width, or the readout's would take over as it grows."""
        gradients = []
        factors = []
        for weight in weights:
            if weight.grad is not None:
                if weight.grad.is_sparse:
                    weight.grad = weight.grad.coalesce()
                gradients.append(weight.grad.values() if weight.grad.is_sparse else weight.grad)
                factors.append(self.clip_factor(weight))
        if gradients:
            norms = torch._foreach_mul(parallelism.norms(gradients).unbind(), factors)
            factor = clipping_factor(torch.linalg.vector_norm(torch.stack(norms)), max_norm)
            torch._foreach_mul_([parallelism.own_part(gradient) for gradient in gradients], factor)
