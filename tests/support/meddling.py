"""Callbacks that change the model or the optimizer once, in mid-training, and a task for them to work on."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import latebloom as lb
from support.loop_tasks import Blobs, on_rank


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(4, 6).requires_grad_(False)
        self.norm = nn.BatchNorm1d(6)
        self.activation = nn.Tanh()
        self.drop = nn.Dropout(0.2)
        self.middle = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)
        self.temperature = 1.0
        self.squash = torch.tanh
        self.register_buffer("gain", torch.ones(3), persistent=False)

    def forward(self, x):
        hidden = self.drop(self.activation(self.norm(self.first(x))))
        return self.head(self.squash(self.middle(hidden))) * self.gain / self.temperature


class Adapter(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.extra = nn.Linear(base.in_features, base.out_features, bias=False)
        self.scale = 0.5

    def forward(self, x):
        return self.base(x) + self.scale * self.extra(x)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def unfreeze(model, optimizer):
    model.first.requires_grad_(True)
    optimizer.add_param_group({"params": list(model.first.parameters()), "lr": 0.2})


def adapt(model, optimizer):
    model.middle = Adapter(model.middle)
    optimizer.add_param_group({"params": list(model.middle.extra.parameters())})


def prune_for_good(model, optimizer):
    prune.remove(prune.l1_unstructured(model.middle, "weight", 0.5), "weight")


def halve_the_head(model, optimizer):
    def halve(*_):
        model.head.weight.data.mul_(0.5)

    optimizer.register_step_post_hook(halve)


VALUES = {
    "unfreeze": unfreeze,
    "freeze": lambda model, optimizer: model.middle.requires_grad_(False),
    "group options": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.01, momentum=0.5, nesterov=True),
    "fewer in a group": lambda model, optimizer: optimizer.param_groups[0]["params"].pop(0),
    "eval mode": lambda model, optimizer: model.norm.eval(),
    "dropout": lambda model, optimizer: setattr(model.drop, "p", 0.6),
    "momentum": lambda model, optimizer: setattr(model.norm, "momentum", None),
    "temperature": lambda model, optimizer: setattr(model, "temperature", 3.0),
    "unsaved buffer": lambda model, optimizer: model.gain.data.mul_(2),
    "prune": lambda model, optimizer: prune.l1_unstructured(model.middle, "weight", 0.5),
    "prune for good": prune_for_good,
}
MODULES = {
    "activation": lambda model, optimizer: setattr(model, "activation", nn.LeakyReLU(0.3)),
    "adapter": adapt,
    "parametrization": lambda model, optimizer: parametrize.register_parametrization(model.head, "weight", Doubled()),
    "spectral norm": lambda model, optimizer: parametrizations.spectral_norm(model.middle),
    "weight norm": lambda model, optimizer: parametrizations.weight_norm(model.middle),
}
TRAINING_CODE = {
    "gradient hook": lambda model, optimizer: model.head.weight.register_hook(torch.sign),
    "optimizer hook": halve_the_head,
}
MODEL_CODE = {
    "forward hook": lambda model, optimizer: model.middle.register_forward_hook(lambda _, x, output: 3 * output),
    "function": lambda model, optimizer: setattr(model, "squash", torch.sin),
}
CHANGES = VALUES | MODULES | TRAINING_CODE | MODEL_CODE


class Change(lb.Callback):
    def __init__(self, name: str | None, step: int) -> None:
        self.name = name
        self.step = step

    def before_update(self, update):
        if self.name and update.step == self.step:
            CHANGES[self.name](update.model, update.optimizer)


class Changed(Blobs):
    """Three steps an epoch. The change of that name is made at `step`."""

    def __init__(self, name: str | None = None, step: int = 4) -> None:
        super().__init__(train=24)
        self.name = name
        self.step = step

    def model(self, hp):
        return Net()

    def optimizer(self, model, hp):
        return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], hp.lr, momentum=0.9)

    def callbacks(self, hp):
        return [Change(self.name, self.step)]


class Unnormed(Changed):
    """Without BatchNorm and dropout, any number of ranks trains alike."""

    def model(self, hp):
        model = Net()
        model.norm = model.drop = nn.Identity()
        return model


class OnOneRank(Change):
    def before_update(self, update):
        if on_rank(1):
            super().before_update(update)


class Lookup(Blobs):
    """An embedding, some of whose rows come several times in a batch."""

    def __init__(self, sparse: bool) -> None:
        super().__init__(train=24)
        self.sparse = sparse

    def model(self, hp):
        return nn.Sequential(nn.Embedding(5, 4, sparse=self.sparse), nn.Linear(4, 3))

    def forward(self, model, batch):
        return model(batch[1])

    def optimizer(self, model, hp):
        return torch.optim.SGD(model.parameters(), lr=hp.lr, momentum=0.9)
