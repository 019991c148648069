"""The coordinate check's plot: a panel for each measure, with a line for each layer, against width."""

import math
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, NullLocator

from latebloom.errors import InputError, encodable
from latebloom.scaling.coord_verdict import Kind, Layer, Verdict

_TITLES: dict[Kind, str] = {
    "size": "size of the output",
    "change": "its change since the start",
    "update": "the part due to the layer's own update",
}
_COLOURS = [colormaps["tab10"](index) for index in (0, 1, 2, 4, 5, 6, 8, 9)]  # without its red and its grey
_PASSES = "0.65"
_FAILS = "#f0a0a0"
_LONGEST_NAME = 44


def draw(path: Path, title: str, parameter: str, verdict: Verdict) -> None:
    """Of many layers, the steepest are named. A line is solid where that measure fails, if any does."""
    layers = [layer for layer in verdict.layers if layer.trends]
    named = layers if len(layers) <= len(_COLOURS) else sorted(layers, key=_prominence, reverse=True)[: len(_COLOURS)]
    colours = {layer.name: colour for layer, colour in zip(named, _COLOURS, strict=False)}
    figure = Figure(figsize=(10.5, 4.3), layout="constrained")
    figure.suptitle(encodable(title), parse_math=False)
    panels = figure.subplots(1, len(_TITLES))
    for axes, (kind, heading) in zip(panels, _TITLES.items(), strict=True):
        axes.set(xscale="log", yscale="log")
        for layer in layers:
            if trend := layer.trends.get(kind):
                axes.plot(
                    verdict.widths,
                    [value if 0 < value < math.inf else math.nan for value in trend.values],
                    color=colours.get(layer.name, _FAILS if trend.fault else _PASSES),
                    linestyle="-" if trend.fault or not verdict.failed else ":",
                    linewidth=1.6 if layer.name in colours else 0.9,
                    marker="." if layer.name in colours else "",
                    zorder=3 if layer.name in colours else 2,
                )
        axes.set_title(heading, fontsize="medium")
        axes.set_xlabel(parameter, parse_math=False)
        axes.set_xticks(verdict.widths, map(str, verdict.widths))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_formatter(NullFormatter())
        # On a tight axis, a flat line's noise would look like a trend.
        low, high = axes.get_ylim()
        margin = max(math.sqrt(100 * low / high), 1)
        axes.set_ylim(low / margin, high * margin)
    panels[0].set_ylabel("root mean square")

    entries = {_shortened(name): Line2D([], [], color=colour, marker=".") for name, colour in colours.items()}
    if verdict.failed:
        entries["solid: fails"] = Line2D([], [], color=_FAILS)
        entries["dotted: passes"] = Line2D([], [], color=_PASSES, linestyle=":")
    elif len(layers) > len(named):
        entries[f"{len(layers) - len(named)} flatter layers"] = Line2D([], [], color=_PASSES)
    legend = figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=4, fontsize="small", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"cannot write the plot {path}: {error.strerror}. Choose another place.") from None


def _prominence(layer: Layer) -> tuple[bool, float]:
    slopes = [math.inf if math.isnan(trend.slope) else abs(trend.slope) for trend in layer.trends.values()]
    return not layer.passed, max(slopes)


def _shortened(name: str) -> str:
    return encodable(name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}")
