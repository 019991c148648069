"""Whole ladders in this process, and code whose best settings at every size are known."""

import math
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

import latebloom as lb
from latebloom.ladder.run import run_ladder
from latebloom.results.result import LadderResult
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.worker.task_loading import locate_code
from support.searches import DriverKilled, InlineBackend
from support.tasks import Line


def best_rate(width):
    return 0.64 / width


def best_loss(width, steps):
    return 1 + 20 / (width * steps) ** 0.3


def bowl(trial):
    """With SGD the best rate is thirty times as high, and the loss a little worse."""
    params = trial.params
    is_sgd = params.get("optimizer") == "sgd"
    off = math.log(params["lr"] / best_rate(params["width"]) / (30 if is_sgd else 1))
    loss = best_loss(params["width"], params["steps"]) + 0.05 * off**2 + 0.3 * is_sgd
    loss += 2 * (params.get("dropout", 0.2) - 0.2) ** 2 + 0.01 * params.get("fold", 0)
    return {"val/loss": math.nan if off > 2.5 else loss, "val/score": 1 - loss / 20}


class Wide(Line):
    def model(self, hp):
        if hp.width % 2:
            raise ValueError("the width must be even")
        return nn.Sequential(nn.Linear(4, hp.width), nn.Tanh(), nn.Linear(hp.width, 1))


class NeedsRealWeights(Wide):
    def model(self, hp):
        torch.ones(1).item()
        return super().model(hp)


def bowl_ladder(widths=(16, 32, 64), target=512, params=None, search=None, **keys):
    def step(width):
        return {"width": width, "steps": 10 * width}

    ladder = {"steps": list(map(step, widths)), "target": target and step(target)}
    return lb.Sweep(
        **{"name": "l", "task": bowl, "ladder": ladder, **keys},
        params={"lr": {"loguniform": [1e-4, 1]}, **(params or {})},
        search={"trials": 7, "sampler": "sobol", **(search or {})},
    )


def wide_ladder(widths=(4, 8, 16), target=32, task=Wide, search=None, **keys):
    def step(width):
        return {"width": width, "loop.steps_per_epoch": width // 2}

    return lb.Sweep(
        **{"name": "l", "ladder": {"steps": list(map(step, widths)), "target": step(target)}, **keys},
        task=task,
        params={"lr": {"loguniform": [3e-3, 1]}, "batch_size": 8},
        loop={"epochs": 4},
        search={"trials": 4, "sampler": "sobol", **(search or {})},
    )


def climb(dir, sweep, intercept=None, accept_edits=False, ran=None, signals=None, report=False):
    """The `LadderResult`, or None if the driver was killed. `ran` collects the sweeps that were run."""
    signals = signals or Signals()  # Never entered, they leave pytest's handlers alone.

    def run_sweep(stage, options, sources):
        if ran is not None:
            ran.append(stage)
        reference = replace(locate_code(stage), sources=sources)
        with SearchRun(stage, reference, sources, options, signals) as run:

            def deliver(messages):
                return intercept(run, messages) if intercept else messages

            with closing(InlineBackend(reference, stage.resources, 1, deliver)) as backend:
                run.execute(backend)
            if error := run.finish():
                raise error

    try:
        with nullcontext() if report else mock.patch("latebloom.ladder.report.write_report", return_value=None):
            ladder = run_ladder(sweep, RunOptions(dir=dir, accept_edits=accept_edits, quiet=True), signals, run_sweep)
    except DriverKilled:
        return None
    return LadderResult(ladder, locate_code(sweep))
