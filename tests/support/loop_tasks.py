"""Small tasks for the loop's tests, and one way to drive a trainer that works alike on one rank and on several."""

import itertools
import multiprocessing
import pickle
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import latebloom as lb
from latebloom.config.loop_settings import Goal, LoopSettings
from latebloom.training.checkpoint_writer import as_blob
from latebloom.training.checkpoints import deserialize
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer

PARAMS = {"lr": 0.05, "weight_decay": 0.01, "batch_size": 8}


def blobs(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


class Blobs(lb.Task):
    """Three classes. The sizes leave a short last batch in every split."""

    def __init__(self, train: int = 25, val: int = 13, dropout: float = 0.0) -> None:
        self.dropout = dropout
        sizes = {"train": train, "val": val, "test": 9}
        self.splits: dict[str, Any] = {
            split: TensorDataset(*blobs(size, seed)) for seed, (split, size) in enumerate(sizes.items()) if size
        }

    def data(self, split, hp):
        return self.splits.get(split)

    def model(self, hp):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(6, 3))

    def losses(self, output, batch):
        return {"loss": lb.mean(F.cross_entropy(output, batch[1], reduction="none"))}

    def scores(self, output, batch):
        return {**self.losses(output, batch), "accuracy": lb.metrics.accuracy(output, batch[1])}


class Classified(Blobs):
    def scores(self, output, batch):
        ranking = {"auroc": lb.metrics.auroc(output, batch[1]), "f1": lb.metrics.f1(output, batch[1])}
        return {**self.losses(output, batch), **ranking}


class Normed(Blobs):
    def model(self, hp):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(self.dropout), nn.Linear(6, 3))


class Newton(Blobs):
    def optimizer(self, model, hp):
        return torch.optim.LBFGS(model.parameters(), lr=hp.lr, max_iter=3)


class Scripted(Blobs):
    """Reports `values[epoch]` as val/value, whatever the model does."""

    def __init__(self, values) -> None:
        super().__init__(train=8)
        self.values = values

    def evaluate(self, model, split, evaluator):
        return {"value": self.values[evaluator.epoch]}


class Noisy(Dataset):
    """Augments from all three global random streams."""

    def __init__(self, clean: Dataset) -> None:
        self.clean = clean

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        x, y = self.clean[index]
        return x + 0.1 * (torch.randn(4) + np.random.normal() + random.gauss(0, 1)), y


class Augmented(Blobs):
    def data(self, split, hp):
        return Noisy(self.splits[split]) if split in self.splits else None


class _Branches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main = nn.Linear(4, 3)
        self.rare = nn.Linear(4, 3)
        self.unused = nn.Linear(4, 3)

    def forward(self, x):
        rare = x[:, :1] > 1
        return self.main(x) + self.rare(x) * rare if rare.any() else self.main(x)


class Masked(lb.Task):
    """Losses with masks of their own, a branch that few samples take, and one that none does."""

    def __init__(self, names=("square", "absolute"), train: int = 25) -> None:
        self.names = names
        self.train = train

    def data(self, split, hp):
        count = {"train": self.train, "val": 13}[split]
        generator = torch.Generator().manual_seed(len(split))
        x, y, chance = (torch.randn(count, width, generator=generator) for width in (4, 3, 4))
        return TensorDataset(x, y, chance[:, :3] > 0, chance[:, 3:].relu())

    def model(self, hp):
        return _Branches()

    def losses(self, output, batch):
        _, y, mask, weight = batch
        both = {"square": lb.mean((output - y) ** 2, mask), "absolute": lb.mean((output - y).abs(), weight)}
        return {name: both[name] for name in self.names}

    def loss_weights(self, hp):
        return {"square": 0.3}

    def optimizer(self, model, hp):
        return torch.optim.SGD(model.parameters(), lr=hp.lr, momentum=0.9, weight_decay=hp.weight_decay)


class _Recurrent(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.drop = nn.Dropout(dropout)
        self.lstm = nn.LSTM(4, 6, batch_first=True)
        self.out = nn.Linear(6, 5)

    def forward(self, tokens, state):
        hidden, state = self.lstm(self.drop(self.embed(tokens)), state)
        return self.out(hidden), state


class Text(lb.Task):
    """An LSTM over windows of one sequence, with its state carried."""

    def __init__(self, dropout: float = 0.0) -> None:
        self.dropout = dropout

    def data(self, split, hp):
        count = {"train": 34, "val": 19}[split]
        tokens = torch.randint(5, (3 * count + 1,), generator=torch.Generator().manual_seed(count))
        return lb.Streams(TensorDataset(tokens[:-1].view(count, 3), tokens[1:].view(count, 3)))

    def model(self, hp):
        return _Recurrent(self.dropout)

    def forward_stream(self, model, batch, state):
        output, state = model(batch[0], state and tuple(part.transpose(0, 1).contiguous() for part in state))
        return output, tuple(part.transpose(0, 1) for part in state)

    def losses(self, output, batch):
        return {"loss": lb.mean(F.cross_entropy(output.transpose(1, 2), batch[1], reduction="none"))}

    def optimizer(self, model, hp):
        return torch.optim.SGD(model.parameters(), lr=hp.lr, momentum=0.9)


def on_rank(rank: int) -> bool:
    """A single process stands for every rank."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == rank


class Poisoned(Blobs):
    """The training loss turns NaN at one call, on one rank."""

    def __init__(self, call: int, rank: int = 0) -> None:
        super().__init__()
        self.calls_left = call
        self.rank = rank

    def forward(self, model, batch):
        if model.training:
            self.calls_left -= 1
        poisoned = model.training and self.calls_left == 0 and on_rank(self.rank)
        return model(batch[0]) * (torch.nan if poisoned else 1)


class StopAt(lb.Callback):
    def __init__(self, step: int, rank: int = 0) -> None:
        self.step = step
        self.rank = rank

    def before_update(self, update):
        if on_rank(self.rank) and update.step == self.step:
            raise lb.Stop("enough", f"step {self.step} will do.")


class Watch(lb.Callback):
    """Keeps each update's gradient and rate."""

    def __init__(self) -> None:
        self.gradients: list[dict[str, torch.Tensor]] = []

    def before_update(self, update):
        named = update.model.named_parameters()
        self.gradients.append({name: weight.grad.clone() for name, weight in named if weight.grad is not None})


def build(task, params=None, *, context=None, metric=None, mode="min", callbacks=(), **loop) -> Trainer:
    learner = Learner(task, PARAMS | (params or {}), LoopSettings(**loop), context or DistributedContext())
    return Trainer(learner, Goal(metric=metric, mode=mode), callbacks)


def fit(task, params=None, **options):
    """`lb.fit` on the CPU and without the progress display."""
    return lb.fit(task, PARAMS | (params or {}), **{"callbacks": [lb.Statistics()], "device": "cpu"} | options)


def timeless(metrics: dict) -> dict:
    return {name: value for name, value in metrics.items() if name not in ("seconds", "steps_per_second")}


def same(first, second) -> None:
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@dataclass
class Outcome:
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # by epoch
    gradients: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    passes: list = field(default_factory=list)
    ending: Any = None
    step: int = 0
    saved: bytes | None = None


def drive(task, params=None, *, saved=None, until=10**6, halt=None, halt_rank=0, callbacks=(), **loop) -> Outcome:
    """Run a new trainer, from `saved` if given. It is interrupted when it asks for the `halt`-th time."""
    watch = Watch()
    trainer = build(task, params, callbacks=[watch, *callbacks], **loop)
    if saved:
        trainer.load_state_dict(deserialize(saved))
    halts = bool(halt) and trainer.learner.context.rank == halt_rank
    asked = itertools.count(1)
    outcome = Outcome(gradients=watch.gradients)
    for event in trainer.run(until, lambda: halts and next(asked) >= halt):
        if event:
            outcome.metrics[event.epoch] = timeless(event.metrics)
    if state := trainer.state_dict():
        outcome.saved = bytes(as_blob(state))
    outcome.weights = trainer.learner.model.state_dict()
    outcome.passes = trainer.passes
    outcome.ending = trainer.ending
    outcome.step = trainer.state.step
    return outcome


def serve_rank(rank: int, size: int, meeting: str, pipe, device: str, backend: str) -> None:
    """One process of a group, which drives each trainer that it is sent."""
    import os
    import pickle
    import traceback
    import warnings
    from datetime import timedelta

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = timedelta(seconds=60)
    torch.distributed.init_process_group(backend, f"file://{meeting}", timeout, size, rank)
    context = DistributedContext(device.format(rank=rank), distributed=True)
    warnings.simplefilter("error", FutureWarning)
    while work := pickle.loads(pipe.recv_bytes()):
        try:
            answer = drive(*work[0], context=context, **work[1])
        except Exception:
            answer = traceback.format_exc()
        pipe.send_bytes(pickle.dumps(answer))


def on_ranks(size, folder, device="cpu", backend="gloo"):
    """For a fixture: yields a function like `drive` that runs on real processes and returns each outcome."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "latebloom.training.fit"])
    meeting = str(folder / "meeting")
    pipes = [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=serve_rank, args=(n, size, meeting, pipes[n][1], device, backend)) for n in range(size)
    ]
    for process in processes:
        process.start()

    def run(*arguments, **options):
        for pipe, _ in pipes:
            pipe.send_bytes(pickle.dumps((arguments, options)))
        outcomes = [pickle.loads(pipe.recv_bytes()) if pipe.poll(120) else "no answer" for pipe, _ in pipes]
        assert not [outcome for outcome in outcomes if isinstance(outcome, str)], outcomes
        return outcomes

    yield run
    for process in processes:
        process.kill()
        process.join(10)
