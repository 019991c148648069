"""The task behind the frozen samples. Its text is in their records, so it must not change."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import latebloom as lb


class Network(nn.Module):
    """Keeps `hp`, so that an exported copy embeds its class."""

    def __init__(self, hp):
        super().__init__()
        self.hp = hp
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x):
        return self.layers(x) * self.hp.gain


class EpochCount(lb.Callback):
    """Has state in checkpoints, and stalls where STALL_AT says so that the run can be interrupted there."""

    def __init__(self, hp):
        self.hp = hp
        self.epochs = 0

    def on_fit_start(self, start):
        self.trial = start.folder.name if start.folder else str(self.hp.lr)

    def on_epoch_start(self, epoch):
        if os.environ.get("STALL_AT") == f"{self.trial}/{epoch}":
            Path(__file__).with_name("stalled").touch()
            time.sleep(8)

    def on_evaluation(self, evaluation):
        self.epochs += 1
        assert self.epochs == evaluation.epoch

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Untyped(lb.Task):
    def data(self, split, hp):
        generator = torch.Generator().manual_seed(len(split))
        x = torch.randn(24, 3, generator=generator)
        return TensorDataset(x, x @ torch.tensor([1.0, -2.0, 0.5]))

    def model(self, hp):
        return Network(hp)

    def losses(self, output, batch):
        return {"loss": lb.mean((output[:, 0] - batch[1]).square())}

    def scores(self, output, batch):
        return {**self.losses(output, batch), "noise": lb.mean(torch.rand(len(output)))}

    def callbacks(self, hp):
        return [EpochCount(hp)]


class Typed(Untyped):
    class Params(lb.Params):
        gain: float = 1.0
