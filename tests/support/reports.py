"""Sweeps that exist only in memory, and reading their report's charts."""

import math
import random
import re
from xml.etree import ElementTree

import latebloom as lb
from latebloom.storage.events import Evaluated, SweepClosed, SweepOpened, TrialEnded, TrialPaused, TrialSampled
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store

PARAMS = {"lr": {"loguniform": [1e-4, 1]}, "noise": {"uniform": [0, 1]}, "shape": {"choice": [[1], [1, 2], None]}}


def invented(folder, trials, epochs, value, params=PARAMS, metrics=("val/loss", "full_train/loss"), mode="min"):
    """A sweep in memory in which a trial's metrics are `value(point, epoch)`. Each pauses at epoch 2."""
    sweep = lb.Sweep(name="s", task="t.py:T", metric=metrics[0], mode=mode, params=params, loop={"epochs": epochs})
    state = SweepState(Store(folder))
    draw = random.Random(0)
    add(state, SweepOpened, id="x", sweep=sweep.recorded(), task={}, environment={"arguments": ["sweep.yaml"]})
    for number in range(trials):
        name = f"t{number:04d}"
        point = sweep.space.point(lambda dimension: dimension.distribution.at(draw.random()))
        add(state, TrialSampled, trial=name, point=point, origin="sampler", rerun_of=None, **sweep.configuration(point))
        for epoch in range(1, epochs + 1):
            values = dict.fromkeys(metrics, value(point, epoch))
            add(state, Evaluated, trial=name, epoch=epoch, step=epoch, samples=epoch, seconds=0.1, metrics=values)
            if epoch == 2:
                add(state, TrialPaused, trial=name, detail="")
        add(state, TrialEnded, trial=name, reason="max_epochs", detail="it reached the horizon.")
    add(state, SweepClosed, status="finished", detail="", findings=None, paused={})
    return state


def add(state, kind, **fields):
    state.apply(kind(time=state.updated + 1, **fields))


def bowl(point, epoch):
    return (math.log10(point["params.lr"]) + 2) ** 2 + 1 / epoch


def in_turn(*values):
    """A metric that takes these values, evaluation after evaluation."""
    remaining = iter(values)
    return lambda *_: next(remaining)


def charts(page, section=None):
    if section:
        page = page.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return [ElementTree.fromstring(svg) for svg in re.findall(r'<svg class="chart".*?</svg>', page, re.DOTALL)]


def coordinates(path):
    numbers = [float(number) for number in re.findall(r"-?[\d.]+", path.attrib["d"])]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def lines(chart, role):
    """Each line's tooltip and points, in the order of drawing."""
    marks = chart.findall(f".//g[@class='{role}']/g")
    return [(mark.findtext("title"), coordinates(mark.find("path"))) for mark in marks]


def dots(chart, role):
    """Each dot's centre by its tooltip. Matplotlib either refers to a shared circle or writes one out."""
    centres = {}
    for mark in chart.findall(f".//g[@class='{role}']//g[title]"):
        if (use := mark.find("use")) is not None:
            centre = (float(use.attrib["x"]), float(use.attrib["y"]))
        else:
            xs, ys = zip(*coordinates(mark.find("path")), strict=True)
            centre = ((min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2)
        centres[mark.findtext("title")] = centre
    return centres


def plot_area(chart):
    """Its top and bottom, counted downwards."""
    area = chart.find(".//clipPath/rect").attrib
    return float(area["y"]), float(area["y"]) + float(area["height"])


def texts(chart):
    return [text.text for text in chart.iter("text")]
