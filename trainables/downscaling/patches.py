"""Random patches of the training grids."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

from .grids import Samples


class Patches(Dataset[list[Tensor]]):
    """`each` squares of `size` coarse cells per sample. The loop seeds the draw from the pass and the index."""

    def __init__(self, samples: Samples, size: int, each: int) -> None:
        self._samples = samples
        self._each = each
        self._grid = samples.coarse.shape[2:]
        self._size = [min(size, length) for length in self._grid]

    def __len__(self) -> int:
        return len(self._samples.coarse) * self._each

    def __getitem__(self, index: int) -> list[Tensor]:
        parts = [part[index // self._each] for part in self._samples]
        for axis, (length, size) in enumerate(zip(self._grid, self._size, strict=True), 1):
            start = int(torch.randint(length - size + 1, ()))
            factors = [part.shape[axis] // length for part in parts]
            parts = [part.narrow(axis, start * f, size * f) for part, f in zip(parts, factors, strict=True)]
        return parts
