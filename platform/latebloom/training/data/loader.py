"""From a dataset to this rank's part of each global batch. No sample is padded, dropped or repeated."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from latebloom.config.loop_settings import LoopSettings
from latebloom.errors import InputError
from latebloom.training import rng
from latebloom.training.batches import moved
from latebloom.training.data.bulk_reading import reads_in_bulk
from latebloom.training.parallel import DistributedContext
from latebloom.training.task import Task, overrides

_DEVICE_BYTES = 2**30  # a TensorDataset up to this size lives on the GPU
_GATHERED_BYTES = 2**18
_GATHERED_BATCHES = 64
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_on_device: WeakKeyDictionary[Any, list[Tensor]] = WeakKeyDictionary()


class Streams(Dataset[Any]):
    """Marks a dataset as consecutive windows of one long sequence.

    It is cut into `batch_size` stretches, and row i of every batch walks through stretch i in order.
    `Task.forward_stream` carries state from each window to the next.
    """

    def __init__(self, windows: Any) -> None:
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Any:
        return self.windows[index]


class LocalBatch(NamedTuple):
    """This rank's part of one global batch of `size` samples, as micro-batches with their row counts."""

    size: int
    parts: list[tuple[int, Any]]


@dataclass
class _Augmentation:
    seen: bool = False  # whether loading this split has ever drawn a random number
    in_samples: bool = False  # whether the dataset has, as opposed to collate


@dataclass(frozen=True)
class BatchLoader:
    """One split, ready to be batched."""

    dataset: Any
    ordered: bool
    collate: Callable[[list[Any]], Any]
    tensors: list[Tensor] | None  # set where batches can be sliced out
    members: Tensor | None  # the rows of those that belong to the split, if not all
    batch_size: int
    micro_batch_size: int | None
    loader_workers: int
    seed: int
    context: DistributedContext
    augmentation: _Augmentation = field(default_factory=_Augmentation)
    in_bulk: bool = False  # whether samples are read with `__getitems__`
    on_batch: Callable[["BatchLoader", LocalBatch], None] | None = None  # told of each batch as it is handed out

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return math.ceil(len(self.dataset) / self.batch_size)

    def resized(self, batch_size: int | None) -> "BatchLoader":
        return replace(self, batch_size=min(batch_size, len(self.dataset))) if batch_size else self

    def _order(self, data_pass: int, shuffle: bool) -> Tensor:
        count = len(self.dataset)
        width = self.batch_size
        if self.ordered:  # The longer stretches come first, so a short last batch is their rows.
            position = torch.arange(count)
            stream = position % width
            return stream * (count // width) + stream.clamp(max=count % width) + position // width
        if not shuffle:
            return torch.arange(count)
        return torch.from_numpy(np.random.default_rng([self.seed, data_pass + 1]).permutation(count))

    def _spans(self, size: int) -> list[tuple[int, int]]:
        """The rows of each of this rank's micro-batches, in a batch of `size`."""
        low, high = self.context.rows(self.batch_size if self.ordered else size)
        high = min(high, size)
        stride = self.micro_batch_size or size
        return [(row, min(row + stride, high)) for row in range(low, high, stride)]

    def largest_part(self) -> int:
        """The most samples that a forward call gets, on any rank."""
        share = math.ceil(self.batch_size / self.context.size)
        return min(share, self.micro_batch_size or share)

    def leaves_a_sample_alone(self) -> bool:
        """Whether a whole pass has a forward call of one sample, on any rank."""
        last_size = len(self.dataset) % self.batch_size or self.batch_size
        for rank in range(self.context.size):
            context = copy.copy(self.context)
            context.rank = rank
            on_rank = replace(self, context=context)
            if any(high - low == 1 for low, high in on_rank._spans(self.batch_size) + on_rank._spans(last_size)):
                return True
        return False

    def _plan(self, start: int, stop: int) -> Iterator[tuple[int, int, list[tuple[int, int]]]]:
        """Each batch's place in the order, its size and its spans."""
        count = len(self.dataset)
        full_spans = self._spans(self.batch_size)
        for begin in range(start, min(stop, count), self.batch_size):
            left = count - begin
            if left >= self.batch_size:
                yield begin, self.batch_size, full_spans
            else:
                yield begin, left, self._spans(left)

    def _sliced(self, tensors: list[Tensor], order: Tensor, start: int) -> Iterator[LocalBatch]:
        """Gathers many small batches at once, which costs little more than gathering one."""
        device = self.context.device
        width = self.batch_size
        if self.members is not None:
            order = self.members[order]
        order = order.to(tensors[0].device)
        batch_bytes = width * sum(tensor.numel() * tensor.element_size() for tensor in tensors) // len(tensors[0])
        block_size = width * max(1, min(_GATHERED_BATCHES, _GATHERED_BYTES // max(batch_bytes, 1)))
        # The last bits of a result can depend on where a batch lies in memory, so a resume gathers the same blocks.
        first_block = start - (start - start % width) % block_size
        for block in range(first_block, len(order), block_size):
            plan = list(self._plan(block, block + block_size))
            lengths = [high - low for _, _, spans in plan for low, high in spans]
            if self.context.size == 1:
                rows = order[block : block + block_size]
            else:
                local_rows = [order[begin + spans[0][0] : begin + spans[-1][1]] for begin, _, spans in plan if spans]
                rows = torch.cat([order[:0], *local_rows])  # This rank may have none.
            # Unlike those of `split`, these slices may be changed in place under autograd.
            columns = [_gathered(tensor, rows).to(device).unsafe_split_with_sizes(lengths) for tensor in tensors]
            micro_batches = map(list, zip(*columns, strict=True))
            parts = zip(lengths, micro_batches, strict=True)
            for begin, size, spans in plan:
                local_batch = LocalBatch(size, list(itertools.islice(parts, len(spans))))
                if begin >= start:
                    yield local_batch

    def batches(self, data_pass: int = -1, start: int = 0, shuffle: bool = False) -> Iterator[LocalBatch]:
        """One pass over the data (number -1 for evaluation), from sample `start` of its order."""
        order = self._order(data_pass, shuffle)
        if self.tensors is None:
            local_batches = self._loaded(order, data_pass, start)
        else:
            local_batches = self._sliced(self.tensors, order, start)
        if self.on_batch is None:
            return local_batches
        return _announced(local_batches, partial(self.on_batch, replace(self, on_batch=None)))  # No cycle.

    def _loaded(self, order: Tensor, data_pass: int, start: int) -> Iterator[LocalBatch]:
        loading = _SeededLoading(
            _samples(self.dataset), self.in_bulk, self.collate, self.seed, data_pass, self.augmentation
        )
        plan: Any = (
            (size, [order[begin + low : begin + high].tolist() for low, high in spans])
            for begin, size, spans in self._plan(start, len(order))
        )
        loaded: Any = map(loading.__getitem__, plan)
        if self.loader_workers:
            loaded = DataLoader(
                loading,
                batch_size=None,
                sampler=plan,
                num_workers=self.loader_workers,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # or it would draw from the training stream
            )
        for size, parts in loaded:
            yield LocalBatch(size, [(rows, moved(batch, self.context.device)) for rows, batch in parts])


def _announced(local_batches: Iterator[LocalBatch], announce: Callable[[LocalBatch], None]) -> Iterator[LocalBatch]:
    for local_batch in local_batches:
        announce(local_batch)
        yield local_batch


def _samples(dataset: Any) -> Any:
    return dataset.windows if type(dataset) is Streams else dataset


def _gathered(tensor: Tensor, rows: Tensor) -> Tensor:
    # index_select is the faster, but lacks the wide unsigned types that token files come in.
    return tensor[rows] if tensor.dtype in _WIDE_UNSIGNED else tensor.index_select(0, rows)


def _unchanged(local_batch: Any) -> Any:
    return local_batch


@dataclass
class _SeededLoading(Dataset[LocalBatch]):
    """Loads samples so that their augmentation follows from (seed, pass, index), whoever loads them."""

    dataset: Any
    in_bulk: bool
    collate: Callable[[list[Any]], Any]
    seed: int
    data_pass: int
    augmentation: _Augmentation

    def __getitem__(self, planned: tuple[int, list[list[int]]]) -> LocalBatch:
        size, parts = planned
        with rng.fork():
            if parts and not self.augmentation.seen:
                # Seeding a sample can cost more than loading it, so that waits until the data is seen to draw.
                untouched = self._next_draw(parts[0][0])
                loaded = [(len(rows), self.collate(self._read(rows))) for rows in parts]
                if rng.draw() == untouched:
                    return LocalBatch(size, loaded)
                self.augmentation.seen = True
            return LocalBatch(size, [(len(rows), self.collate(self._read_seeded(rows))) for rows in parts])

    def _read(self, rows: list[int]) -> list[Any]:
        if self.in_bulk:
            return self.dataset.__getitems__(rows)
        return [self.dataset[row] for row in rows]

    def _read_seeded(self, rows: list[int]) -> list[Any]:
        """Leaves the streams as the last sample does, and `collate` draws on from there."""
        if self.in_bulk and not self.augmentation.in_samples:
            untouched = self._next_draw(rows[0])
            samples = self._read(rows)
            if rng.draw() == untouched:
                self._seed(rows[-1])
                return samples
            self.augmentation.in_samples = True
        return [self._seeded_sample(row) for row in rows]

    def _next_draw(self, index: int) -> tuple[float, ...]:
        """Seeds the streams, and returns what they will give next."""
        self._seed(index)
        drawn = rng.draw()
        self._seed(index)
        return drawn

    def _seed(self, index: int) -> None:
        rng.seed(rng.derive(self.seed, self.data_pass, index))

    def _seeded_sample(self, index: int) -> Any:
        self._seed(index)
        return self.dataset[index]


def make_loader(task: Task, split: str, settings: LoopSettings, context: DistributedContext) -> BatchLoader | None:
    # One seed for all splits, trials and ranks, so that a task's own random split agrees with itself.
    with rng.fork(0, context.device):
        dataset: Any = task.data(split, task.hp)
    if dataset is None:
        return None
    name = f'{type(task).__name__}.data("{split}")'
    if isinstance(dataset, tuple) and dataset and all(isinstance(part, Tensor | np.ndarray) for part in dataset):
        raise InputError(f"{name} returned a tuple of arrays. Return TensorDataset(inputs, targets).")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | Mapping):
        raise InputError(
            f"{name} returned a {type(dataset).__name__}. Return a Dataset with __len__ and __getitem__; "
            "the loop does the shuffling, sharding and batching."
        )
    if not len(dataset):
        raise InputError(f"{name} is empty, so a pass over {split} has no batches. Give it samples, or return None.")
    tensors = members = None
    if not overrides(task, "collate"):
        tensors, members = _sliceable(dataset, context.device)
    return BatchLoader(
        dataset=dataset,
        ordered=isinstance(dataset, Streams),
        collate=task.collate,
        tensors=tensors,
        members=members,
        batch_size=min(task.hp.batch_size, len(dataset)),
        micro_batch_size=settings.micro_batch_size,
        loader_workers=settings.loader_workers,
        seed=settings.seed,
        context=context,
        in_bulk=reads_in_bulk(_samples(dataset)),
    )


def _sliceable(dataset: Any, device: torch.device) -> tuple[list[Tensor] | None, Tensor | None]:
    """The tensors that batches can be sliced out of, if any, and the rows of them in use, if not all."""
    if type(dataset) is Streams:
        return _sliceable(dataset.windows, device)
    if type(dataset) is Subset:
        tensors, members = _sliceable(dataset.dataset, device)
        chosen = torch.as_tensor(dataset.indices, dtype=torch.int64) % len(dataset.dataset)  # type: ignore[arg-type]
        return tensors, chosen if members is None else members[chosen]
    if type(dataset) is not TensorDataset:
        return None, None
    unfit = any(tensor.dtype in _WIDE_UNSIGNED for tensor in dataset.tensors)
    if device.type == "cpu" or unfit or sum(tensor.nbytes for tensor in dataset.tensors) > _DEVICE_BYTES:
        return [tensor.cpu() for tensor in dataset.tensors], None
    if dataset not in _on_device or _on_device[dataset][0].device != device:
        _on_device[dataset] = [tensor.to(device) for tensor in dataset.tensors]
    return _on_device[dataset], None
