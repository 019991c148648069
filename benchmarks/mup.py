"""Does the best learning rate stay put as a model widens, with and without `loop.mup`?

Trains a character MLP and the shipped transformer at three widths, at rates a factor of 2 apart. Finished runs are
kept in a file, so the same command goes on after a break, or only draws again. Delete that file if the code changes.

Usage: python benchmarks/mup.py tinyshakespeare.txt [--seed 1]
"""

import argparse
import hashlib
import json
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from latebloom.trainables.language_model.text_task import TextTask
from latebloom.trainables.transformer import Transformer
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import latebloom as lb

GRID = range(-11, 0)  # Each rate is 2 to one of these powers.
REACH = range(-14, 2)  # The widest model's walk may go this far.
CONTEXT = 8
EMBEDDING = 16
PARAMS = {"window": 32, "batch_size": 16}
LOOP = {
    "epochs": 1,
    "steps_per_epoch": 400,
    "schedule": [{"kind": "linear", "steps": 40}, {"kind": "linear"}],
    "clip_norm": 1.0,
    "eval_batch_size": 64,
    "full_train": False,
}

Losses = dict[int, float]  # validation loss by the rate's exponent; infinite if the run diverged


class Mlp(nn.Module):
    """Predicts each character from the `CONTEXT` before it."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, EMBEDDING)
        self.layers = nn.Sequential(
            nn.Linear(CONTEXT * EMBEDDING, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, vocabulary),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        contexts = F.pad(tokens, (CONTEXT - 1, 0)).unfold(1, CONTEXT, 1)  # (batch, time, CONTEXT)
        return self.layers(self.embedding(contexts).flatten(2))


class CharacterMlp(TextTask):
    def model(self, hp: lb.Params) -> Mlp:
        return Mlp(len(self.vocabulary), hp.width)


TASKS = {"transformer": Transformer, "MLP": CharacterMlp}
BASE_WIDTHS = {"transformer": 16, "MLP": 32}


class Curve(NamedTuple):
    model: str
    width: int
    mup: bool


def curves(model: str, mup: bool, widening: int) -> list[Curve]:
    """The base, middle and widest. At the base width muP changes nothing, so that curve serves both."""
    base = BASE_WIDTHS[model]
    middle = base * round(widening**0.5)
    return [Curve(model, base, False), Curve(model, middle, mup), Curve(model, base * widening, mup)]


@cache
def task_for(model: str, text: Path) -> lb.Task:
    return TASKS[model](text)


@dataclass(frozen=True)
class Runs:
    text: Path
    seed: int
    file: Path

    def get(self, curve: Curve, exponent: int) -> dict:
        """That run's line of the file. It is trained first if it is not there."""
        params = PARAMS | {"width": curve.width, "lr": 2.0**exponent}
        loop = LOOP | {"seed": self.seed, "mup": {"width": BASE_WIDTHS[curve.model]} if curve.mup else None}
        digest = hashlib.sha256(self.text.read_bytes()).hexdigest()
        settings = {"model": curve.model, "text": digest, "params": params, "loop": loop}
        for run in map(json.loads, self.file.read_text().splitlines()):
            if run["settings"] == settings:
                return run
        started = time.process_time()
        result = lb.fit(task_for(curve.model, self.text), params, callbacks=[], device="cpu", **loop)
        if result.reason not in ("max_epochs", "diverged"):
            raise RuntimeError(f"{curve} ended as {result.reason}: {result.detail}")
        loss = math.inf if result.reason == "diverged" else result.metrics["val/loss"]
        run = {"settings": settings, "loss": loss, "cpu_seconds": time.process_time() - started}
        with self.file.open("a") as file:
            file.write(json.dumps(run) + "\n")
        return run

    def loss(self, curve: Curve, exponent: int) -> float:
        return self.get(curve, exponent)["loss"]

    def grid(self, curve: Curve) -> Losses:
        return {exponent: self.loss(curve, exponent) for exponent in GRID}

    def around_best(self, curve: Curve, start: int, reused: int) -> Losses:
        losses = walk(lambda exponent: self.loss(curve, exponent), start)
        return losses | {reused: self.loss(curve, reused)}


def best(losses: Losses) -> int:
    return min(losses, key=losses.__getitem__)


def walk(loss_at: Callable[[int], float], start: int) -> Losses:
    """Try the neighbours of the best rate so far, until it has two on each side or `REACH` ends."""
    losses = {start: loss_at(start)}
    while True:
        nearby = [best(losses) + offset for offset in (-1, 1, -2, 2)]
        untried = [exponent for exponent in nearby if exponent in REACH and exponent not in losses]
        if not untried:
            return losses
        losses[untried[0]] = loss_at(untried[0])


def measure(runs: Runs, panels: list[list[Curve]], processes: int) -> dict[Curve, Losses]:
    narrower = list(dict.fromkeys(curve for panel in panels for curve in panel[:-1]))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, spawn, torch.set_num_threads, (1,)) as pool:
        found = dict(zip(narrower, pool.map(runs.grid, narrower), strict=True))
        walks = {
            widest: pool.submit(runs.around_best, widest, start=best(found[middle]), reused=best(found[base]))
            for base, middle, widest in panels
        }
        return found | {curve: future.result() for curve, future in walks.items()}


def title(panel: list[Curve]) -> str:
    return f"{panel[-1].model}, {'with' if panel[-1].mup else 'without'} muP"


def report(panel: list[Curve], found: dict[Curve, Losses]) -> None:
    reused = best(found[panel[0]])
    print(f"\n{title(panel)}\n  width  best rate  at an edge  its loss  at the base's rate  lost")
    for curve in panel:
        losses = found[curve]
        exponent = best(losses)
        edge = "yes" if exponent in (min(losses), max(losses)) else "no"
        print(
            f"  {curve.width:5}  {f'2^{exponent}':>9}  {edge:>10}  {losses[exponent]:8.4f}  {losses[reused]:18.4f}"
            f"  {losses[reused] / losses[exponent] - 1:.1%}"
        )
    print(
        f"  The base's and the widest's best rates differ by a factor of {2 ** abs(reused - best(found[panel[-1]]))}."
    )


def draw(panels: list[list[Curve]], found: dict[Curve, Losses], path: Path) -> None:
    rows = len(panels) // 2
    figure = Figure(figsize=(9, 3.3 * rows), layout="constrained")
    grid = figure.subplots(rows, 2, sharex=True, sharey="row", squeeze=False)
    for axes, panel in zip(grid.flat, panels, strict=True):
        axes.axvline(2.0 ** best(found[panel[0]]), color="grey", linestyle=":", label="the base's best rate")
        for curve, color in zip(panel, ("#e69f00", "#009e73", "#0050a0"), strict=True):
            losses = found[curve]
            exponents = range(min(losses), max(losses) + 1)
            rates = [2.0**exponent for exponent in exponents]
            values = [losses.get(exponent, math.nan) for exponent in exponents]
            axes.plot(rates, values, ".-", color=color, label=f"width {curve.width}")
            axes.plot(2.0 ** best(losses), min(losses.values()), "*", color=color, markersize=13)
        # Runs that blew up would flatten the rest.
        bests = [min(losses.values()) for curve, losses in found.items() if curve.model == panel[0].model]
        axes.set_ylim(0.98 * min(bests), 1.25 * max(bests))
        axes.set_xscale("log", base=2)
        axes.set(title=title(panel), xlabel="learning rate", ylabel="validation loss (nats)")
        axes.label_outer()
        axes.grid(alpha=0.2)
    for axes in grid[:, 1]:
        axes.legend(fontsize="small", loc="lower left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--widening", type=int, choices=(4, 8, 16), default=16, help="the widest over the base width")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--runs", type=Path, default=Path("runs/mup.jsonl"), help="where finished runs are kept")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/mup.png"))
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file.")
    args.runs.parent.mkdir(parents=True, exist_ok=True)
    args.runs.touch()
    runs = Runs(args.text, args.seed, args.runs)
    panels = [curves(model, mup, args.widening) for model in args.models for mup in (False, True)]
    found = measure(runs, panels, args.processes)
    for panel in panels:
        report(panel, found)
    draw(panels, found, args.plot)
    seconds = [runs.get(curve, exponent)["cpu_seconds"] for curve, losses in found.items() for exponent in losses]
    print(f"\n{len(seconds)} runs on seed {args.seed} took {sum(seconds) / 60:.1f} CPU-minutes. Drew {args.plot}.")


if __name__ == "__main__":
    main()
