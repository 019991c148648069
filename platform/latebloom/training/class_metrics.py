"""AUROC and F1. They come from a whole split at once, so neither batches nor ranks can change them."""

import math
import statistics

import torch
from torch import Tensor

from latebloom.errors import InputError
from latebloom.training.kept_scores import KeptScores, Scored
from latebloom.training.means import Mean, UndefinedMetric

_IGNORED = -100  # the label that torch's cross-entropy leaves out
_ROUNDING = 0.01  # how far from 1 the sum of a sample's probabilities may be in bfloat16
_NAN_SCORES = "some scores are NaN. If those samples should not count, give them weight 0."


def auroc(logits: Tensor, target: Tensor, weight: Tensor | float = 1) -> Mean:
    """The area under the ROC curve, from logits or probabilities.

    With more than two classes it is the mean over those that occur, each against the rest.
    """
    scores, target, weight = (column.cpu() for column in _samples("auroc", logits, target, weight))
    if _is_invalid(scores, target, weight).any():
        raise _invalid_samples("auroc", _classes(scores))
    counted = weight != 0
    kept = Scored(scores[counted], target[counted].int(), weight[counted])
    return Mean(KeptScores(kept), kept.weight.sum(), _mean_area)


def f1(logits: Tensor, target: Tensor, weight: Tensor | float = 1, *, threshold: float | None = None) -> Mean:
    """The F1 of class 1, or with more than two classes the mean over those that occur or are predicted.

    One score a sample needs a `threshold`, above which it means class 1: 0 for logits, 0.5 for probabilities.
    """
    scores, target, weight = _samples("f1", logits, target, weight)
    predicted = _predicted(scores, threshold)
    # Faults are counted, and raised at the end, as looking now would wait for a GPU.
    invalid = _is_invalid(scores, target, weight)
    actual = torch.where(invalid | (weight == 0), 0, target).long()
    weight = torch.where(invalid, 1, weight)
    counts = weight.new_zeros(4, _classes(scores))  # rows: actual, predicted, correct, faults
    counts[0].index_add_(0, actual, weight)
    counts[1].index_add_(0, predicted, weight)
    counts[2].index_add_(0, actual, weight * (actual == predicted))
    counts[3, 0] = invalid.sum()
    counts[3, 1] = (scores.isnan().any(1) & (weight != 0)).sum()
    return Mean(counts, weight.sum(), _mean_f1)


def _samples(metric: str, logits: Tensor, target: Tensor, weight: Tensor | float) -> Scored:
    """A row for each sample. Those with the ignored label get weight 0."""
    if not isinstance(logits, Tensor) or not isinstance(target, Tensor):
        raise InputError(f"{metric} needs two tensors, but got {type(logits).__name__} and {type(target).__name__}.")
    shapes = f"{metric} got scores of shape {tuple(logits.shape)} and targets of shape {tuple(target.shape)}."
    if logits.shape == target.shape:
        if math.prod(target.shape[1:]) != 1:
            raise InputError(
                f"{shapes} If each element is a yes or a no of its own, pass logits[..., None]. "
                "If the targets are one-hot, pass target.argmax(-1)."
            )
        logits = logits.unsqueeze(-1)
    if logits.shape[:-1] != target.shape or not logits.ndim or not logits.shape[-1]:
        raise InputError(f"{shapes} The scores need the targets' shape, and the classes along one more, last axis.")
    if isinstance(weight, int | float):  # Copying a number to a GPU would wait for it.
        weight = logits.new_full((), weight, dtype=torch.float64)
    weight = torch.as_tensor(weight, dtype=torch.float64, device=logits.device).detach()
    try:
        weight = weight.broadcast_to(target.shape).flatten()
    except RuntimeError:
        raise InputError(
            f"{metric} cannot broadcast a weight of shape {tuple(weight.shape)} to targets of shape "
            f"{tuple(target.shape)}. Give a weight for each target."
        ) from None
    labels = target.detach().flatten().double()
    scores = logits.detach().reshape(-1, logits.shape[-1])
    scores = scores.to(
        torch.promote_types(scores.dtype if scores.is_floating_point() else torch.float64, torch.float32)
    )
    return Scored(scores, labels, torch.where(labels == _IGNORED, 0, weight))


def _classes(scores: Tensor) -> int:
    return max(scores.shape[1], 2)


def _is_invalid(scores: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    is_class = (target >= 0) & (target < _classes(scores)) & (target == target.round())
    return (weight != 0) & ~(is_class & (weight > 0) & weight.isfinite())


def _invalid_samples(metric: str, classes: int) -> InputError:
    return InputError(
        f"{metric} needs targets that are whole numbers from 0 to {classes - 1}, and finite weights of 0 or more. "
        f"To leave a sample out, give it the target {_IGNORED} or weight 0."
    )


def _predicted(scores: Tensor, threshold: float | None) -> Tensor:
    if scores.shape[1] > 1:
        if threshold is not None:
            raise InputError(
                "f1 takes a threshold only with one score a sample. Pass that of class 1, or no threshold."
            )
        return scores.argmax(1)
    # An untrained model's logits can all lie between 0 and 1, so the values cannot tell which they are.
    if threshold is None or math.isnan(threshold):
        raise InputError("f1 got one score a sample. Add threshold=0 for logits, or threshold=0.5 for probabilities.")
    return (scores[:, 0] > threshold).long()


def _mean_f1(fractions: Tensor) -> float:
    actual, predicted, correct, faults = fractions
    if faults[0]:
        raise _invalid_samples("f1", len(actual))
    if faults[1]:
        raise UndefinedMetric(_NAN_SCORES)
    both = actual + predicted
    by_class = torch.where(both > 0, 2 * correct / both, 0)
    return float(by_class[1] if len(both) == 2 else by_class[both > 0].mean())


def _mean_area(kept: KeptScores) -> float:
    scores, target, weight = kept.whole()
    present = target.unique().tolist()
    if len(present) < 2:
        raise UndefinedMetric(
            f"every sample scored is of class {present[0]}, and AUROC needs two classes. "
            "Stratify the split, or raise loop.max_batches."
        )
    by_class = _comparable(scores)
    if by_class.isnan().any():
        raise UndefinedMetric(_NAN_SCORES)
    if scores.shape[1] <= 2:
        return _area(by_class[:, -1], target == 1, weight)
    return statistics.fmean(_area(by_class[:, label], target == label, weight) for label in present)


def _comparable(scores: Tensor) -> Tensor:
    """Scores that rank the samples as their probabilities do. With two classes, the last column is class 1's."""
    if scores.shape[1] == 1 or ((scores >= 0).all() and ((scores.sum(1) - 1).abs() <= _ROUNDING).all()):
        return scores
    if scores.shape[1] == 2:  # A softmax would round confident samples to a tie.
        return scores.double().diff(dim=1)
    return scores.softmax(1, dtype=torch.float64)


def _area(scores: Tensor, is_positive: Tensor, weight: Tensor) -> float:
    """The chance that a positive sample scores above a negative one, where a tie counts half."""
    distinct, place = scores.unique(return_inverse=True)
    positive = place.bincount(weight * is_positive, len(distinct))
    negative = place.bincount(weight * ~is_positive, len(distinct))
    beaten = negative.cumsum(0) - negative / 2
    return float((positive * beaten).sum() / (positive.sum() * negative.sum()))
