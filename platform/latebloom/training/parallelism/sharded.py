"""A model whose parameters, gradients and optimizer state are split over the ranks, by FSDP2.

A block's parameters are gathered for its call alone. The model's other parameters are gathered for a whole pass.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy

from latebloom.errors import InputError
from latebloom.training import trees
from latebloom.training.blocks import self_contained
from latebloom.training.parallel import DistributedContext
from latebloom.training.parallelism.base import Parallelism, Scale, clipping_factor, saved_buffers
from latebloom.training.parallelism.lockstep import SHARDED, Lockstep
from latebloom.training.parallelism.shards import Shard, as_dtensor, is_shard, own_rows, replace_in
from latebloom.training.parallelism.whole_numbers import refuse_partial_numbers
from latebloom.training.weights import uncompiled_name

_USED_OUTSIDE = (
    f"{SHARDED}, a block's parameters exist only while that block is called, but they were used outside it. "
    "Leave that block out of the task's model_blocks method. For a penalty on all weights, use weight decay."
)


class _Root(nn.Module):
    """Holds the parameters that are in no block, so that a task may call any method of the bare model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.placeholder = nn.Parameter(torch.zeros(1), requires_grad=False)  # FSDP passes over a module without any.

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _nothing() -> None:
    pass


class Sharded(Parallelism):
    is_sharded = True

    def __init__(self, model: nn.Module, context: DistributedContext, blocks: dict[str, nn.Module]) -> None:
        super().__init__(model, context)
        _refuse_unshardable(model)
        refuse_partial_numbers()
        self._blocks = self_contained(model, blocks)
        self._unsharded_blocks = {id(block) for block in self._blocks.values()}
        self._root: Any = _Root(model)

    def module_ready(self, module: nn.Module) -> None:
        if id(module) in self._unsharded_blocks:
            self._unsharded_blocks.remove(id(module))
            self._shard(module)

    def _shard(self, module: nn.Module) -> None:
        """FSDP2 cannot split a single number, such as a temperature, so every rank keeps those."""
        scalars = {parameter for parameter in module.parameters() if not parameter.ndim}
        for scalar in scalars:
            scalar.data = scalar.to(self._context.device)
        sharded = fully_shard(module, mesh=self._context.mesh, ignored_params=scalars)
        # A sum, as making up for a mean in advance would let fp16 overflow sooner than on one worker.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def place(self) -> None:
        for block in self._blocks.values():
            self.module_ready(block)
        self._shard(self._root)
        self._parameters = dict(self._model.named_parameters())
        self._scalars = [parameter for parameter in self._parameters.values() if not parameter.ndim]
        self._saved_names = set(self._model.state_dict())
        self._context.copy_from_first([*self._scalars, *saved_buffers(self._model, self._saved_names)])
        self._lockstep = Lockstep(self._model, self._blocks, self._context)
        self._pass_through_root()

    @torch.no_grad()
    def _pass_through_root(self) -> None:
        """FSDP takes the first module that is called for the root. And a backward pass ends by fetching whatever was
        called just before its forward pass, which must not be a block that only some ranks called.
        """
        self._root(_nothing)
        self._root.reshard()

    def follow_parameters(self) -> None:
        parameters = dict(self._model.named_parameters())
        for name in parameters | self._parameters:
            if parameters.get(name) is not self._parameters.get(name):
                raise InputError(
                    f"{SHARDED}, a callback may freeze and unfreeze parameters, but one added, removed or replaced "
                    f'"{name}". Build the final model in the task\'s model method.'
                )

    def backward_passes(self, micro_batches: int) -> int:
        """Every pass needs every rank, as each holds a part of the weights."""
        return self._context.extremes(micro_batches)[1]

    def backward(self, objective: Callable[[], Any], scale: Scale, *, is_last: bool, has_rows: bool) -> None:
        def checked() -> Any:
            value = objective()
            if isinstance(value, DTensor):
                raise InputError(_USED_OUTSIDE)
            return value

        with _explaining_shards(), self._lockstep.training(has_rows) as run_forward:
            scale(self._root(lambda: run_forward(checked))).backward()
        if is_last:
            self._finish_gradients()
            self._context.copy_from_first(saved_buffers(self._model, self._saved_names))

    def _finish_gradients(self) -> None:
        for scalar in self._scalars:
            if scalar.requires_grad:
                scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
                dist.all_reduce(scalar.grad)
        # Without a gradient the optimizer leaves a parameter alone, as on one worker. With zeros it would decay it.
        used = self._lockstep.take_used()
        anywhere = self._context.sum([name in used for name in self._parameters])
        for parameter, is_used in zip(self._parameters.values(), anywhere, strict=True):
            if not is_used:
                parameter.grad = None

    @contextmanager
    def inference(self) -> Iterator[None]:
        self._root.unshard()
        with _explaining_shards():
            try:
                with self._lockstep.inference():
                    yield
            finally:
                self._pass_through_root()

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = [_local(tensor.detach()) for tensor in tensors]
        squares = torch.stack([torch.linalg.vector_norm(part, dtype=_precise(part)) for part in parts]).square()
        if self._context.rank:  # Every rank has the same scalars.
            for index, tensor in enumerate(tensors):
                if not tensor.ndim:
                    squares[index].zero_()
        dist.all_reduce(squares)
        return squares.sqrt()

    def own_part(self, tensor: Tensor) -> Tensor:
        return _local(tensor)

    def as_saved(self, state: Any) -> Any:
        return replace_in(state, lambda value: isinstance(value, DTensor), _as_saved)

    def from_saved(self, state: Any) -> Any:
        return replace_in(state, is_shard, lambda path, shard: as_dtensor(shard, self._context.mesh))

    def copy_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Tied weights get one copy. Ranks cannot tell them by their memory, as a shard may be empty."""
        parameters = self._model.named_parameters(remove_duplicate=False)
        identities = {uncompiled_name(name): id(parameter) for name, parameter in parameters}
        copies: dict[int | str, Any] = {}
        saved: Any = copy.copy(weights)  # with its metadata
        for name, value in weights.items():
            identity = identities.get(name, name)
            if identity not in copies:
                copies[identity] = trees.frozen(self.as_saved(value), f"model.{name}", may_lag=True)
            saved[name] = copies[identity]
        return saved

    def like(self, saved: Any, parameter: Tensor) -> Any:
        context = self._context
        if is_shard(saved):
            return as_dtensor(saved, context.mesh)
        if not (isinstance(parameter, DTensor) and isinstance(saved, Tensor) and saved.ndim):
            return saved
        if saved.shape != parameter.shape:
            return DTensor.from_local(saved, context.mesh, [Replicate()])
        rows = own_rows(len(saved), context.rank, context.size)
        part = saved[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)
        return as_dtensor(Shard(own_rows=part, whole_shape=list(saved.shape)), context.mesh)

    @torch.no_grad()
    def clip(self, parameters: list[Tensor], max_norm: float) -> None:
        if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            factor = clipping_factor(torch.linalg.vector_norm(self.norms(gradients)), max_norm)
            torch._foreach_mul_([_local(gradient) for gradient in gradients], factor)


def _as_saved(path: str, tensor: DTensor) -> Shard | Tensor:
    if not tensor.placements[0].is_shard(0):  # such as an optimizer's statistics of the columns
        return tensor.full_tensor()
    return Shard(own_rows=_local(tensor.detach()), whole_shape=list(tensor.shape))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@contextmanager
def _explaining_shards() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise InputError(_USED_OUTSIDE) from error
        raise


def _refuse_unshardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(map(is_lazy, module.parameters(recurse=False))):
            raise InputError(f'{SHARDED}, sizes must be known, but "{name}" is a lazy layer. Give it its input size.')
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f'{SHARDED}, gradients are dense, but "{name}" has sparse=True. Remove that.')
