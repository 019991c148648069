"""A stretch of training steps that the members take together."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from latebloom.training import rng
from latebloom.training.means import Mean
from latebloom.training.stack.data import StackedData
from latebloom.training.stack.member import Member
from latebloom.training.stack.model import StackedModel
from latebloom.training.stack.optimizers import StackedOptimizer
from latebloom.training.stack.tensors import StackedWeights


class Stack:
    """Works on copies. The members change only in `train`, and by whole steps."""

    def __init__(self, template: Member, members: Sequence[Member]) -> None:
        self.weights = StackedWeights(members)
        self.optimizer = StackedOptimizer(members, self.weights)
        self.model = StackedModel(template, members, self.weights.by_name)
        self.data = StackedData(members)
        self.steps = 0
        self.errors: dict[Member, Exception] = {}  # of their own schedulers
        self._members = members
        self._device = template.learner.context.device
        self._loss_weights: dict[str, Tensor] = {}
        self._last_multipliers = np.ones(len(members))
        self._losses: list[tuple[Tensor | None, dict[str, Mean]]] = []  # with the rows that they are of

    def compute_gradients(self, randomness: str = "different") -> list[tuple[Tensor | None, dict[str, Mean]]]:
        """On the next batch, and clipped. Returns the losses."""
        with self.model.varying.applied():
            losses = [(batches.rows, self.model.losses(batches, randomness)) for batches in self.data.next()]
        totals = []
        scales = []
        for rows, means in losses:
            for name, mean in means.items():
                if mean.total.requires_grad:
                    totals.append(mean.total)
                    scales.append(self._scale(name, mean, rows))
        gradients = torch.autograd.grad(totals, self.weights.leaves, scales)
        for view, gradient in zip(self.weights.gradients.views, gradients, strict=True):
            view.copy_(gradient)
        self.optimizer.clip()
        return [(rows, {name: _detached(mean) for name, mean in means.items()}) for rows, means in losses]

    def _scale(self, name: str, mean: Mean, rows: Tensor | None) -> Tensor:
        """Each member's gradient of its objective by this loss's total."""
        if name not in self._loss_weights:
            values = [float(member.learner.loss_weights.get(name, 1)) for member in self._members]
            self._loss_weights[name] = torch.tensor(values, dtype=torch.float64, device=self._device)
        weights = self._loss_weights[name] if rows is None else self._loss_weights[name][rows]
        if isinstance(mean.weight, Tensor):
            return torch.where(mean.weight != 0, weights / mean.weight, 0).to(mean.total.dtype)
        return (weights * (1 / mean.weight if mean.weight else 0.0)).to(mean.total.dtype)

    def train(self, most: int, is_enough: Callable[[], bool]) -> None:
        """If a step raises, the members keep the steps before it."""
        members = self._members
        scheduled = [member for member in members if member.train_step.optimization.moves_each_step]
        places = {member: place for place, member in enumerate(members)}
        timetables = [member.trainer.lr_multipliers() for member in members]
        positions = [part for member in members for part in (member.learner.settings.seed, member.trainer.state.step)]
        try:
            with rng.fork(rng.derive("stack", *positions), self._device):
                while self.steps < most and not (self.steps and (self.errors or is_enough())):
                    multipliers = np.array([next(timetable) for timetable in timetables])
                    self._step(multipliers)
                    for member in scheduled:
                        self._step_scheduler(member, multipliers[places[member]])
                    if scheduled:
                        self.optimizer.read_options()
        except BaseException:
            self.data.rewind()
            raise
        finally:
            if self.steps:
                self._write(scheduled)

    def _step(self, multipliers: np.ndarray) -> None:
        buffers = self.weights.buffers
        before = [buffer.clone() for buffer in buffers]
        try:
            losses = self.compute_gradients()
        except BaseException:
            for buffer, value in zip(buffers, before, strict=True):
                buffer.copy_(value)
            raise
        self.optimizer.step(multipliers)
        self.data.advance()
        self._losses += losses
        self._last_multipliers = multipliers
        self.steps += 1

    def _step_scheduler(self, member: Member, multiplier: float) -> None:
        member.enter()
        try:
            member.train_step.optimization.note_step(float(multiplier))
        except Exception as error:
            self.errors[member] = error

    def _write(self, scheduled: list[Member]) -> None:
        self.weights.write()
        self.optimizer.write()
        self.data.write()
        if any(member.trainer.callback_list.may_change_model for member in self._members):
            self.weights.write_gradients()  # A callback may look at the last step's.
        sums = self._summed_losses()
        for place, member in enumerate(self._members):
            member.train_step.note_steps(member.trainer.state, self.steps, {name: each[place] for name, each in sums})
            if member not in scheduled:
                member.train_step.optimization.note_step(float(self._last_multipliers[place]))

    def _summed_losses(self) -> list[tuple[str, list[Mean]]]:
        count = len(self._members)
        summed = []
        for name in dict.fromkeys(name for _, means in self._losses for name in means):
            found = [(rows, means[name]) for rows, means in self._losses if name in means]
            totals = _sum_by_member([(rows, mean.total) for rows, mean in found], count)
            weights = _sum_by_member([(rows, mean.weight) for rows, mean in found], count)
            summed.append((name, list(map(Mean, totals, weights))))
        return summed


def _detached(mean: Mean) -> Mean:
    return Mean(mean.total.detach(), mean.weight)


def _sum_by_member(parts: list[tuple[Tensor | None, Tensor | float]], count: int) -> list[float]:
    summed = torch.zeros(count, dtype=torch.float64)
    if whole := [part for rows, part in parts if rows is None and isinstance(part, Tensor)]:
        summed += torch.stack(whole).double().sum(0).cpu()
    summed += sum(part for rows, part in parts if rows is None and not isinstance(part, Tensor))
    for rows, part in parts:
        if rows is not None:
            summed[rows.cpu()] += part.cpu() if isinstance(part, Tensor) else part
    return summed.tolist()
