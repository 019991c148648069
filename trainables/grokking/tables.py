"""The binary operations, their tables and the split into training and validation equations."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.data import TensorDataset


def _divide(x: Tensor, y: Tensor, p: int) -> Tensor:
    inverses = torch.tensor([0, *(pow(n, -1, p) for n in range(1, p))])
    return x * inverses[y]


MODULAR: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "x+y": lambda x, y, p: x + y,
    "x-y": lambda x, y, p: x - y,
    "x*y": lambda x, y, p: x * y,
    "x/y": _divide,
    "x/y_or_x-y": lambda x, y, p: torch.where(y % 2 == 1, _divide(x, y, p), x - y),
    "x^2+y^2": lambda x, y, p: x**2 + y**2,
    "x^2+xy+y^2": lambda x, y, p: x**2 + x * y + y**2,
    "x^2+xy+y^2+x": lambda x, y, p: x**2 + x * y + y**2 + x,
    "x^3+xy": lambda x, y, p: x**3 + x * y,
    "x^3+xy^2+y": lambda x, y, p: x**3 + x * y**2 + y,
}

# A permutation is a row that maps i to row[i], so x.gather(1, y) applies y and then x.
ON_S5: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "s5_xy": lambda x, y: x.gather(1, y),
    "s5_xyx^-1": lambda x, y: x.gather(1, y).gather(1, x.argsort(1)),
    "s5_xyx": lambda x, y: x.gather(1, y).gather(1, x),
}


def is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def element_count(operation: str, modulus: int) -> int:
    return math.factorial(5) if operation in ON_S5 else modulus


def table(operation: str, modulus: int) -> tuple[Tensor, Tensor]:
    """Every pair of operands (n, 2) that has an answer, and the answers (n,). S5 is numbered in lexical order."""
    count = element_count(operation, modulus)
    first_y = 1 if operation == "x/y" else 0
    operands = torch.cartesian_prod(torch.arange(count), torch.arange(first_y, count))
    x, y = operands.unbind(1)
    if operation in MODULAR:
        return operands, MODULAR[operation](x, y, modulus) % modulus
    elements = torch.tensor(list(itertools.permutations(range(5))))
    places = 5 ** torch.arange(4, -1, -1)
    return operands, torch.searchsorted(elements @ places, ON_S5[operation](elements[x], elements[y]) @ places)


@lru_cache(maxsize=8)
def split_table(
    operation: str, modulus: int, train_fraction: float, label_noise: float, seed: int
) -> dict[str, TensorDataset]:
    """Each split has at least one equation. A `label_noise` share of the training answers is wrong."""
    operands, answers = table(operation, modulus)
    count = element_count(operation, modulus)
    random = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(answers), generator=random)
    operands, answers = operands[order], answers[order]
    train = min(max(round(train_fraction * len(answers)), 1), len(answers) - 1)
    wrong = round(label_noise * train)
    answers[:wrong] = (answers[:wrong] + torch.randint(1, count, (wrong,), generator=random)) % count
    return {
        "train": TensorDataset(operands[:train], answers[:train]),
        "val": TensorDataset(operands[train:], answers[train:]),
    }
