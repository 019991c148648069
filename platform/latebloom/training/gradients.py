"""The gradient of one global batch's weighted mean, however the batch is spread over ranks and micro-batches."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from latebloom.errors import InputError, nearest
from latebloom.training import rng
from latebloom.training.data.loader import BatchLoader, LocalBatch
from latebloom.training.data.recurrent_state import RecurrentState, require_plain
from latebloom.training.learner import Learner, writable
from latebloom.training.means import Mean, Sums, named_means

_Run = tuple[Any, int, int]  # a micro-batch, its first local row, its row count

# torch 2.13 renamed this option.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_LEAVE_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


class _Objective(nn.Module):
    """What DDP wraps, so that a task's forward call sees the bare model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # DDP reduces only once some gradient arrives, and a rank with no samples has no other.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, loss: Callable[[], Any]) -> Tensor:
        return self.anchor * 0 + loss()


class Gradients:
    def __init__(self, learner: Learner, loader: BatchLoader) -> None:
        self._learner, self._task, self._model, self._context = learner, learner.task, learner.model, learner.context
        self._repeats = learner.settings.training_samples
        largest_share = -(-loader.batch_size // self._context.size)
        self._accumulates = self._repeats > 1 or (loader.micro_batch_size or largest_share) < largest_share
        self.recurrent = RecurrentState(partial(_forward_stream, learner)) if loader.ordered else None
        self.counts: dict[str, float] = {}  # each loss's global weight in the last batch
        self._parameters = list(self._model.parameters())
        self._scaled = learner.settings.precision == "fp16"
        self._seed_key: Any = None
        self._seed: Tensor | None = None
        self._ddp = None
        if self._context.size > 1:
            self._saved_names = set(self._model.state_dict())
            # Looking for unused parameters also fixes the bucket layout, which a bit-for-bit resume needs.
            objective = _Objective(self._model, self._context.device)
            self._ddp = DistributedDataParallel(objective, find_unused_parameters=True, **_LEAVE_BUFFERS)

    def compute(self, share: LocalBatch, scale: Callable[[Tensor], Tensor]) -> list[Mapping[str, Mean]]:
        """Leave the gradient in the model, and return the losses of this rank's forward calls."""
        for parameter in self._parameters:
            parameter.grad = None
        if self._ddp is not None or self._accumulates:
            return self._spread(share, scale)
        rows, batch = share.parts[0]
        seen = [self._losses((batch, 0, rows))]
        if not self.counts:
            self._agree(seen)
        if len(seen[0]) > 1 or not self._plain_backward(seen[0]):
            scale(self._objective(seen[0], None)).backward()
        return seen

    def _plain_backward(self, losses: Mapping[str, Mean]) -> bool:
        """Start one unmasked loss's backward pass from 1/count. That spares a small model a twentieth of its step."""
        ((name, (total, count, finish)),) = losses.items()
        if type(count) is not int or not count or finish or not total.requires_grad or self._scaled:
            return False
        if self._seed_key != (key := (name, count, total.dtype, total.device)):
            share = self._learner.loss_weights.get(name, 1) / count
            self._seed_key, self._seed = key, torch.full_like(total, share)
        total.backward(self._seed)
        return True

    def value(self, seen: list[Mapping[str, Mean]]) -> float:
        """The whole batch's objective. Call it on every rank."""
        sums = Sums()
        for losses in seen:
            sums.add(losses)
        pooled = self._context.pool(sums).on_host()
        weights = self._learner.loss_weights
        return sum(weights.get(name, 1) * float(m.total / m.weight) for name, m in pooled.items() if m.weight)

    def _spread(self, share: LocalBatch, scale: Callable[[Tensor], Tensor]) -> list[Mapping[str, Mean]]:
        runs: list[_Run | None] = []
        first = 0
        for rows, batch in share.parts:
            runs += [(batch, first, rows)] * self._repeats
            first += rows
        # One loss can be divided by the last batch's weight and put right afterwards. Several need theirs up front.
        guessed = self._accumulates and len(self.counts) == 1 and all(self.counts.values())
        if self._accumulates and not guessed:
            self._count(runs)
        seen: list[Mapping[str, Mean]] = []

        def loss(run: _Run | None) -> Any:
            if run is not None:
                seen.append(self._losses(run))
            if not self._accumulates:
                self._agree(seen)
            return 0.0 if run is None else self._objective(self._known(seen[-1]), self.counts) * self._context.size

        for index, run in enumerate(runs or [None]):
            with self._ddp.no_sync() if self._ddp and index < len(runs) - 1 else nullcontext():
                scale(self._ddp(partial(loss, run)) if self._ddp else loss(run)).backward()
        if guessed:
            self._correct(seen)
        if self._ddp:  # The other buffers are caches, which may differ between ranks even in shape.
            self._context.copy_from_first([b for name, b in self._model.named_buffers() if name in self._saved_names])
        return seen

    def _losses(self, run: _Run) -> Mapping[str, Mean]:
        batch = run[0]
        with self._learner.autocast():
            output = self.recurrent.forward(*run) if self.recurrent else self._learner.forward(self._model, batch)
            losses = named_means(self._task.losses(output, batch), "losses")
        if not self.counts and run[2] > 1 and all(type(m.weight) is int and m.weight == 1 for m in losses.values()):
            warnings.warn(
                f"{self._learner.name}.losses gave lb.mean one number for {run[2]} samples, so a short batch counts "
                'as much as a full one. Give it a value for each sample: reduction="none".',
                stacklevel=1,
            )
        return losses

    def _objective(self, losses: Mapping[str, Mean], counts: Mapping[str, float] | None) -> Tensor:
        """Each loss's total over its count, which is its own weight if `counts` is None."""
        objective: Any = None
        for name, loss in losses.items():
            if loss.finish is not None:
                raise InputError(f'the loss "{name}" is not a plain mean. Report it in scores; train on lb.mean(...).')
            count = loss.weight if counts is None else counts[name]
            weight = self._learner.loss_weights.get(name, 1)
            if isinstance(count, Tensor):
                term = loss.total * torch.where(count != 0, weight / count, 0).to(loss.total.dtype)
            else:
                term = loss.total * (weight / count if count else 0.0)
            objective = term if objective is None else objective + term
        if objective.requires_grad:
            return objective
        if any(loss.weight for loss in losses.values()):
            raise InputError(
                f"the losses ({', '.join(losses)}) do not depend on any trainable weight. "
                "Look for .item(), .detach(), argmax or no_grad between the model and lb.mean."
            )
        return objective.requires_grad_()

    def _known(self, losses: Mapping[str, Mean]) -> Mapping[str, Mean]:
        for name in losses.keys() - self.counts.keys():
            raise InputError(
                f'losses returned "{name}" for some batches only. With several workers or accumulation, '
                "return every loss for every batch, with weight 0 where it does not apply."
            )
        return losses

    def _agree(self, seen: list[Mapping[str, Mean]]) -> None:
        """Set `counts` to each loss's weight over all ranks."""
        if not self.counts:
            ours = [name for losses in seen for name in losses]
            self.counts = {name: 0.0 for names in self._context.gather(ours) for name in names}
            for name in self._learner.loss_weights.keys() - self.counts.keys():
                raise InputError(f'loss_weights names "{name}", which is no loss. {nearest(name, self.counts)}')
        local = [sum(float(losses[name].weight) for losses in seen if name in losses) for name in self.counts]
        self.counts = dict(zip(self.counts, self._context.sum(local), strict=True))

    def _count(self, runs: list[_Run | None]) -> None:
        """A forward pass that leaves no trace but the counts."""
        buffers = [(buffer, buffer.clone()) for buffer in writable(self._model.buffers())]
        with torch.no_grad(), rng.fork(device=self._context.device):
            self._agree([self._losses(run) for run in runs if run])
            for buffer, before in buffers:
                buffer.copy_(before)

    def _correct(self, seen: list[Mapping[str, Mean]]) -> None:
        (guess,) = self.counts.values()
        self._agree(seen)
        (count,) = self.counts.values()
        if count and count != guess:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(guess / count)


def _forward_stream(learner: Learner, batch: Any, state: Any) -> tuple[Any, Any]:
    returned = learner.forward_stream(learner.model, batch, state)
    if state is None and isinstance(returned, tuple | list):
        require_plain(returned[-1])
    return returned


def batch_metrics(seen: list[Mapping[str, Mean]]) -> dict[str, float]:
    sums = Sums()
    for means in seen:
        sums.add(means)
    return sums.values()
