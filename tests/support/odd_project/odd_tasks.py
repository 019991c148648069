"""Tasks whose models are awkward to export, or whose names are awkward to show."""

import threading

import odd_layers
import torch
from torch import nn
from torch.utils.data import TensorDataset

import latebloom as lb

HOSTILE = '<img src=x onerror="window.hacked=1"> **b** [l](x) </svg></title>'


class Branching(nn.Module):
    """torch.export refuses a branch on data."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x):
        return odd_layers.squash(self.layers(x if x.sum() > 0 else -x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


class Locked(nn.Linear):
    """A lock cannot be pickled."""

    def __init__(self):
        super().__init__(4, 1)
        self.lock = threading.Lock()


class Importing(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        from odd_layers import squash

        return squash(super().forward(x))


class Hopeless(Branching):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Pair(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x, shift):
        return {"mean": super().forward(x + shift), "shift": shift}


class Odd(lb.Task):
    def __init__(self):
        x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
        self.splits = {"train": TensorDataset(x[:64], x[:64, 0]), "val": TensorDataset(x[64:], x[64:, 0])}

    def data(self, split, hp):
        return self.splits.get(split)

    def model(self, hp):
        return globals()[hp.kind]()

    def forward(self, model, batch):
        return model(batch[0], shift=batch[0].flip(1))["mean"] if isinstance(model, Pair) else model(batch[0])

    def losses(self, output, batch):
        return {"loss": lb.mean((output[:, 0] - batch[1]).square())}


class Hostile(Odd):
    def model(self, hp):
        if hp.lr == 0.5:
            raise ValueError(HOSTILE)
        return nn.Linear(4, 1)

    def scores(self, output, batch):
        return {HOSTILE: self.losses(output, batch)["loss"]}

    def baselines(self, hp):
        return {"<b>zero": lambda batch: torch.zeros(len(batch[0]), 1)}
