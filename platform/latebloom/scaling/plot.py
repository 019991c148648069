"""A scaling law against its runs: loss by data for each size, and the errors by size."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter, PercentFormatter

from latebloom.errors import InputError

_MAX_CURVES = 12
_HELD_OUT_STYLE: dict[str, Any] = {"marker": "D", "s": 46, "edgecolors": "crimson", "linewidths": 1.3, "zorder": 3}


def draw(
    path: str | os.PathLike[str],
    title: str,
    columns: Mapping[str, str],
    predict: Callable[[Any, Any], np.ndarray],
    runs: np.ndarray,
    held_out: np.ndarray,
) -> None:
    """`runs` are rows (size, data, loss), and `held_out` are rows (size, data, loss, error)."""
    all_runs = np.vstack([runs, held_out[:, :3]])
    names = {role: name.replace("$", r"\$") for role, name in columns.items()}
    shades = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))
    colours = ScalarMappable(LogNorm(all_runs[:, 0].min(), all_runs[:, 0].max()), shades)
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, errors = figure.subplots(1, 2, width_ratios=(3, 2))
    figure.suptitle(title)

    sizes = np.unique(all_runs[:, 0])
    data = np.geomspace(all_runs[:, 1].min(), all_runs[:, 1].max(), 100)
    for size in sizes[np.linspace(0, len(sizes) - 1, min(len(sizes), _MAX_CURVES)).round().astype(int)]:
        curves.plot(data, predict(size, data), color=colours.to_rgba(size), linewidth=1)
    curves.scatter(runs[:, 1], runs[:, 2], c=colours.to_rgba(runs[:, 0]), s=18)
    curves.set(xscale="log", yscale="log", xlabel=f"D: {names['data']}", ylabel=f"L: {names['loss']}")
    for set_formatter in (curves.yaxis.set_major_formatter, curves.yaxis.set_minor_formatter):
        set_formatter(_PlainFormatter(minor_thresholds=(1, 0.6)))
    figure.colorbar(colours, ax=curves, label=f"N: {names['size']}")

    errors.axhline(0, color="grey", linewidth=0.8)
    missed = predict(runs[:, 0], runs[:, 1]) / runs[:, 2] - 1
    errors.scatter(runs[:, 0], missed, c=colours.to_rgba(runs[:, 0]), s=18, label="fitted")
    if len(held_out):
        held_out_colours = colours.to_rgba(held_out[:, 0])
        curves.scatter(held_out[:, 1], held_out[:, 2], c=held_out_colours, **_HELD_OUT_STYLE)
        errors.scatter(held_out[:, 0], held_out[:, 3], c=held_out_colours, label="held out", **_HELD_OUT_STYLE)
    errors.set(xscale="log", xlabel=f"N: {names['size']}", ylabel="prediction above the measured loss")
    errors.yaxis.set_major_formatter(PercentFormatter(1))
    errors.legend()
    for axes in (curves, errors):
        if np.diff(np.log10(axes.get_xlim())) > 0.7:
            axes.xaxis.set_minor_formatter(NullFormatter())
    _save(figure, path)


def draw_line(
    path: str | os.PathLike[str],
    title: str,
    columns: Mapping[str, str],
    forecast: Callable[[float, float], Sequence[Any]],
    runs: np.ndarray,
    held_out: np.ndarray,
) -> None:
    """`runs` and `held_out` are rows (size, data, value). `forecast` gives a value, then its interval's ends."""
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    logs = np.log(runs[:, :2])
    reach = np.log(np.vstack([runs, held_out])[:, :2]).sum(axis=1)
    compute = np.linspace(reach.min(), reach.max() + np.log(4), 30)
    size = np.polyval(np.polyfit(logs.sum(axis=1), logs[:, 0], 1), compute)
    forecasts = [forecast(*scale)[:3] for scale in np.exp(np.column_stack([size, compute - size]))]
    value, low, high = np.array(forecasts).T
    axes.fill_between(np.exp(compute), low, high, color="grey", alpha=0.2, linewidth=0, label="95% of runs")
    axes.plot(np.exp(compute), value, color="dimgrey", linewidth=1, label="law")
    axes.scatter(runs[:, 0] * runs[:, 1], runs[:, 2], s=24, zorder=3, label="fitted")
    if len(held_out):
        axes.scatter(held_out[:, 0] * held_out[:, 1], held_out[:, 2], c="white", label="held out", **_HELD_OUT_STYLE)
    axes.set_xscale("log")
    axes.set_xlabel(f"{columns['size']} x {columns['data']}", parse_math=False)
    axes.set_ylabel(columns["loss"], parse_math=False)
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell the format of the plot {path}. End its name in .png, .svg or .pdf.")
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"cannot write the plot {path}: {error.strerror}. Choose another place.") from None


class _PlainFormatter(LogFormatter):
    """Losses span less than a decade, where 2.5 reads better than a power of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.4g}" if super().__call__(x, pos) else ""
