"""The global random streams of torch, NumPy and Python, treated as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: int | str) -> int:
    """A 32-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed(number: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(number)
    np.random.seed(number)
    random.seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


@contextmanager
def apart(number: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Leave the streams as they were found; inside, start from `number` if it is given."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        if number is not None:
            seed(number, device)
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)


def state(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": [numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]],
        "python": [version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss],
    }


def restore(saved: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(saved["torch"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)
    name, words, *rest = saved["numpy"]
    numpy: Any = (name, words.numpy().astype(np.uint32), *rest)
    np.random.set_state(numpy)
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
