"""Dynamic evaluation (Krause et al. 2017): keep learning from the text that has just been scored."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .lstm import Lstm
from .prediction import Batch, Predictor, cross_entropy, in_order


def _with_gradients(
    model: Lstm, predictor: Predictor, batches: Iterable[Batch]
) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, ...]]]:
    predictions = in_order(torch.enable_grad()(predictor), batches)
    for logits, targets in predictions:
        with torch.enable_grad():
            loss = cross_entropy(logits, targets)
            gradients = torch.autograd.grad(loss.total / loss.weight, list(model.parameters()))
        yield logits.detach(), targets, gradients


def gradient_rms(model: Lstm, predictor: Predictor, batches: Iterable[Batch]) -> list[Tensor]:
    squares = [torch.zeros_like(weight) for weight in model.parameters()]
    count = 0
    for *_, gradients in _with_gradients(model, predictor, batches):
        torch._foreach_addcmul_(squares, gradients, gradients)
        count += 1
    return [(square / count).sqrt() for square in squares]


def adapting(
    model: Lstm, predictor: Predictor, segments: Iterable[Batch], rms: list[Tensor], lr: float, decay: float, eps: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each segment's logits and targets, from weights that have seen only the earlier ones. Restores the weights."""
    weights = [weight.detach() for weight in model.parameters()]
    initial = [weight.clone() for weight in weights]
    typical = torch.cat([each.flatten() for each in rms]).mean().clamp(min=1e-30)
    pulls = [(decay * each / typical).clamp(max=1) for each in rms]
    rates = [-lr / (each + eps) for each in rms]
    try:
        for logits, targets, gradients in _with_gradients(model, predictor, segments):
            yield logits, targets
            torch._foreach_lerp_(weights, initial, pulls)
            torch._foreach_addcmul_(weights, gradients, rates)
    finally:
        torch._foreach_copy_(weights, initial)
