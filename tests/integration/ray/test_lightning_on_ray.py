"""The callback for Lightning on the ranks of a real TorchTrainer."""

import json
import subprocess
import sys

import pytest

import latebloom as lb
from support.own_code import own_sweep, values, was_resumed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

RATES = [0.1, 0.003, 0.03]

NET = """
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Net(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.curve = []

    def loss(self, x):
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()

    def training_step(self, batches):
        assert self.trainer.world_size == 2
        torch.rand(1 + self.global_rank)  # The ranks' random streams part ways.
        return self.loss(torch.cat(batches))

    def validation_step(self, x):
        self.log("val/loss", self.loss(x), sync_dist=True)

    def on_train_epoch_end(self):
        self.curve.append(self.trainer.callback_metrics["val/loss"].item())

    def train_dataloader(self):
        weighted = WeightedRandomSampler(range(1, 17), 16, generator=torch.Generator().manual_seed(1))
        return [DataLoader(X, 4, shuffle=True), DataLoader(X, 4, sampler=weighted)]

    def val_dataloader(self):
        return DataLoader(X + 1, 8)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]
"""

SEARCHED = """
from latebloom.integrations.lightning import LatebloomCallback


def train(trial):
    callback = LatebloomCallback()
    trainer = L.Trainer(max_epochs=trial.horizon, callbacks=[callback], **QUIET)
    trainer.fit(Net(trial.params.lr), ckpt_path=callback.resume_from)
"""

STRAIGHT = f"""
import json

curves = []
for lr in {RATES}:
    torch.manual_seed(0)
    net = Net(lr)
    trainer = L.Trainer(max_epochs=4, accelerator="cpu", devices=2, strategy="ddp", **QUIET)
    trainer.fit(net)
    curves.append(net.curve)
if trainer.is_global_zero:
    with open("curves.json", "w") as file:
        json.dump(curves, file)
"""


def test_two_workers_pause_like_lightnings_own_two_ranks_run_straight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "straight.py").write_text(NET + STRAIGHT)
    subprocess.run([sys.executable, "straight.py"], check=True, timeout=120)
    straight = dict(zip(RATES, json.loads((tmp_path / "curves.json").read_text()), strict=True))

    (tmp_path / "searched.py").write_text(NET + SEARCHED)
    search = {"scheduler": "promote", "timeout": 60}
    result = lb.search(own_sweep("searched.py:train", {"lr": {"grid": RATES}}, 4, search, resources={"workers": 2}))
    assert was_resumed(result) and result._state.pausing == "checkpoint" and result.best.epochs == 4
    assert not [warning for warning in result.warnings if "edge" not in warning]
    for trial in result.trials:
        assert trial.epochs and values(trial) == straight[trial.params["lr"]][: trial.epochs]
