"""A transfer law against its runs: for each parameter, the loss against it, and its optimum against size."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from latebloom.errors import InputError
from latebloom.scaling.transfer_cells import Cell
from latebloom.scaling.transfer_fit import STILL, Fit, line_of
from latebloom.scaling.transfer_results import Prediction

_MAX_POINTS = 16  # of one curve
_TICKS = ((2.5, (1,)), (1.5, (1, 3)), (0.8, (1, 2, 5)), (0, (1, 1.5, 2, 3, 5, 7)))  # by the decades in view
_TARGET = "crimson"
_OPTIMUM: dict[str, Any] = {"markersize": 6.5, "markeredgecolor": "black", "markeredgewidth": 0.7, "zorder": 4}


def save(path: str | os.PathLike[str], fit: Fit, predictions: Sequence[Prediction]) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell the format of the plot {path}. End its name in .png, .svg or .pdf.")
    try:
        draw(fit, predictions).savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"cannot write the plot {path}: {error.strerror}. Choose another place.") from None


def draw(fit: Fit, predictions: Sequence[Prediction]) -> Figure:
    # Cells are told apart by size, or by data where size is constant.
    leading = int(np.ptp(fit.places[:, 0]) < STILL <= np.ptp(fit.places[:, 1]))
    levels = np.exp(fit.places[:, leading])
    shades = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))
    scale = ScalarMappable(LogNorm(levels.min() / 1.001, levels.max() * 1.001), shades)
    colours = scale.to_rgba(levels)
    figure = Figure(figsize=(10, 0.7 + 3.3 * len(fit.axes)), layout="constrained")
    panels = figure.subplots(len(fit.axes), 2, squeeze=False)
    for index, (losses, trend) in enumerate(panels):
        _draw_losses(losses, fit, index, colours, predictions)
        _draw_trend(trend, fit, index, colours, predictions, leading)

    distinct = np.unique(levels)
    named = distinct[np.linspace(0, len(distinct) - 1, min(len(distinct), 6)).round().astype(int)]
    name = _text(fit.runs.columns[leading])
    handles: list[Any] = [
        Line2D([], [], color=tuple(scale.to_rgba(each)), label=f"{name} {each:.3g}") for each in named
    ]
    handles.append(Line2D([], [], marker="o", color="white", label="a cell's optimum", **_OPTIMUM))
    if not all(cell.is_finished.all() for cell in fit.cells):
        handles.append(Line2D([], [], marker="x", linestyle="", color="grey", label="diverged or stopped"))
    if fit.optima.is_bound[:, fit.optima.has_effect].any():
        handles.append(Line2D([], [], marker="^", color="white", label="at an edge: a bound", **_OPTIMUM))
    if not all(fit.withheld):
        handles.append(Patch(color="grey", alpha=0.3, label="law, 95% interval"))
    if any(each.value is not None for prediction in predictions for each in prediction.params.values()):
        handles.append(Line2D([], [], marker="D", color=_TARGET, label="predicted, 95% interval"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def _draw_losses(panel: Axes, fit: Fit, index: int, colours: np.ndarray, predictions: Sequence[Prediction]) -> None:
    axis = fit.axes[index]
    profiles = [_profile(cell, index) for cell in fit.cells]
    heights = np.concatenate([excess[np.isfinite(excess)] for _, excess in profiles])
    top = 1.15 * min(heights.max(), 2.5 * np.quantile(heights, 0.75)) or 1.15 * heights.max() or 1.0
    for row, ((values, excess), colour) in enumerate(zip(profiles, colours, strict=True)):
        panel.plot(values, excess, ".-", color=colour, linewidth=1, markersize=4)
        failed = values[np.isnan(excess)]
        panel.plot(failed, np.full(len(failed), top * (0.97 - 0.06 * row / len(colours))), "x", color=colour)
        optimum = fit.cell_optimum(row).params[axis.name]
        marker = {"low": "<", "high": ">"}.get(optimum.edge or "", "o") if fit.optima.is_bound[row, index] else "o"
        panel.plot(optimum.value, -0.05 * top, marker, color=colour, **_OPTIMUM)
    for prediction in predictions:
        estimate = prediction.params[axis.name]
        if estimate.value is not None and estimate.low is not None and estimate.high is not None:
            panel.axvspan(estimate.low, estimate.high, color=_TARGET, alpha=0.12 / len(predictions), linewidth=0)
            panel.axvline(estimate.value, color=_TARGET, linewidth=1.2)
    loss = _text(fit.runs.columns[2])
    panel.set(
        xscale="linear" if axis.is_linear else "log",
        xlabel=_text(axis.name),
        ylim=(-0.1 * top, top),
        ylabel=f"{loss} {'below' if fit.runs.is_maximised else 'above'} its cell's best",
    )
    if len(fit.axes) > 1:
        panel.set_title(f"The best run at each {_text(axis.name)}", fontsize="medium")
    _plain_ticks(panel)


def _profile(cell: Cell, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The best run at each value of the parameter, or in each of some bins of many values. NaN where none finished."""
    positions = cell.positions[:, index]
    distinct, group = np.unique(positions, return_inverse=True)
    if len(distinct) > _MAX_POINTS:
        bins = _MAX_POINTS if cell.varies.sum() == 1 else min(_MAX_POINTS, round(1.5 * len(distinct) ** 0.5))
        group = np.digitize(positions, np.linspace(distinct[0], distinct[-1], bins + 1)[1:-1])
    excess = np.where(cell.is_finished, cell.excess, np.nan)
    order = np.lexsort([excess, group])
    best = order[np.unique(group[order], return_index=True)[1]]
    return cell.values[best, index], excess[best]


def _draw_trend(
    panel: Axes, fit: Fit, index: int, colours: np.ndarray, predictions: Sequence[Prediction], leading: int
) -> None:
    axis, trend, law = fit.axes[index], fit.trends[index], fit.law(index)
    shown = [each for each in predictions if each.params[axis.name].value is not None]
    targets = np.log([[each.size, each.data] for each in shown]).reshape(-1, 2)
    other = 1 - leading
    label = f"best {_text(axis.name)}"
    line = line_of(fit.places)
    reference = targets[0] if shown else fit.places.mean(axis=0)
    slope = 0.0
    if trend is not None:
        across = np.concatenate([fit.places[:, leading], targets[:, leading]])
        path = np.empty((30, 2))
        path[:, leading] = np.linspace(across.min() - 0.1, across.max() + 0.1, len(path))
        if line is None:
            # Size and data both vary, so each optimum is moved along the law to one amount of data.
            path[:, other] = reference[other]
            slope = trend.combine(np.eye(3)[1 + other])[0]
            label += f"\nmoved to {_text(fit.runs.columns[other])} {np.exp(reference[other]):.3g}"
        else:
            centre = fit.places.mean(axis=0)
            path[:, other] = centre[other] + (path[:, leading] - centre[leading]) * line[other] / line[leading]
        value, low, high = axis.values(np.array([trend.at(place) for place in path])).T
        panel.fill_between(np.exp(path[:, leading]), low, high, color="grey", alpha=0.2, linewidth=0)
        panel.plot(np.exp(path[:, leading]), value, color="dimgrey", linewidth=1.2)

    for row, (place, colour) in enumerate(zip(fit.places, colours, strict=True)):
        optimum = fit.cell_optimum(row).params[axis.name]
        ends = np.array([optimum.value if end is None else end for end in (optimum.value, optimum.low, optimum.high)])
        value, low, high = axis.values(axis.position(ends) + slope * (reference[other] - place[other]))
        marker = {"low": "v", "high": "^"}.get(optimum.edge or "", "o") if fit.optima.is_bound[row, index] else "o"
        panel.vlines(np.exp(place[leading]), low, high, color=colour, linewidth=1.2)
        panel.plot(np.exp(place[leading]), value, marker, color=colour, **_OPTIMUM)
    for place, prediction in zip(targets, shown, strict=True):
        estimate = prediction.params[axis.name]
        value, low, high = np.array([estimate.value, estimate.low, estimate.high])
        at = np.exp(place[leading])
        panel.vlines(at, low, high, color=_TARGET, linewidth=1.2)
        panel.plot(at, value, "D", color=_TARGET, **_OPTIMUM)
        if line is None and place[other] != reference[other]:
            note = f"at {_text(fit.runs.columns[other])} {np.exp(place[other]):.3g}"
            panel.annotate(note, (at, value), (-7, 0), textcoords="offset points", ha="right", va="center", size=8)
    panel.set(xscale="log", yscale="linear" if axis.is_linear else "log", ylabel=label)
    panel.set_xlabel(_text(fit.runs.columns[leading]))
    title = law.formula or f"No law for {axis.name}"
    if len(shown) < len(predictions):
        title += "\n(a prediction is withheld)"
    panel.set_title(_text(title), fontsize="medium")
    _plain_ticks(panel)


def _plain_ticks(panel: Axes) -> None:
    for axis in (panel.xaxis, panel.yaxis):
        if axis.get_scale() == "log":
            decades = np.ptp(np.log10(axis.get_view_interval()))
            axis.set_major_locator(LogLocator(subs=next(subs for span, subs in _TICKS if decades >= span)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
            axis.set_minor_formatter(NullFormatter())


def _text(name: str) -> str:
    return name.replace("$", r"\$")
