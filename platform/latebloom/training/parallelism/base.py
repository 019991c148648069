"""What the loop asks of a way to spread a model, and the answers for a model that is whole on one device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from latebloom.training import trees
from latebloom.training.parallel import DistributedContext

Scale = Callable[[Tensor], Tensor]


class Parallelism:
    """Every rank makes the same calls."""

    is_sharded = False

    def __init__(self, model: nn.Module, context: DistributedContext) -> None:
        self._model = model
        self._context = context

    def module_ready(self, module: nn.Module) -> None:
        """While a model is filled with weights: this part of it has them all."""

    def place(self) -> None:
        """Once the whole model has its weights."""
        self._model.to(self._context.device)

    def start_training(self) -> None:
        pass

    def follow_parameters(self) -> None:
        """Some have been added, replaced, frozen or unfrozen, alike on every rank."""

    def backward_passes(self, micro_batches: int) -> int:
        """How often to call `backward` in a step for which this rank has so many micro-batches."""
        return micro_batches

    def backward(self, objective: Callable[[], Any], scale: Scale, *, is_last: bool, has_rows: bool) -> None:
        """Add the gradient of `objective()`. After the last pass, the model holds the sum over the ranks."""
        scale(objective()).backward()

    def inference(self) -> AbstractContextManager[None]:
        """Around forward calls without gradients, of which each rank may make as many as it likes."""
        return nullcontext()

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of parameters or their gradients."""
        return torch.stack(torch._foreach_norm([tensor.detach() for tensor in tensors]))

    def own_part(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a parameter or its gradient, without a copy."""
        return tensor

    def as_saved(self, state: Any) -> Any:
        """This rank's part of some state, without a copy, in types that a checkpoint takes."""
        return state

    def from_saved(self, state: Any) -> Any:
        """The reverse of `as_saved`."""
        return state

    def copy_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """This rank's part of a state dict, in a copy that later training cannot change."""
        return trees.frozen(weights, "model", may_lag=True)

    def like(self, saved: Any, parameter: Tensor) -> Any:
        """A saved value that belongs to this parameter, spread as the parameter is."""
        return saved

    def clip(self, parameters: list[Tensor], max_norm: float) -> None:
        sparse = [parameter for parameter in parameters if parameter.grad is not None and parameter.grad.is_sparse]
        if not sparse:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
            return
        values = []
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()  # A row that was looked up twice has two entries until then.
                values.append(parameter.grad.values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        factor = clipping_factor(torch.nn.utils.get_total_norm(values), max_norm)
        for tensor in values:
            tensor.mul_(factor)


def clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    """As `clip_grad_norm_` has it."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def saved_buffers(model: nn.Module, saved_names: set[str]) -> list[Tensor]:
    """The other buffers are caches, which may differ between ranks even in shape."""
    return [buffer for name, buffer in model.named_buffers() if name in saved_names]
