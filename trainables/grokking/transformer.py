"""A post-norm, decoder-only transformer over `a op b =` that computes only what the answer needs.

Under the causal mask the lead (`a op`) depends on `a` alone, and before the first attention the tail (`b =`) depends
on `b` alone. Each is computed once per element and looked up per equation. The last layer computes only `=`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _look_up(values: Tensor, rows: Tensor | None) -> Tensor:
    """`values[rows]`, by a kernel whose gradient adds up in a fixed order. None means a row per equation already."""
    return values if rows is None else F.embedding(rows, values.flatten(1)).unflatten(1, values.shape[1:])


def _by_position(values: Tensor, rows: Tensor | None) -> list[Tensor]:
    return [_look_up(position, rows) for position in values.unbind(1)]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.attention_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.feed_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """`x` and `query` (n, q, width) are the last q positions. Each of k keys and values is (n, width)."""
        count, q, width = query.shape
        k = len(keys)
        size = width // self.heads
        query = query.view(count, q, self.heads, size)
        # Over four positions, small products that stay in the cache beat matrix products and the attention kernel.
        scores = torch.stack([(query * key.view(count, 1, self.heads, size)).sum(3, keepdim=True) for key in keys])
        if q > 1:
            scores = scores + scores.new_full((k, q), -math.inf).tril(q - k - 1).view(k, 1, q, 1, 1)
        shares = (scores * size**-0.5).softmax(0).unbind()  # k of (n, q, heads, 1)
        parts = [share * value.view(count, 1, self.heads, size) for share, value in zip(shares, values, strict=True)]
        mixed = sum(parts[1:], parts[0]).flatten(2)
        x = self.attention_norm(x + F.dropout(self.out(mixed), self.dropout, self.training))
        return self.feed_norm(x + F.dropout(self.down(self.up(x).relu_()), self.dropout, self.training))


class Transformer(nn.Module):
    """From operands (batch, 2) to logits over the answer (batch, elements)."""

    tokens: Tensor

    def __init__(self, elements: int, layers: int, width: int, heads: int, dropout: float, operator: bool) -> None:
        super().__init__()
        self.dropout = dropout
        operator_tokens = [elements + 1] if operator else []
        self.embedding = nn.Embedding(elements + 1 + len(operator_tokens), width)  # the elements, `=`, the operator
        # Learned, because sinusoids make the first positions too alike for one layer to tell a from b.
        self.positions = nn.Parameter(torch.randn(3 + len(operator_tokens), width))
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.answer = nn.Linear(width, elements, bias=False)
        equations = [[n, *operator_tokens, n, elements] for n in range(elements)]
        self.register_buffer("tokens", torch.tensor(equations), persistent=False)

    def forward(self, operands: Tensor) -> Tensor:
        embedded = self.embedding(self.tokens) + self.positions  # (elements, positions, width)
        lead, tail = embedded[:, :-2].contiguous(), embedded[:, -2:].contiguous()
        a: Tensor | None = operands[:, 0]
        b: Tensor | None = operands[:, 1]
        if self.training and self.dropout:  # Each equation draws its own masks, so none can share a row.
            lead = _look_up(lead, a)
            tail = _look_up(tail, b)
            a = b = None
        block: Block
        for depth, block in enumerate(self.blocks, 1):  # type: ignore[assignment]
            lead_key, lead_value = block.key(lead), block.value(lead)
            keys = _by_position(lead_key, a) + _by_position(block.key(tail), b)
            values = _by_position(lead_value, a) + _by_position(block.value(tail), b)
            if depth < len(self.blocks):
                lead = block(lead, block.query(lead), lead_key.unbind(1), lead_value.unbind(1))
            else:
                tail = tail[:, -1:].contiguous()
            tail = block(_look_up(tail, b), _look_up(block.query(tail), b), keys, values)
            b = None
        return self.answer(tail.squeeze(1))
