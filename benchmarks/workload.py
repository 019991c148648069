"""The one model, data set and set of metrics that every contender in overhead.py trains: as a task, and as a loop."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import latebloom as lb

IS_SMALL = os.environ.get("BENCHMARK_NETWORK") == "16-32-32-32-2"  # in place of 64-128-10
WIDTHS = (16, 32, 32, 32, 2) if IS_SMALL else (64, 128, 10)
BATCH_SIZE = 32 if IS_SMALL else 16


@cache
def splits(samples: int = 1536) -> dict[str, tuple[Tensor, Tensor]]:
    """Classes that a fixed random network assigns."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(samples + samples // 5, WIDTHS[0], generator=generator)
    hidden = torch.tanh(x @ torch.randn(WIDTHS[0], 16, generator=generator) / WIDTHS[0] ** 0.5)
    y = (hidden @ torch.randn(16, WIDTHS[-1], generator=generator)).argmax(1)
    return {"train": (x[:samples], y[:samples]), "val": (x[samples:], y[samples:])}


def network() -> nn.Module:
    layers = [layer for sizes in itertools.pairwise(WIDTHS) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def note_epoch(begun: float) -> None:
    """Every contender notes each epoch and its evaluation the same way, so that one clock times them all."""
    with open(os.environ["BENCHMARK_LOG"], "a") as file:
        file.write(f"{os.getpid()} {begun} {time.time()}\n")


class Noting(lb.Callback):
    rank = 0

    def on_fit_start(self, start: Any) -> None:
        self.rank = start.rank

    def on_epoch_start(self, epoch: int) -> None:
        self.begun = time.time()

    def on_epoch_end(self, epoch: int) -> None:
        if not self.rank:
            note_epoch(self.begun)


class Classify(lb.Task):
    def __init__(self, samples: int = 1536, noting: bool = True) -> None:
        self.noting = noting
        self.sets = {name: TensorDataset(*tensors) for name, tensors in splits(samples).items()}

    def data(self, split: str, hp: Any) -> TensorDataset | None:
        return self.sets.get(split)

    def model(self, hp: Any) -> nn.Module:
        return network()

    def losses(self, output: Tensor, batch: Any) -> Mapping[str, lb.Mean]:
        return {"loss": lb.mean(functional.cross_entropy(output, batch[1], reduction="none"))}

    def scores(self, output: Tensor, batch: Any) -> Mapping[str, lb.Mean]:
        return {**self.losses(output, batch), "accuracy": lb.mean(output.argmax(1) == batch[1])}

    def callbacks(self, hp: Any) -> list[lb.Callback]:
        return [Noting()] if self.noting else []


def plain_loop(config: Mapping[str, Any], epochs: int, rank: int = 0, size: int = 1) -> Iterator[dict[str, float]]:
    """The same training by hand. With `size` above 1 it runs under DDP, in a process group that exists already."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    bare = network()
    model = nn.parallel.DistributedDataParallel(bare) if size > 1 else bare
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["weight_decay"], fused=True)
    for epoch in range(1, epochs + 1):
        yield _epoch(bare, model, optimizer, epoch, rank, size)


def train(trial: "lb.Trial") -> None:  # quoted, as `--against` may import this with a release that lacks it
    """The same training as a function."""
    model = network()
    hp = trial.params
    optimizer = torch.optim.AdamW(model.parameters(), hp.lr, weight_decay=hp.weight_decay, fused=True)
    for epoch in trial.epochs(model=model, optimizer=optimizer):
        metrics = _epoch(model, model, optimizer, epoch)
        del metrics["epoch"]
        trial.report(metrics)


def _epoch(
    bare: nn.Module, model: nn.Module, optimizer: torch.optim.Optimizer, epoch: int, rank: int = 0, size: int = 1
) -> dict[str, float]:
    x, y = splits()["train"]
    begun, running = time.time(), 0.0
    model.train()
    for rows in torch.randperm(len(x)).split(BATCH_SIZE):
        own = rows[rank::size]
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x[own]), y[own])
        loss.backward()
        optimizer.step()
        running += loss.item() * len(rows)
    model.eval()
    metrics = {"epoch": epoch, "train/loss": running / len(x)}
    with torch.no_grad():
        for phase, split in (("val", "val"), ("full_train", "train")):
            metrics |= _score(bare, phase, *splits()[split], rank, size)
        weights = torch.cat([parameter.flatten() for parameter in bare.parameters()])
        metrics["weight_norm/total"] = weights.square().mean().sqrt().item()
    if not rank:
        note_epoch(begun)
    return metrics


def _score(model: nn.Module, phase: str, x: Tensor, y: Tensor, rank: int, size: int) -> dict[str, float]:
    loss = correct = 0.0
    for inputs, labels in zip(
        x[rank::size].split(BATCH_SIZE // size), y[rank::size].split(BATCH_SIZE // size), strict=True
    ):
        output = model(inputs)
        loss += functional.cross_entropy(output, labels, reduction="sum").item()
        correct += (output.argmax(1) == labels).sum().item()
    sums = torch.tensor([loss, correct])
    if size > 1:
        torch.distributed.all_reduce(sums)
    return dict(zip((f"{phase}/loss", f"{phase}/accuracy"), (sums / len(x)).tolist(), strict=True))
