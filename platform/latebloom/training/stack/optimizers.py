"""torch's Adam, AdamW and SGD, and the clipping before them, with each member's own options."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latebloom.training.parallelism.base import clipping_factor
from latebloom.training.stack.member import Member
from latebloom.training.stack.tensors import Rows, StackedWeights, trained_weights, write_back

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_PLAIN_ADAM = {"amsgrad": False, "maximize": False}
_FEWEST_BY_ROW = 2000  # weights in a group. For fewer, the call costs more than the pass.


def optimizer_shape(member: Member) -> tuple[Any, ...]:
    """What members must share, beside their models."""
    optimizer = member.train_step.optimization.optimizer
    names = {id(tensor): name for name, tensor in member.tensors.items()}
    groups = tuple(tuple(names[id(weight)] for weight in weights) for weights in member.trained)
    return isinstance(optimizer, torch.optim.SGD), groups, member.learner.settings.precision


def update_counts(member: Member) -> set[float]:
    """Adam counts each weight's steps apart, and one that was frozen for a while has had fewer. SGD has no counts."""
    optimizer = member.train_step.optimization.optimizer
    if isinstance(optimizer, torch.optim.SGD):
        return set()
    return {float(optimizer.state.get(weight, {}).get("step", 0)) for weight in trained_weights(member)}


@contextmanager
def keeping_other_states(member: Member) -> Iterator[None]:
    """For a step that is undone. A stack puts back only the state of the weights that it trains."""
    optimization = member.train_step.optimization
    state = optimization.optimizer.state
    trained = set(map(id, trained_weights(member)))
    others = [(each, copy.deepcopy(state.get(each))) for each in optimization.parameters() if id(each) not in trained]
    try:
        yield
    finally:
        for weight, before in others:
            if before:
                state[weight] = before
            else:
                state.pop(weight, None)


def _options(member: Member) -> list[dict[str, Any]]:
    """For each of its groups of trained weights."""
    groups = member.train_step.optimization.groups_in_effect()
    if len(groups) == len(member.trained):
        return groups
    by_weight = {id(weight): group for group in groups for weight in group["params"]}
    return [by_weight[id(weights[0])] for weights in member.trained]


def _clip_factors(member: Member) -> list[float]:
    return [member.train_step.optimization.clip_factor(weights[0]) for weights in member.trained]


class StackedOptimizer:
    def __init__(self, members: Sequence[Member], weights: StackedWeights) -> None:
        self._members = members
        self._rows = weights.rows
        self._weights = weights.rows.flat
        self._gradients = weights.gradients.flat
        self._scratch = torch.empty_like(self._weights)  # Nothing is allocated in a step, so none fails half way.
        self._sizes = [sum(weight.numel() for weight in group) for group in members[0].trained]
        self._is_sgd = isinstance(members[0].train_step.optimization.optimizer, torch.optim.SGD)
        self._states = [
            [member.train_step.optimization.optimizer.state.get(weight, {}) for weight in trained_weights(member)]
            for member in members
        ]
        self._moments = {key: self._gather(key) for key in (("momentum_buffer",) if self._is_sgd else _ADAM_MOMENTS)}
        self._counts = np.array([float(states[0].get("step", 0)) for states in self._states])
        limits = [member.learner.settings.clip_norm for member in members]
        self._clip_norms = self._column([limit or np.inf for limit in limits]) if any(limits) else None
        self._clip_factors = self._column([_clip_factors(member) for member in members])[..., 0]
        self._count_tensor = torch.tensor(self._counts, dtype=torch.float32)
        is_on_cpu = self._weights.is_cpu and self._weights.shape[1] >= _FEWEST_BY_ROW * len(self._sizes)
        self._by_row = self._split_rows() if is_on_cpu and not self._is_sgd else []
        self.read_options()

    def _gather(self, key: str) -> Rows:
        """SGD keeps no buffer without momentum, and makes none then."""
        tensors = []
        for member, states in zip(self._members, self._states, strict=True):
            pairs = zip(states, trained_weights(member), strict=True)
            tensors.append(
                [torch.zeros_like(weight) if state.get(key) is None else state[key] for state, weight in pairs]
            )
        return self._rows.holding(tensors)

    def _column(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=self._weights.dtype, device=self._weights.device)[..., None]

    def read_options(self) -> None:
        """Again whenever a scheduler has moved them."""
        options = list(map(_options, self._members))
        rows = [[self._numbers(group) for group in groups] for groups in options]
        self._options = np.array(rows, dtype=np.float64).transpose(1, 2, 0)  # (groups, options, members)
        if self._is_sgd:
            for groups, states, member in zip(options, self._states, self._members, strict=True):
                momenta = [group["momentum"] for group, own in zip(groups, member.trained, strict=True) for _ in own]
                if any(
                    each and state.get("momentum_buffer") is None for each, state in zip(momenta, states, strict=True)
                ):
                    raise NotImplementedError("SGD's momentum rises from 0 in the course of training")

    def _numbers(self, group: dict[str, Any]) -> list[float]:
        if self._is_sgd:
            own = [group["momentum"], group["dampening"], group["nesterov"]]
        else:
            own = [*group["betas"], group["eps"], group["decoupled_weight_decay"]]
        return list(map(float, [group["lr"], group["weight_decay"], *own]))

    @torch.no_grad()
    def clip(self) -> None:
        if self._clip_norms is None:
            return
        parts = self._gradients.split(self._sizes, dim=1)
        norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts], dim=1)
        norm = torch.linalg.vector_norm(norms * self._clip_factors, dim=1, keepdim=True)
        factor = clipping_factor(norm, self._clip_norms)  # type: ignore[arg-type]
        self._gradients.mul_(torch.where(self._clip_norms.isinf(), 1, factor))

    @torch.no_grad()
    def step(self, multipliers: np.ndarray) -> None:
        """`multipliers` has a factor on each member's rate."""
        self._counts += 1
        if self._by_row:
            self._adam_by_row(multipliers)
            return
        matrices = [self._weights, self._gradients, self._scratch, *(rows.flat for rows in self._moments.values())]
        groups = zip(*(matrix.split(self._sizes, dim=1) for matrix in matrices), strict=True)
        for options, tensors in zip(self._options, groups, strict=True):
            (self._sgd if self._is_sgd else self._adam)(options[0] * multipliers, options[1:], *tensors)

    def _split_rows(self) -> list[list[list[list[Tensor]]]]:
        """For each group and member, the arguments of torch's fused kernel."""
        matrices = [self._weights, self._gradients, *(rows.flat for rows in self._moments.values())]
        groups = zip(*(matrix.split(self._sizes, dim=1) for matrix in matrices), strict=True)
        counts = self._count_tensor.unbind()
        return [
            [[*([row] for row in rows), [], [count]] for count, *rows in zip(counts, *parts, strict=True)]
            for parts in groups
        ]

    def _adam_by_row(self, multipliers: np.ndarray) -> None:
        """On a CPU, one pass over each member's memory is three times as fast as several over the whole stack's."""
        self._count_tensor += 1
        for options, rows in zip(self._options, self._by_row, strict=True):
            numbers = zip((options[0] * multipliers).tolist(), *options[1:].tolist(), strict=True)
            for tensors, (rate, decay, beta1, beta2, eps, is_decoupled) in zip(rows, numbers, strict=True):
                kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
                kernel(*tensors, lr=rate, beta1=beta1, beta2=beta2, weight_decay=decay, eps=eps, **_PLAIN_ADAM)

    def _adam(self, rate: np.ndarray, options: np.ndarray, *tensors: Tensor) -> None:
        weights, gradients, scratch, average, squares = tensors
        decay, beta1, beta2, eps, is_decoupled = options
        root = np.sqrt(1 - beta2**self._counts)
        step_size = rate * root / (1 - beta1**self._counts)
        numbers = [1 - rate * decay * is_decoupled, decay * (1 - is_decoupled), 1 - beta1, 1 - beta2, eps * root]
        kept, penalty, share1, share2, floor, size = self._column(np.stack([*numbers, -step_size]))
        if numbers[1].any():
            gradients = torch.addcmul(gradients, weights, penalty, out=scratch)
        if (numbers[0] != 1).any():
            weights.mul_(kept)
        average.lerp_(gradients, share1)
        squares.lerp_(torch.mul(gradients, gradients, out=scratch), share2)
        torch.sqrt(squares, out=scratch).add_(floor)
        weights.addcmul_(torch.div(average, scratch, out=scratch), size)

    def _sgd(self, rate: np.ndarray, options: np.ndarray, *tensors: Tensor) -> None:
        weights, gradients, scratch, velocity = tensors
        decay, momentum, dampening, is_nesterov = options
        has_momentum = momentum != 0
        of_velocity = np.where(is_nesterov, momentum, 1) * has_momentum
        of_gradient = np.where(has_momentum, is_nesterov, 1)
        numbers = [decay, np.where(has_momentum, momentum, 1), (1 - dampening) * has_momentum]
        penalty, kept, share, *sizes = self._column(np.stack([*numbers, -rate * of_velocity, -rate * of_gradient]))
        if decay.any():
            gradients = torch.addcmul(gradients, weights, penalty, out=scratch)
        if has_momentum.any():
            velocity.mul_(kept).addcmul_(gradients, share)
            weights.addcmul_(velocity, sizes[0])
        if of_gradient.any():
            weights.addcmul_(gradients, sizes[1])

    def write(self) -> None:
        for key, rows in self._moments.items():
            rows.write([[state.get(key) for state in states] for states in self._states])
        if not self._is_sgd:
            counts = torch.from_numpy(self._counts)
            for states in zip(*self._states, strict=True):
                write_back([state["step"] for state in states], counts)
