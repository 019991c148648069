"""The members' weights, buffers and optimizer state, copied side by side and back again.

A stack lasts for one stretch of steps. Between two, each member is an ordinary trial that holds all its own state.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from latebloom.training.stack.member import Member
from latebloom.training.tensors import put_back, writable


class Rows:
    """Tensors of several shapes for each member, as the rows of one matrix, so that one operation updates them all."""

    def __init__(self, like: Sequence[Tensor], members: int, transposed: Sequence[bool]) -> None:
        """The matrices that are marked as `transposed` lie in memory column by column."""
        sizes = [tensor.numel() for tensor in like]
        self.transposed = transposed
        self.flat = like[0].new_empty(members, sum(sizes))  # (members, elements)
        self.views = [
            part.view(members, *tensor.shape[::-1]).mT if is_transposed else part.view(members, *tensor.shape)
            for part, tensor, is_transposed in zip(self.flat.split(sizes, dim=1), like, transposed, strict=True)
        ]

    def holding(self, tensors: Sequence[Sequence[Tensor]]) -> "Rows":
        """Others, laid out as these. `tensors` has a list for each member."""
        return Rows(tensors[0], len(tensors), self.transposed).fill(tensors)

    @torch.no_grad()
    def fill(self, tensors: Sequence[Sequence[Tensor]]) -> "Rows":
        for view, column in zip(self.views, zip(*tensors, strict=True), strict=True):
            view.copy_(torch.stack(column))
        return self

    def write(self, tensors: Sequence[Sequence[Tensor | None]]) -> None:
        for view, column in zip(self.views, zip(*tensors, strict=True), strict=True):
            write_back(column, view)


@torch.no_grad()
def write_back(targets: Sequence[Tensor | None], stacked: Tensor) -> None:
    for target, row in zip(targets, stacked.unbind(), strict=True):
        if target is not None:
            target.copy_(row)


def trained_weights(member: Member) -> list[Tensor]:
    return [weight for group in member.trained for weight in group]


@torch.no_grad()
def stack_by_name(members: Sequence[Member], names: Sequence[str]) -> dict[str, Tensor]:
    return {name: torch.stack([member.tensors[name] for member in members]) for name in names}


@contextmanager
def keeping_changes(members: Sequence[Member], stacked: Mapping[str, Tensor]) -> Iterator[None]:
    """Even an evaluation may change a tensor, as an embedding with `max_norm` does."""
    versions = {name: tensor._version for name, tensor in stacked.items()}
    yield
    for name, tensor in stacked.items():
        if tensor._version != versions[name]:
            write_back([member.tensors[name] for member in members], tensor)


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """For a forward call that is only a check."""
    buffers = [(buffer, buffer.clone()) for buffer in writable(model.buffers())]
    try:
        yield
    finally:
        for buffer, before in buffers:
            put_back(buffer, before)


class StackedWeights:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._own = list(map(trained_weights, members))
        # A linear layer's gradient comes out transposed, and turning it round would cost as much as computing it.
        linear = {id(each.weight) for each in members[0].model.modules() if type(each) is nn.Linear}
        transposed = [id(weight) in linear for weight in self._own[0]]
        self.rows = Rows(self._own[0], len(members), transposed).fill(self._own)
        self.gradients = Rows(self._own[0], len(members), transposed)
        self.leaves = [view.detach().requires_grad_() for view in self.rows.views]
        names = {id(tensor): name for name, tensor in members[0].tensors.items()}
        trained = [names[id(weight)] for weight in self._own[0]]
        # A forward call may change any of these, such as a frozen codebook that follows its inputs.
        self.others = stack_by_name(members, [name for name in members[0].tensors if name not in trained])
        self.buffers = [self.others[name] for name, _ in members[0].model.named_buffers()]
        self.by_name = self.others | dict(zip(trained, self.leaves, strict=True))

    def write(self) -> None:
        self.rows.write(self._own)
        for name, stacked in self.others.items():
            if writable([self._members[0].tensors[name]]):
                write_back([member.tensors[name] for member in self._members], stacked)

    def write_gradients(self) -> None:
        self.gradients.write([[weight.grad for weight in weights] for weights in self._own])
