"""The model, and the hidden size that a parameter budget buys."""

import bisect
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import latebloom as lb

State = list[tuple[Tensor, Tensor]]  # per layer, h and c of shape (batch, hidden)


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    layers: int
    embedding_ratio: float
    tied: bool

    @property
    def embedding(self) -> int:
        return max(1, round(self.embedding_ratio * self.hidden))

    @property
    def projects(self) -> bool:
        """Whether the top layer must be mapped to the embedding's size, to share its matrix."""
        return self.tied and self.embedding != self.hidden

    def parameters(self) -> int:
        v, e, h = self.vocabulary, self.embedding, self.hidden
        recurrent = 4 * h * (e + h + 2) + (self.layers - 1) * 4 * h * (2 * h + 2)
        projection = h * e if self.projects else 0
        output = 0 if self.tied else h * v
        return v * e + recurrent + projection + output + v

    def hidden_within(self, budget: float) -> int:
        sizes = range(1, int(budget**0.5) + 1)
        hidden = bisect.bisect_right(sizes, budget, key=lambda size: replace(self, hidden=size).parameters())
        if not hidden:
            raise lb.InputError(
                f"params.budget of {budget:g} is too small: with {self.vocabulary} different tokens, "
                f"the smallest model has {replace(self, hidden=1).parameters()} parameters."
            )
        return hidden


class Lstm(nn.Module):
    """From token ids (batch, time) to logits over each next token (batch, time, vocabulary)."""

    def __init__(self, shape: Shape, input_dropout: float, layer_dropout: float, output_dropout: float) -> None:
        super().__init__()
        self._rates = [input_dropout, *[layer_dropout] * (shape.layers - 1)]
        self._output_rate = output_dropout
        # Small, since it may serve as the output matrix too; inputs are scaled back up.
        self.embedding = nn.Embedding(shape.vocabulary, shape.embedding)
        nn.init.normal_(self.embedding.weight, std=shape.embedding**-0.5)
        sizes = [shape.embedding, *[shape.hidden] * (shape.layers - 1)]
        self.layers = nn.ModuleList(nn.LSTM(size, shape.hidden, batch_first=True) for size in sizes)
        self.projection = nn.Linear(shape.hidden, shape.embedding, bias=False) if shape.projects else nn.Identity()
        self.output = None if shape.tied else nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        self.bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.advance(tokens, None)[0]

    def advance(self, tokens: Tensor, state: State | None, dropout: float | None = None) -> tuple[Tensor, State]:
        """Carry on from `state`. `dropout` multiplies the rates; by default it is 1 in training and 0 otherwise."""
        strength = float(self.training) if dropout is None else dropout
        x = self.embedding(tokens) * self.embedding.embedding_dim**0.5
        after = []
        for index, (layer, rate) in enumerate(zip(self.layers, self._rates, strict=True)):
            before = None if state is None else tuple(part[None] for part in state[index])
            # Under autocast, oneDNN's LSTM raises on a CPU without half-precision instructions.
            with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
                x, (h, c) = layer(F.dropout(x, rate * strength, strength > 0), before)
            after.append((h[0], c[0]))
        x = self.projection(F.dropout(x, self._output_rate * strength, strength > 0))
        return F.linear(x, (self.output or self.embedding).weight, self.bias), after
