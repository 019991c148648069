"""The global random streams of torch, NumPy and Python, treated as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def derive(*parts: int | str) -> int:
    """A 32-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed(number: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(number)
    np.random.seed(number)
    random.seed(number)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(number)


def draw() -> tuple[float, ...]:
    """A number from each stream on the CPU. After one seed, equal draws show that nothing else drew."""
    return torch.rand((), dtype=torch.float64, device=CPU).item(), np.random.random(), random.random()


class Snapshot(NamedTuple):
    cpu: Tensor
    cuda: Tensor | None
    numpy: Any
    python: Any

    @classmethod
    def take(cls, device: torch.device = CPU) -> "Snapshot":
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(torch.get_rng_state(), on_gpu, np.random.get_state(), random.getstate())

    def restore(self, device: torch.device = CPU) -> None:
        torch.set_rng_state(self.cpu)
        if device.type == "cuda" and self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda, device)
        name, words, *rest = self.numpy
        listed: Any = (name, words.tolist(), *rest)  # NumPy reads a list four times as fast as an array.
        np.random.set_state(listed)
        random.setstate(self.python)

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = self.python
        return {
            "torch": self.cpu,
            "cuda": self.cuda,
            "numpy": [self.numpy[0], torch.from_numpy(self.numpy[1].astype(np.int64)), *self.numpy[2:]],
            "python": [version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss],
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Snapshot":
        version, words, gauss = state["python"]
        return cls(state["torch"], state["cuda"], state["numpy"], (version, tuple(words.tolist()), gauss))


@contextmanager
def fork(number: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Leave the streams as they were found; inside, start from `number` if it is given."""
    before = Snapshot.take(device)
    try:
        if number is not None:
            seed(number, device)
        yield
    finally:
        before.restore(device)
