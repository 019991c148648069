"""From documents to a vocabulary and to samples of (inputs, targets)."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import latebloom as lb

from .text import Document

UNKNOWN = 0
END_OF_LINE = 1  # also starts every sequence
UNSCORED = -100  # a target that is padding or context
MIN_TOKENS = 10


class Vocabulary:
    """The training tokens seen `min_count` times or more, the commonest first. Any other is `<unk>`."""

    def __init__(self, counts: Counter[str], min_count: int) -> None:
        common = (token for token, count in counts.most_common() if count >= min_count)
        self.tokens = list(dict.fromkeys(["<unk>", "\n", *common]))
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> Tensor:
        return torch.from_numpy(np.fromiter((self._ids.get(token, UNKNOWN) for token in tokens), np.int64))


class Line(NamedTuple):
    tokens: list[str]
    context: int  # how many of them are not scored


@dataclass(frozen=True)
class Tokenizer:
    by_word: bool
    separator: str | None

    def _tokens(self, text: str) -> list[str]:
        return text.split() if self.by_word else list(text)

    def stream(self, documents: list[Document]) -> Sequence[str]:
        text = "".join(document.text for document in documents)
        if not self.by_word:
            return text
        return [token for line in text.split("\n")[:-1] for token in (*line.split(), "\n")]

    def lines(self, documents: list[Document]) -> list[Line]:
        return [
            self._line(line, f"{name}:{number}")
            for name, text in documents
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]

    def _line(self, line: str, place: str) -> Line:
        context: list[str] = []
        if self.separator:
            if self.separator not in line:
                raise lb.InputError(f"{place}: the separator {self.separator!r} is missing. Every line needs one.")
            before, line = line.split(self.separator, 1)
            context = [*self._tokens(before), self.separator]
        return Line([*context, *self._tokens(line), "\n"], len(context))


def _inputs_for(targets: Tensor) -> Tensor:
    return F.pad(targets[:-1], (1, 0), value=END_OF_LINE)


class Episodes(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, lines: Sequence[Line], vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.encode(token for line in lines for token in line.tokens)
        self._bounds = np.cumsum([0, *(len(line.tokens) for line in lines)])
        self._contexts = [line.context for line in lines]

    def __len__(self) -> int:
        return len(self._contexts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        ids = self._ids[self._bounds[index] : self._bounds[index + 1]]
        context = self._contexts[index]
        return _inputs_for(ids), F.pad(ids[context:], (context, 0), value=UNSCORED)


def windows(ids: Tensor, length: int) -> TensorDataset:
    """Consecutive windows in which every token is a target exactly once."""
    padding = (0, -len(ids) % length)
    inputs = F.pad(_inputs_for(ids), padding, value=END_OF_LINE)
    targets = F.pad(ids, padding, value=UNSCORED)
    return TensorDataset(inputs.view(-1, length), targets.view(-1, length))


def cut(items: Sequence[Any], shares: Sequence[float]) -> dict[str, Sequence[Any]]:
    """Train, val and test, in order. There is no test split if the two shares add up to 1."""
    first, second = (int(len(items) * share + 1e-6) for share in (shares[0], sum(shares)))
    splits = {"train": items[:first], "val": items[first:second]}
    return splits if sum(shares) > 1 - 1e-9 else {**splits, "test": items[second:]}


class Corpus:
    """`documents` has `train`, and may have `val` and `test`. Without `val`, `train` is cut by `shares`."""

    def __init__(
        self,
        documents: dict[str, list[Document]],
        shares: Sequence[float],
        tokenizer: Tokenizer,
        episodic: bool,
        min_count: int,
    ) -> None:
        tokenize = tokenizer.lines if episodic else tokenizer.stream
        splits: dict[str, Sequence[Any]] = {split: tokenize(texts) for split, texts in documents.items()}
        if "val" not in splits:
            splits = cut(splits.pop("train"), shares) | splits
        least = 1 if episodic else MIN_TOKENS
        unit = "lines" if episodic else "tokens"
        for split, items in splits.items():
            if len(items) < least:
                names = ", ".join(document.name for document in documents.get(split, documents["train"]))
                raise lb.InputError(
                    f"the corpus {names} is too short: its {split} split has {len(items)} {unit}, and needs at least "
                    f"{least}. Use more text, or change task_args.split."
                )
        train = splits["train"]
        self.vocabulary = Vocabulary(
            Counter((t for line in train for t in line.tokens) if episodic else train), min_count
        )
        self._splits: dict[str, Episodes | Tensor] = {
            split: Episodes(items, self.vocabulary) if episodic else self.vocabulary.encode(items)
            for split, items in splits.items()
        }

    def dataset(self, split: str, window: int) -> Dataset[Any] | None:
        data = self._splits.get(split)
        return windows(data, window) if isinstance(data, Tensor) else data
