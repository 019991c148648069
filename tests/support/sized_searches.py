"""Real searches over sizes, whose metric is a formula with a known optimum, and ladders made of them."""

import math

import torch
from torch import nn

import latebloom as lb
from latebloom.storage.ladder import LadderRecord, Stage, write_ladder
from latebloom.storage.store import Store
from support.searches import search_locally
from support.tasks import Troubled

RATES = [0.002, 0.008, 0.032, 0.128, 0.512]


def best_rate(width):
    return 0.128 / math.sqrt(width)


def best_loss(width):
    return 1 + 2 / width**0.25


class Formula(nn.Module):
    """It has `width` parameters, and its output is the loss."""

    def __init__(self, hp):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hp.width))
        miss = math.log(hp.lr / best_rate(hp.width) / hp.get("shift", 1))
        self.loss = best_loss(hp.width) + 0.02 * miss**2 + 0.01 * (hp.get("shift", 1) > 1)
        self.diverges = hp.lr > hp.get("limit", 1)

    def forward(self, inputs):
        loss = math.nan if self.diverges else self.loss
        return (loss + 0 * self.weight.sum()).expand(len(inputs))


class Sized(Troubled):
    def model(self, hp):
        return Formula(hp)

    def losses(self, output, batch):
        return {"loss": lb.mean(output), "merit": lb.mean(4 - output)}

    def baselines(self, hp):
        return {}


def search_sizes(dir, name="s", params=None, loop=None, search=None, intercept=None, **keys):
    sweep = lb.Sweep(
        name=name,
        task=Sized,
        params={"lr": {"grid": RATES}, "batch_size": 8, **(params or {})},
        loop={"epochs": 2, "steps_per_epoch": 1, "full_train": False, **(loop or {})},
        search={"scheduler": "none", "confirm": None, **(search or {})},
        tracking={"model": False},
        **{"metric": "val/loss", **keys},
    )
    return search_locally(dir, sweep, intercept=intercept)


def search_ladder(dir, widths=(1, 16, 256), target=4096, params=None, **keys):
    """The steps are searched, and the target is not. Each trains on 16 samples."""

    def stage(name, width):
        return Stage(sweep=f"up-{name}", values={"params.width": width}, size=width, data=16)

    steps = [stage(f"step{number}", width) for number, width in enumerate(widths, 1)]
    for step, width in zip(steps, widths, strict=True):
        search_sizes(dir, step.sweep, {"width": width, **(params or {})}, **keys)
    record = LadderRecord(
        name="up", size_unit="parameters", data_unit="samples", steps=steps, target=stage("target", target)
    )
    write_ladder(Store(dir) / "up", record)
    return record
