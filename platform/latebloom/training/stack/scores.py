"""Scoring one split for several members at once, on the batches that each would get alone."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from latebloom.training.evaluation import evaluating, planned_pass
from latebloom.training.means import Mean, Sums, named_means
from latebloom.training.requests import Scored
from latebloom.training.stack.checking import TOLERANCE, Mismatch
from latebloom.training.stack.data import data_name
from latebloom.training.stack.member import Member
from latebloom.training.stack.model import StackedModel, shape_of
from latebloom.training.stack.tensors import keeping_buffers


def pass_name(member: Member, split: str) -> Hashable:
    """Equal for members that are scored on the same batches."""
    settings = member.learner.settings
    is_shuffled = split == "train" and settings.max_batches.full_train is not None
    return data_name(member, split), settings.eval_batch_size, settings.max_batches, is_shuffled and settings.seed


def score_together(model: StackedModel, members: Sequence[Member], split: str, at_once: int) -> list[Scored]:
    """`at_once` batches share a call, each scored by itself."""
    learner = members[0].learner
    totals: dict[str, list[Tensor]] = {}
    weights: dict[str, list[Any]] = {}
    finishes = {}
    count = 0
    with evaluating(learner), model.varying.applied():
        batches = (local_batch.parts[0][1] for local_batch in planned_pass(learner, split).batches())
        for _, alike in itertools.groupby(batches, shape_of):
            while chunk := list(itertools.islice(alike, at_once)):
                learner.heartbeat()
                for name, mean in model.scores(chunk).items():
                    totals.setdefault(name, []).append(mean.total)
                    weights.setdefault(name, []).append(_weight_by_batch(mean))
                    finishes[name] = mean.finish
                count += len(chunk)
    by_batch = {name: (torch.cat(totals[name], 1).double(), torch.cat(weights[name], 1).double()) for name in totals}
    for place, member in enumerate(members):
        if not member.are_scores_checked:
            _check_first_batch(member, split, {name: total[place, 0] for name, (total, _) in by_batch.items()})
    summed = {name: [_by_member(each.sum(1)) for each in pair] for name, pair in by_batch.items()}
    scored = []
    for place in range(len(members)):
        sums = Sums()
        sums.add({name: Mean(total[place], weight[place], finishes[name]) for name, (total, weight) in summed.items()})
        scored.append(Scored(sums, count))
    return scored


def _weight_by_batch(mean: Mean) -> Tensor:
    if isinstance(mean.weight, Tensor):
        return mean.weight
    return torch.full(mean.total.shape[:2], mean.weight, dtype=torch.float64, device=mean.total.device)


def _by_member(values: Tensor) -> Sequence[Any]:
    """A total may be a table, such as a confusion matrix."""
    return values.tolist() if values.ndim == 1 else values.cpu().unbind()


def _check_first_batch(member: Member, split: str, stacked: dict[str, Tensor]) -> None:
    learner = member.learner
    member.enter()
    with keeping_buffers(member.model), evaluating(learner):
        batch = next(planned_pass(learner, split).batches()).parts[0][1]
        with learner.autocast():
            alone = named_means(learner.task.scores(learner.task.forward(learner.model, batch), batch), "scores")
    for name, mean in alone.items():
        size = float(torch.linalg.vector_norm(mean.total.double()))
        gap = float(torch.linalg.vector_norm(stacked[name] - mean.total)) if name in stacked else math.inf
        if math.isfinite(size) and not gap <= TOLERANCE[learner.settings.precision] * size + 1e-6:
            raise Mismatch(f'its score "{name}" in a stack differs from its own')
    member.are_scores_checked = True
