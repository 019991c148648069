"""What the shipped language models share: the corpus that `task_args` describes, the loss and the metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import latebloom as lb

from .corpus import END_OF_LINE, UNKNOWN, UNSCORED, Corpus, Tokenizer
from .prediction import Batch, cross_entropy
from .text import Files, python_reference, read_all


class TextTask(lb.Task):
    """What defines a token is fixed here and not searched, since losses over different tokens do not compare."""

    def __init__(
        self,
        text: Files | None = None,
        val_text: Files | None = None,
        test_text: Files | None = None,
        split: Sequence[float] = (0.9, 0.05),
        unit: Literal["character", "word"] = "character",
        min_count: int | None = None,
        episodic: bool = False,
        separator: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        if not _are_shares(split):
            raise _bad_argument("split", split, "the training and validation shares, such as [0.9, 0.05]")
        if unit not in ("character", "word"):
            raise _bad_argument("unit", unit, "character or word")
        if min_count is not None and (type(min_count) is not int or min_count < 1):
            raise _bad_argument("min_count", min_count, "1 or more")
        if not isinstance(episodic, bool):
            raise _bad_argument("episodic", episodic, "true or false")
        if separator is not None and not isinstance(separator, str):
            raise _bad_argument("separator", separator, "text in quotes")
        if separator and not episodic:
            raise _bad_argument("separator", separator, "episodic: true")
        if not isinstance(encoding, str):
            raise _bad_argument("encoding", encoding, "a name such as utf-8")
        documents = {"train": [python_reference()] if text is None else read_all("text", text, encoding)}
        for name, files in (("val", val_text), ("test", test_text)):
            if files is not None:
                documents[name] = read_all(f"{name}_text", files, encoding)
        # Counting words seen once as unknown teaches the model how likely an unknown word is.
        min_count = min_count or (2 if unit == "word" else 1)
        self._corpus = Corpus(documents, split, Tokenizer(unit == "word", separator), episodic, min_count)
        self._episodic = episodic
        self.vocabulary = self._corpus.vocabulary

    def data(self, split: str, hp: Any) -> Dataset[Any] | None:
        return self._corpus.dataset(split, hp.window)

    @property
    def collate(self) -> Callable[[list[Any]], Batch]:
        """Windows need no padding, and with the default the loop keeps them on the GPU and slices batches out."""
        return _padded if self._episodic else super().collate

    def losses(self, output: Tensor, batch: Batch) -> dict[str, lb.Mean]:
        return {"loss": cross_entropy(output, batch[1])}

    def scores(self, output: Tensor, batch: Batch) -> dict[str, lb.Mean]:
        return {**self.losses(output, batch), "unknown": lb.mean(batch[1] == UNKNOWN, batch[1] != UNSCORED)}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        loss = means["loss"]
        return {"perplexity": math.inf if loss > 700 else math.exp(loss), "bits_per_token": loss / math.log(2)}


def _padded(samples: list[tuple[Tensor, Tensor]]) -> Batch:
    inputs, targets = (list(column) for column in zip(*samples, strict=True))
    return [pad_sequence(inputs, True, END_OF_LINE), pad_sequence(targets, True, UNSCORED)]


def _bad_argument(key: str, value: Any, wanted: str) -> lb.InputError:
    return lb.InputError(f"task_args.{key} needs {wanted}, got {value!r}.")


def _are_shares(split: Any) -> bool:
    pair = isinstance(split, Sequence) and len(split) == 2
    return pair and all(isinstance(share, float) and share > 0 for share in split) and sum(split) <= 1 + 1e-9
