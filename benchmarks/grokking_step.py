"""Time one training step of the grokking transformer in the paper's setting, against a plain implementation.

Usage: python benchmarks/grokking_step.py [--rounds 15] [--steps 5]
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.grokking.transformer import Block, Transformer
from torch import Tensor, nn
from torch.nn import functional as F


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight.detach().clone())
    return layer


class PlainHead(nn.Module):
    def __init__(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        super().__init__()
        self.query, self.key, self.value = _linear(query), _linear(key), _linear(value)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).transpose(1, 2) / math.sqrt(self.key.out_features)
        return scores.masked_fill(future, -math.inf).softmax(-1) @ self.value(x)


class PlainBlock(nn.Module):
    def __init__(self, lean: Block) -> None:
        super().__init__()
        pieces = [layer.weight.chunk(lean.heads) for layer in (lean.query, lean.key, lean.value)]
        self.heads = nn.ModuleList(PlainHead(*weights) for weights in zip(*pieces, strict=True))
        self.out, self.up, self.down = (_linear(layer.weight) for layer in (lean.out, lean.up, lean.down))
        self.attention_norm, self.feed_norm = nn.LayerNorm(self.out.in_features), nn.LayerNorm(self.out.in_features)
        self.attention_norm.load_state_dict(lean.attention_norm.state_dict())
        self.feed_norm.load_state_dict(lean.feed_norm.state_dict())

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        x = self.attention_norm(x + self.out(torch.cat([head(x, future) for head in self.heads], -1)))
        return self.feed_norm(x + self.down(self.up(x).relu()))


class PlainTransformer(nn.Module):
    """The textbook decoder, with a copy of a lean model's weights: every head apart, and every position."""

    def __init__(self, lean: Transformer) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(lean.embedding.weight.detach().clone(), freeze=False)
        self.blocks = nn.ModuleList(PlainBlock(block) for block in lean.blocks)
        self.answer = _linear(lean.answer.weight)
        self.positions = nn.Parameter(lean.positions.detach().clone())
        self.future = torch.ones(len(lean.positions), len(lean.positions), dtype=torch.bool).triu(1)

    def forward(self, operands: Tensor) -> Tensor:
        a, b = operands.unbind(1)
        equals = torch.full_like(a, self.answer.out_features)
        tokens = [a, equals + 1, b, equals] if len(self.positions) == 4 else [a, b, equals]
        x = self.embedding(torch.stack(tokens, 1)) + self.positions
        for block in self.blocks:
            x = block(x, self.future)
        return self.answer(x)[:, -1]


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, batch: tuple[Tensor, ...]) -> Callable[[int], float]:
    def milliseconds_per_step(steps: int) -> float:
        start = time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
        return (time.process_time() - start) * 1000 / steps

    return milliseconds_per_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task, hp = Grokking(), Grokking.Params()
    batch, lean = task.data("train", hp)[:512], task.model(hp)
    plain = PlainTransformer(lean)
    torch.testing.assert_close(lean(batch[0]), plain(batch[0]))
    plain_optimizer = torch.optim.AdamW(plain.parameters(), hp.lr, (hp.beta1, hp.beta2), weight_decay=hp.weight_decay)
    steppers = stepper(lean, task.optimizer(lean, hp), batch), stepper(plain, plain_optimizer, batch)
    rounds = [[run(args.steps) for run in steppers] for _ in range(args.rounds + 1)][1:]  # the first warms up
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = [slow / fast for fast, slow in rounds]
    print(f"CPU time per step, one thread: latebloom {ours:.1f} ms, plain {theirs:.1f} ms")
    print(f"{statistics.median(ratios):.2f}x faster ({min(ratios):.2f} to {max(ratios):.2f} in {args.rounds} rounds)")


if __name__ == "__main__":
    main()
