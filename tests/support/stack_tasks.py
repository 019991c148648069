"""Small tasks of the kinds that a stack must take, or must refuse."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import latebloom as lb
from latebloom.worker.protocol import LanesWaiting
from support.searches import search_locally


class Blobs(lb.Task):
    """Three classes, some labels missing, and a last batch that is short."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(110, 6, generator=generator)
        y = (x @ torch.randn(6, 3, generator=generator)).argmax(1)
        known = torch.rand(110, generator=generator) > 0.3
        self.sets = {
            "train": TensorDataset(x[:75], y[:75], known[:75]),
            "val": TensorDataset(x[75:], y[75:], known[75:]),
        }

    def data(self, split, hp):
        return self.sets.get(split)

    def model(self, hp):
        width = hp.get("width", 8)
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))

    def losses(self, output, batch):
        fit = lb.mean(F.cross_entropy(output, batch[1], reduction="none"), batch[2])
        return {"fit": fit, "size": lb.mean(output.square())}

    def loss_weights(self, hp):
        return {"size": hp.get("penalty", 0.01)}

    def scores(self, output, batch):
        return {
            "loss": self.losses(output, batch)["fit"],
            "accuracy": lb.metrics.accuracy(output, batch[1]),
            "rmse": lb.metrics.rmse(output[:, 0], batch[0][:, 0]),
        }


class OwnAdam(Blobs):
    def optimizer(self, model, hp):
        groups = [
            {"params": [each for each in model.parameters() if each.ndim > 1]},
            {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0, "lr": 2 * hp.lr},
        ]
        return torch.optim.Adam(groups, hp.lr, (hp.get("beta", 0.9), 0.99), 1e-6, hp.weight_decay)

    def scheduler(self, optimizer, hp, steps):
        return torch.optim.lr_scheduler.OneCycleLR(
            optimizer, hp.lr, total_steps=steps, max_momentum=hp.get("beta", 0.9)
        )


class Sgd(Blobs):
    def optimizer(self, model, hp):
        nesterov = hp.get("nesterov", False) and hp.momentum > 0
        return torch.optim.SGD(
            model.parameters(), hp.lr, hp.momentum, 0 if nesterov else 0.1, hp.weight_decay, nesterov
        )


class Normed(Blobs):
    def model(self, hp):
        model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ELU(), nn.Linear(8, 3))
        model[3].bias.requires_grad = False
        model.unused = nn.Parameter(torch.ones(2))
        return model


class BiasBeforeNorm(Blobs):
    def model(self, hp):
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ELU(), nn.Linear(8, 3))


class Renormed(Blobs):
    """Validation looks up, and so shortens, rows that training never does."""

    def model(self, hp):
        return nn.ModuleList([nn.Embedding(2, 6, max_norm=0.5), nn.Linear(6, 3)])

    def forward(self, model, batch):
        return model[1](batch[0] + model[0](torch.full_like(batch[1], not model.training)))


class Listed(Blobs):
    """Samples that are loaded one by one, with noise, and folds."""

    def data(self, split, hp):
        return Noisy(self.sets[split], hp.get("fold", 0)) if split in self.sets else None


class Noisy:
    def __init__(self, samples, fold):
        self.samples = samples
        self.fold = fold

    def __len__(self):
        return len(self.samples) - 3 * self.fold

    def __getitem__(self, index):
        x, y, known = self.samples[index]
        return x + 0.1 * torch.randn(6), y, known


class Scaled(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.hp = hp
        self.layer = nn.Linear(6, 3)

    def forward(self, x):
        return self.layer(x) * self.hp.gain


class ReadsHp(Blobs):
    """A tensor can stand for `gain`, but not for `smoothing`."""

    def model(self, hp):
        return Scaled(hp)

    def losses(self, output, batch):
        each = F.cross_entropy(output, batch[1], reduction="none", label_smoothing=self.hp["smoothing"])
        return {"fit": lb.mean(each), "size": lb.mean(output.square())}


class SmoothsWide(Blobs):
    def losses(self, output, batch):
        smoothing = self.hp.smoothing if self.hp.width > 4 else 0.0
        each = F.cross_entropy(output, batch[1], reduction="none", label_smoothing=smoothing)
        return {"fit": lb.mean(each), "size": lb.mean(output.square())}


class Settings:
    gain = 1.0


class KeepsState(Blobs):
    """On itself, in a dict that it holds, and in a class."""

    def __init__(self):
        super().__init__()
        self.options = {}

    def model(self, hp):
        self.shift = hp.shift
        self.options["power"] = hp.power
        Settings.gain = hp.gain
        return super().model(hp)

    def forward(self, model, batch):
        return model(batch[0] + self.shift) * Settings.gain ** self.options["power"]


class SharesAList(Blobs):
    def __init__(self):
        super().__init__()
        self.shifts = [0.0]

    def model(self, hp):
        self.shifts[0] = hp.shift
        return super().model(hp)

    def forward(self, model, batch):
        return model(batch[0] + self.shifts[0])


class Centred(nn.Linear):
    """Follows its inputs' mean, in a frozen parameter or in a buffer that it replaces."""

    def __init__(self, replaces):
        super().__init__(6, 3)
        self.replaces = replaces
        self.register_buffer("mask", torch.ones(1).expand(6), persistent=False)
        if replaces:
            self.register_buffer("centre", torch.zeros(6))
        else:
            self.centre = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, x):
        if self.training and self.replaces:
            self.centre = 0.7 * self.centre + 0.3 * x.mean(0)
        elif self.training:
            self.centre.mul_(0.7).add_(0.3 * x.mean(0))
        return super().forward((x - self.centre) * self.mask)


class Centring(Blobs):
    def model(self, hp):
        return Centred(hp.replaces)


class Dropping(Blobs):
    def model(self, hp):
        return nn.Sequential(nn.Linear(6, 32), nn.Dropout(hp.dropout), nn.Linear(32, 3))

    def forward(self, model, batch):
        return model(F.dropout(batch[0], 0.1, model.training))


class Recurrent(Blobs):
    def model(self, hp):
        return nn.ModuleList([nn.LSTM(6, 4), nn.Linear(4, 3)])

    def forward(self, model, batch):
        return model[1](model[0](batch[0][None])[0][0])


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(self.calls / 10, 1)


class Awkward(Blobs):
    """Each `kind` is something that a stack would get wrong."""

    def model(self, hp):
        model = Counting(6, 3) if hp.kind == "counts" else nn.Linear(6, 3)
        if hp.kind == "gradient hook":
            model.weight.register_hook(lambda gradient: -gradient)
        return model

    def forward(self, model, batch):
        output = model(batch[0])
        if self.hp.kind == "numpy" and model.training:
            return output * np.random.uniform(0.5, 1.5)
        if self.hp.kind == "branches" and output.sum() > 0:
            return output / 2
        return output

    def optimizer(self, model, hp):
        return (torch.optim.RMSprop if hp.kind == "rmsprop" else torch.optim.AdamW)(model.parameters(), hp.lr)


class Thaw(lb.Callback):
    """Freezes a layer after the first epoch, and halves the rate after each."""

    def on_fit_start(self, start):
        self.model = start.model
        self.optimizer = start.optimizer

    def on_epoch_end(self, epoch):
        self.model[0].requires_grad_(False)
        self.optimizer.param_groups[0]["lr"] *= 0.5 + min(float(self.model[2].weight.grad.norm()), 0.4)


class Meddled(Blobs):
    def callbacks(self, hp):
        return [Thaw()]


class Change(lb.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_fit_start(self, start):
        self.model = start.model
        self.optimizer = start.optimizer

    def on_epoch_end(self, epoch):
        if self.kind == "resets":
            self.optimizer.state.clear()
        if self.kind == "resets a layer":
            self.optimizer.state.pop(self.model[0].bias)
        self.model.uses_both = self.kind == "adds a head"


class Changing(Blobs):
    def model(self, hp):
        model = nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 3)])
        model.uses_both = False
        return model

    def forward(self, model, batch):
        return model[0](batch[0]) + (model[1](batch[0]) if model.uses_both else 0)

    def callbacks(self, hp):
        return [Change(hp.kind)]


class Fault(lb.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_fit_start(self, start):
        self.model = start.model

    def on_epoch_start(self, epoch):
        if epoch == 2 and self.kind == "nan":
            self.model[0].weight.data[0, 0] = float("nan")
        if epoch == 3 and self.kind == "raise":
            raise ZeroDivisionError("the user's own mistake")


class Faulty(Blobs):
    def callbacks(self, hp):
        if hp.get("fault") == "skip":
            raise lb.Skip("impossible")
        return [Fault(hp.get("fault"))]


def stack_sweep(task=Blobs, params=None, loop=None, stack=8, search=None, **keys):
    return lb.Sweep(
        name="s",
        task=task,
        params={"lr": {"loguniform": [3e-3, 5e-2]}, "batch_size": 8, **(params or {})},
        loop={"epochs": 3, **(loop or {})},
        search={"trials": 6, "scheduler": "none", "stack": stack, **(search or {})},
        **keys,
    )


def search_stacked(dir, sweep, workers=1, intercept=None):
    """The run, with `stacked`: the share of its steps that were taken in stacks, and `mean_size`: of those."""
    counts = [0, 0]

    def note(run, messages):
        for message in messages:
            if isinstance(message, LanesWaiting):
                counts[:] = message.member_steps, message.stack_steps
        return intercept(run, messages) if intercept else messages

    run = search_locally(dir, sweep, workers, note)
    steps = sum(trial.evaluations[-1].step for trial in run.state.trials.values() if trial.evaluations)
    run.stacked = counts[0] / max(steps, 1)
    run.mean_size = counts[0] / max(counts[1], 1)
    return run


def assert_as_alone(run, task, trials=None, tolerance=1e-4):
    assert run.error is None
    assert_curves_as_alone(run.state, task, trials, tolerance)


def assert_curves_as_alone(state, task, trials=None, tolerance=1e-4):
    for trial in trials or state.trials.values():
        loop = {**trial.loop, "epochs": state.sweep["loop"]["epochs"]}
        rows = lb.fit(task(), trial.given_params, callbacks=[lb.Statistics()], device="cpu", **loop).history
        by_epoch = {row["epoch"]: row for row in rows}
        assert trial.evaluations
        for evaluation in trial.evaluations:
            found = {name: value for name, value in trial.all_metrics(evaluation).items() if "second" not in name}
            assert found == pytest.approx({name: by_epoch[evaluation.epoch][name] for name in found}, abs=tolerance)
            assert evaluation.step == by_epoch[evaluation.epoch]["step"]
