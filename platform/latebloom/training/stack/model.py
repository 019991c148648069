"""One member's forward call and losses, run on the tensors of all."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from latebloom.training import trees
from latebloom.training.means import Mean, named_means
from latebloom.training.stack.member import Member
from latebloom.training.stack.varying import Varying


class Batches(NamedTuple):
    """A batch for each of some members."""

    rows: Tensor | None  # those members' places in the stack, if they are not all
    content: Any
    is_shared: bool  # Otherwise each tensor has a first axis over those members.


class _Scorer(nn.Module):
    """A loss may look at the model's weights too, so those are replaced for the whole of its computing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class StackedModel:
    """Its methods give `Mean`s whose tensors have a first axis over the members. Call them in `varying.applied()`."""

    def __init__(self, template: Member, members: Sequence[Member], tensors: Mapping[str, Tensor]) -> None:
        self.varying = Varying(template, members)
        self._learner = template.learner
        self._scorer = _Scorer(template.model)
        self._places = torch.arange(len(members), device=template.learner.context.device)
        self._tensors = dict(tensors)

    def losses(self, batches: Batches, randomness: str) -> dict[str, Mean]:
        rows = batches.rows
        tensors = self._tensors if rows is None else {name: each[rows] for name, each in self._tensors.items()}
        means = self._call("losses", tensors, batches, randomness, has_batch_axis=False)
        for name, tensor in tensors.items() if rows is not None else ():
            if not tensor.requires_grad:
                self._tensors[name][rows] = tensor
        return means

    def scores(self, batches: Sequence[Any]) -> dict[str, Mean]:
        """On batches of one shape, which all members share. The tensors have a second axis over those batches."""
        if len(batches) > 1:
            joined = trees.each(lambda *parts: torch.stack(parts), *batches)
            return self._call("scores", self._tensors, Batches(None, joined, True), "error", has_batch_axis=True)
        means = self._call("scores", self._tensors, Batches(None, batches[0], True), "error", has_batch_axis=False)
        return {name: Mean(*trees.each(lambda each: each[:, None], tuple(mean))) for name, mean in means.items()}

    def _call(
        self, method: str, tensors: dict[str, Tensor], batches: Batches, randomness: str, has_batch_axis: bool
    ) -> dict[str, Mean]:
        learner = self._learner
        task = learner.task
        found: dict[str, Mean] = {}

        def of_batch(batch: Any) -> dict[str, list[Tensor]]:
            with learner.autocast():
                found.update(named_means(getattr(task, method)(task.forward(learner.model, batch), batch), method))
            if not all(isinstance(mean.total, Tensor) for mean in found.values()):
                raise TypeError(f"{method} has a metric that keeps every sample's score")
            return {name: [part for part in mean[:2] if isinstance(part, Tensor)] for name, mean in found.items()}

        def of_member(own: dict[str, Tensor], place: Tensor, *batch: Any) -> dict[str, list[Tensor]]:
            compute = vmap(of_batch, randomness=randomness) if has_batch_axis else of_batch
            with self.varying.of_member(place):
                return functional_call(self._scorer, own, (lambda: compute(batch[0] if batch else batches.content),))

        places = self._places if batches.rows is None else batches.rows
        own_batches = () if batches.is_shared else (batches.content,)
        prefixed = {f"model.{name}": tensor for name, tensor in tensors.items()}
        parts = vmap(of_member, randomness=randomness)(prefixed, places, *own_batches)
        return {
            name: Mean(total, weight[0] if weight else found[name].weight, found[name].finish)
            for name, (total, *weight) in parts.items()
        }


def shape_of(batch: Any) -> Hashable:
    """Equal for batches that can be stacked."""
    if isinstance(batch, Tensor):
        return batch.shape, batch.dtype
    if type(batch) is dict:
        return tuple((key, shape_of(value)) for key, value in batch.items())
    if isinstance(batch, list | tuple) and batch:
        return type(batch), *map(shape_of, batch)
    return object()
