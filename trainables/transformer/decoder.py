"""A pre-norm, decoder-only transformer with rotary positions (Su et al. 2021)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ROTARY_BASE = 10_000.0


def rotary_angles(length: int, head_size: int, device: torch.device) -> Tensor:
    """How far each pair of a head's features is turned at each position: (length, head_size / 2)."""
    frequencies = ROTARY_BASE ** (torch.arange(0, head_size, 2, device=device) / -head_size)
    return torch.arange(length, device=device)[:, None] * frequencies


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        features = math.ceil(width / head_size) * head_size
        self.query = nn.Linear(width, features, bias=False)
        self.key = nn.Linear(width, features, bias=False)
        self.value = nn.Linear(width, features, bias=False)
        self.out = nn.Linear(features, width, bias=False)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.head_size)).transpose(1, 2)  # (batch, heads, time, head_size)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query = rotated(self._by_head(self.query(x)), cos, sin)
        key = rotated(self._by_head(self.key(x)), cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, self._by_head(self.value(x)), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, head_size: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, head_size)
        self.feed_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_norm(x)))))


class Decoder(nn.Module):
    """From token ids (batch, time) to logits over each next token (batch, time, vocabulary)."""

    def __init__(self, vocabulary: int, width: int, layers: int, head_size: int, tied: bool, dropout: float) -> None:
        super().__init__()
        self.head_size = head_size
        self.embedding = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, head_size, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.readout = nn.Linear(width, vocabulary, bias=False)
        if tied:
            # An embedding's usual deviation of 1 would give enormous first logits.
            nn.init.normal_(self.embedding.weight, std=0.02)
            self.readout.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        angles = rotary_angles(tokens.shape[1], self.head_size, tokens.device)
        cos, sin = angles.cos(), angles.sin()
        x = self.dropout(self.embedding(tokens))
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.readout(self.norm(x))
