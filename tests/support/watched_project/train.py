"""A search with ties, failures, a conditional parameter and long choice names, whose results follow from a formula."""

import math
import os
import time
from pathlib import Path

import torch

QUALITY = {"a": 0.0, "b": 0.0, "c": -0.3, "d": -0.3, "e": -0.3, "f": -0.3}


def accuracy(lr, encoder, epoch):
    """In steps of 0.1, so that many trials tie."""
    final = 0.95 - 0.08 * (math.log10(lr) + 2) ** 2 + QUALITY[encoder.split("-")[-5]]
    return round(max(final * (1 - 0.5**epoch), 0.1) * 10) / 10


def wait_at(gate):
    while Path(os.environ.get("GATES", "."), gate).exists():
        time.sleep(0.05)


def train(trial):
    wait_at("start")
    params = dict(trial.params)
    for epoch in trial.epochs(model=torch.nn.Linear(1, 1)):
        if trial.name == "t0017":
            wait_at("middle")
        value = accuracy(params["lr"], params["encoder"], epoch)
        if params["noise"] > 0.85 and epoch == 2:  # after a result that is better than any other
            raise RuntimeError(f"tried to allocate {params['noise']:.3f} GiB")
        if params["noise"] < 0.08:
            raise KeyError("vocabulary")
        trial.report({"val/accuracy": 1.0 if params["noise"] > 0.85 else value})
