"""Small tasks for tests of whole searches. Workers import them from this file."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import latebloom as lb


class Line(lb.Task):
    """Regression on a noisy plane. The validation set has an odd size."""

    def __init__(self, val_size=31):
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(96 + val_size + 20, 4, generator=generator)
        y = x @ torch.tensor([1.0, -2.0, 0.5, 3.0]) + 0.1 * torch.randn(len(x), generator=generator)
        parts = zip(x.split([96, val_size, 20]), y.split([96, val_size, 20]), strict=True)
        self.splits = {name: TensorDataset(*part) for name, part in zip(("train", "val", "test"), parts, strict=True)}

    def data(self, split, hp):
        return self.splits[split]

    def model(self, hp):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(hp.get("dropout", 0.0)), nn.Linear(8, 1))

    def losses(self, output, batch):
        return {"loss": lb.mean((output[:, 0] - batch[1]).square())}

    def baselines(self, hp):
        return {"zero": lambda batch: torch.zeros(len(batch[0]), 1)}


class Trouble(lb.Callback):
    def __init__(self, hp, notes):
        self.hp, self.notes = hp, notes

    def on_fit_start(self, start):
        self.rank, self.trial = start.rank, start.folder.name if start.folder else "tune"

    def on_epoch_start(self, epoch):
        if self.notes:
            with open(Path(self.notes, "epochs.log"), "a") as file:
                file.write(f"{self.trial} {epoch} {self.rank} {os.getpid()} {time.time()}\n")
        time.sleep(self.hp.get("sleep", 0))
        fault = self.hp.get("fault")
        if epoch != self.hp.get("fault_at", 3) or self.rank not in self.hp.get("fault_ranks", [0, 1]):
            return
        if fault == "raise":
            raise ZeroDivisionError("the user's own mistake")
        if fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if fault == "hang":
            time.sleep(3600)
        if fault == "crash" or (fault == "crash_once" and not Path(self.notes, "crashed").exists()):
            Path(self.notes, "crashed").touch()
            os.kill(os.getpid(), 9)

    def before_update(self, update):
        if self.hp.get("fault") == "nan" and update.step == 5 and self.rank in self.hp.get("fault_ranks", [0, 1]):
            next(update.model.parameters()).grad.fill_(float("nan"))


class Troubled(Line):
    """Sleeps and fails as its parameters say, and notes each epoch that it starts in `notes`/epochs.log."""

    def __init__(self, notes=None):
        super().__init__()
        self.notes = notes

    def callbacks(self, hp):
        return [Trouble(hp, self.notes)]


class Digits(lb.Task):
    def __init__(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        whole = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
        self.train, self.val = (TensorDataset(*(t[part] for t in whole)) for part in (slice(301, None), slice(301)))

    def data(self, split, hp):
        return {"train": self.train, "val": self.val}.get(split)

    def model(self, hp):
        return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Dropout(hp.dropout), nn.Linear(32, 10))

    def losses(self, output, batch):
        return {"loss": lb.mean(nn.functional.cross_entropy(output, batch[1], reduction="none"))}


def started_epochs(notes):
    """(trial, epoch, rank, pid, time) for each line of a Troubled task's log."""
    path = Path(notes, "epochs.log")
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [(line[0], int(line[1]), int(line[2]), int(line[3]), float(line[4])) for line in lines if len(line) == 5]


def straight(task, params, metric="val/loss", **loop):
    """The curve of one configuration trained without a pause, as the independent answer."""
    rows = lb.fit(task, params, callbacks=[lb.Statistics()], device="cpu", **loop).history
    return [(row["epoch"], row[metric]) for row in rows]
