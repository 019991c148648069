"""The processes that train one trial together. A single process needs no process group."""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from latebloom.errors import InputError
from latebloom.training.means import Sums

Value = TypeVar("Value")


def _checked_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f'cannot train on the device "{name}". Use "cpu", "cuda" or "cuda:N".')
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f'the device "{name}" was asked for, and torch {torch.__version__} sees {count} GPUs.')
    # With its index, a device equals that of the tensors on it.
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class DistributedContext:
    def __init__(
        self, device: torch.device | str = "cpu", distributed: bool = False, address: str = "127.0.0.1"
    ) -> None:
        self.is_distributed = distributed
        self.address = address  # of this rank's machine
        self.device = _checked_device(device)
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        # Counts, flags and metrics travel on gloo, so that the CPU and GPU paths are one and a flag costs no GPU wait.
        self._group = dist.new_group(backend="gloo") if distributed and dist.get_backend() != "gloo" else None

    def apart(self) -> "DistributedContext":
        """Call it on every rank. Its collectives cannot get mixed up with those that another thread makes."""
        other = copy.copy(self)
        if self.size > 1:
            other._group = dist.new_group(backend="gloo")
        return other

    def rows(self, count: int) -> tuple[int, int]:
        """This rank's stretch of `count` rows. Rank 0's is never empty."""
        return math.ceil(count * self.rank / self.size), math.ceil(count * (self.rank + 1) / self.size)

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        if self.size == 1:
            return numbers
        together = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(together, group=self._group)
        return together.tolist()

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def pool(self, sums: Sums) -> Sums:
        pooled = Sums()
        for part in self.gather(sums.on_host()):
            pooled.add(part)
        return pooled

    @torch.no_grad()
    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            same_dtype = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in same_dtype])
            dist.broadcast(flat, 0)
            for tensor, received in zip(same_dtype, flat.split([tensor.numel() for tensor in same_dtype]), strict=True):
                tensor.copy_(received.view_as(tensor))
