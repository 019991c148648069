"""`lb.fit` with small batches, against a hand-written loop and Lightning; and the fixed costs of a trial.

    python benchmarks/fit_overhead.py [--rounds 9] [--epochs 10] [--batch-size 32]

All train the same network on scikit-learn's digits with fused AdamW on one thread. After every epoch each one
has the running training loss, and loss and accuracy on the validation and training sets; each keeps the best
weights in memory and writes nothing. Rounds are interleaved and timed in CPU seconds, and a ratio is taken
within its round. Needs the `bench` extra.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import latebloom as lb
from latebloom.config.loop_settings import Goal, LoopSettings
from latebloom.storage.store import Store
from latebloom.training.checkpoints import Checkpointer
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer

LR = 3e-3
DECAY = 1e-2
_x, _y = load_digits(return_X_y=True)
_x = torch.tensor(_x / 16, dtype=torch.float32)
_y = torch.tensor(_y)
SPLITS = {"train": TensorDataset(_x[301:], _y[301:]), "val": TensorDataset(_x[:301], _y[:301])}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=DECAY, fused=True)


class Digits(lb.Task):
    def data(self, split, hp):
        return SPLITS.get(split)

    def model(self, hp):
        return network()

    def losses(self, output, batch):
        return {"loss": lb.mean(F.cross_entropy(output, batch[1], reduction="none"))}

    def scores(self, output, batch):
        return {**self.losses(output, batch), "accuracy": lb.mean(output.argmax(1) == batch[1])}


class OwnOptimizer(Digits):
    """The loop steps its default optimizer through torch's functional AdamW. This one goes through `step`."""

    def optimizer(self, model, hp):
        return adamw(model)


def with_latebloom(epochs: int, batch_size: int, task: type[lb.Task] = Digits) -> float:
    params = {"lr": LR, "weight_decay": DECAY, "batch_size": batch_size}
    return lb.fit(task(), params, epochs=epochs, callbacks=[lb.Statistics()], device="cpu").metrics["val/accuracy"]


def sliced(split: str, batch_size: int, shuffle: bool):
    x, y = SPLITS[split].tensors
    if shuffle:
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(batch_size))
    return zip(x.split(batch_size), y.split(batch_size), strict=True)


def loaded(split: str, batch_size: int, shuffle: bool):
    return DataLoader(SPLITS[split], batch_size, shuffle)


def by_hand(epochs: int, batch_size: int, batches: Callable) -> float:
    model = network()
    history = []
    best = {"val/loss": float("inf")}
    optimizer = adamw(model)
    for _ in range(epochs):
        model.train()
        running = 0.0
        for x, y in batches("train", batch_size, True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            running += loss.item() * len(y)
        row = {"train/loss": running / len(SPLITS["train"])}
        model.eval()
        with torch.no_grad():
            for split, data in SPLITS.items():
                total = right = 0.0
                for x, y in batches(split, batch_size, False):
                    output = model(x)
                    total += F.cross_entropy(output, y, reduction="sum").item()
                    right += (output.argmax(1) == y).sum().item()
                phase = "full_train" if split == "train" else split
                row |= {f"{phase}/loss": total / len(data), f"{phase}/accuracy": right / len(data)}
        history.append(row)
        if row["val/loss"] < best["val/loss"]:
            best = {**row, "weights": copy.deepcopy(model.state_dict())}
    return history[-1]["val/accuracy"]


class Lit(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()
        self.best = {"val/loss": float("inf")}

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[1]))
        return loss

    def validation_step(self, batch, index, dataloader_idx):
        output = self.network(batch[0])
        y = batch[1]
        phase = ("val", "full_train")[dataloader_idx]
        self.log(f"{phase}/loss", F.cross_entropy(output, y), batch_size=len(y), add_dataloader_idx=False)
        self.log(
            f"{phase}/accuracy", (output.argmax(1) == y).float().mean(), batch_size=len(y), add_dataloader_idx=False
        )

    def on_validation_end(self):
        if (loss := self.trainer.callback_metrics["val/loss"].item()) < self.best["val/loss"]:
            self.best = {"val/loss": loss, "weights": copy.deepcopy(self.state_dict())}

    def configure_optimizers(self):
        return adamw(self.network)


def with_lightning(epochs: int, batch_size: int) -> float:
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(Lit(), loaded("train", batch_size, True), [loaded(s, batch_size, False) for s in ("val", "train")])
    return trainer.callback_metrics["val/accuracy"].item()


RUNNERS: dict[str, Callable[[int, int], float]] = {
    "lb.fit": with_latebloom,
    "lb.fit, with the task's own optimizer": lambda epochs, batch_size: with_latebloom(
        epochs, batch_size, OwnOptimizer
    ),
    "by hand, slicing tensors": lambda epochs, batch_size: by_hand(epochs, batch_size, sliced),
    "by hand, with a DataLoader": lambda epochs, batch_size: by_hand(epochs, batch_size, loaded),
    "Lightning": with_lightning,
}


def spread(values: list[float], scale: float = 1) -> str:
    low, middle, high = (scale * value for value in statistics.quantiles(values, method="inclusive"))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def compare(rounds: int, epochs: int, batch_size: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in RUNNERS}
    accuracy = {}
    for run in RUNNERS.values():
        run(1, batch_size)
    for round_number in range(rounds):
        names = list(RUNNERS) if round_number % 2 else reversed(RUNNERS)
        for name in names:
            torch.manual_seed(round_number)
            began = time.process_time()
            accuracy[name] = RUNNERS[name](epochs, batch_size)
            seconds[name].append(time.process_time() - began)
    print(f"Batches of {batch_size}, {epochs} epochs, {rounds} rounds; median (quartiles).\n")
    print("| loop | CPU ms per epoch | lb.fit / this | this / lb.fit | val/accuracy |\n|---|---|---|---|---|")
    for name, own in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(seconds["lb.fit"], own, strict=True)]
        cells = spread(own, 1000 / epochs), spread(ratios), spread([1 / ratio for ratio in ratios])
        print(f"| {name} | {' | '.join(cells)} | {accuracy[name]:.3f} |")


def fixed_costs(rounds: int) -> None:
    """What a search pays each time that it starts, pauses or resumes a trial."""
    task = Digits()
    seconds = {}
    settings = LoopSettings(epochs=8, steps_per_epoch=1, max_batches={"val": 1, "full_train": 1})

    def timed(name: str, work: Callable, *arguments):
        began = time.process_time()
        result = work(*arguments)
        seconds.setdefault(name, []).append(time.process_time() - began)
        return result

    def build() -> Trainer:
        return Trainer(Learner(task, {}, settings, DistributedContext()), Goal())

    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            trainer = timed("build the model, optimizer and loop", build)
            list(trainer.run(1))
            timed("one step and an evaluation of one batch a split", list, trainer.run(2))
            timed("copy the whole state", trainer.state_dict)
            checkpointer = Checkpointer(trainer, Store(folder), {}, lambda written: None)
            timed(
                "copy it and write a checkpoint",
                lambda checkpointer: (checkpointer.save(), checkpointer.flush()),
                checkpointer,
            )
            checkpointer = Checkpointer(build(), Store(folder), {}, lambda written: None)
            assert not timed("read and load a checkpoint", checkpointer.restore, ["epoch_2"])
    print("\n| fixed cost | CPU ms |\n|---|---|")
    for name, values in seconds.items():
        print(f"| {name} | {spread(values, 1000)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    compare(options.rounds, options.epochs, options.batch_size)
    fixed_costs(5 * options.rounds)
