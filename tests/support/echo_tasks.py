"""Tasks that show what they were given, and that name and say whatever they are told to."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import latebloom as lb

SEEN: list[Any] = []  # `hp.x` as text, for each model that was built in this process


class Echo(lb.Task):
    def __init__(self, given=None, metric="extra", message="", how=None):
        self.given, self.metric, self.message, self.how = given, metric, message, how

    def data(self, split, hp):
        x = torch.linspace(-1, 1, 4)[:, None]
        return TensorDataset(x, 2 * x)

    def model(self, hp):
        model = nn.Linear(1, 1)
        model.seen = repr(getattr(hp, "x", None)), repr(self.given)
        SEEN.append(model.seen[0])
        if self.how == "raise" and hp.lr > 0.05:
            raise OSError(self.message)
        return model

    def losses(self, output, batch):
        return {"loss": lb.mean((output - batch[1]).square()), self.metric: lb.mean(output.abs())}

    def callbacks(self, hp):
        return [_Stopper(self.message)] if self.how == "stop" else []


class _Stopper(lb.Callback):
    def __init__(self, message):
        self.message = message

    def on_epoch_start(self, epoch):
        if epoch == 2:
            raise lb.Stop(self.message, self.message)


class TypedEcho(Echo):
    class Params(lb.Params):
        x: Any = None


class Greedy(Echo):
    """Changes every list that it is given."""

    def __init__(self, given=None):
        super().__init__(list(given or []))
        if given:
            given.append("mine")

    def model(self, hp):
        model = super().model(hp)
        hp.x[0]["sizes"].insert(0, 3)
        return model


class TypedGreedy(Greedy):
    Params = TypedEcho.Params
