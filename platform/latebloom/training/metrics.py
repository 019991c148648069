"""Ready-made scores, exact over batches and ranks. Classes lie along the last axis of `logits`."""

import math

import torch
from torch import Tensor

from latebloom.errors import InputError
from latebloom.training.class_metrics import auroc, f1
from latebloom.training.means import Mean, mean

__all__ = ["accuracy", "auroc", "f1", "mae", "matthews", "perplexity", "rmse", "top_k_accuracy"]


def accuracy(logits: Tensor, target: Tensor, weight: Tensor | float = 1) -> Mean:
    return mean(_same_shape(logits.argmax(-1), target) == target, weight)


def top_k_accuracy(logits: Tensor, target: Tensor, k: int, weight: Tensor | float = 1) -> Mean:
    top = logits.topk(min(k, logits.shape[-1]), dim=-1).indices
    _same_shape(top[..., 0], target)
    return mean((top == target.unsqueeze(-1)).any(-1), weight)


def perplexity(cross_entropy: Tensor, weight: Tensor | float = 1) -> Mean:
    """The exponential of the pooled mean of per-token cross-entropies, in nats."""
    return mean(cross_entropy, weight)._replace(finish=_exp)


def rmse(prediction: Tensor, target: Tensor, weight: Tensor | float = 1) -> Mean:
    return mean((_same_shape(prediction, target) - target).square(), weight)._replace(finish=math.sqrt)


def mae(prediction: Tensor, target: Tensor, weight: Tensor | float = 1) -> Mean:
    return mean((_same_shape(prediction, target) - target).abs(), weight)


def matthews(logits: Tensor, target: Tensor, weight: Tensor | float = 1) -> Mean:
    """Matthews correlation for any number of classes; 0 where it is undefined."""
    classes = logits.shape[-1]
    predicted = _same_shape(logits.argmax(-1), target).flatten()
    weights = torch.as_tensor(weight, dtype=torch.float64, device=logits.device).broadcast_to(target.shape).flatten()
    actual = torch.where(weights != 0, target.flatten(), 0)
    counts = weights.new_zeros(3, classes)  # rows: actual, predicted, correct
    counts[0].index_add_(0, actual, weights)
    counts[1].index_add_(0, predicted, weights)
    counts[2].index_add_(0, actual, weights * (actual == predicted))
    return Mean(counts, weights.sum(), _correlation)


def _correlation(fractions: Tensor) -> float:
    actual, predicted, correct = fractions
    spread = float((1 - actual @ actual) * (1 - predicted @ predicted))
    return float(correct.sum() - actual @ predicted) / math.sqrt(spread) if spread > 1e-24 else 0.0


def _exp(value: float) -> float:
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf


def _same_shape(prediction: Tensor, target: Tensor) -> Tensor:
    # Broadcasting (n, 1) against (n,) would give a plausible, wrong number.
    if prediction.shape != target.shape:
        raise InputError(
            f"a metric got predictions of shape {tuple(prediction.shape)} and targets of shape "
            f"{tuple(target.shape)}. Make them equal; classes go along the last axis of the logits."
        )
    return prediction
