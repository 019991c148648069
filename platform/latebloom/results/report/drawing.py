"""Draws one chart with matplotlib. Lengths are in points, which the page shows as about one pixel each."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.path import Path
from matplotlib.transforms import IdentityTransform
from rich.cells import cell_len, set_cell_size

from latebloom.results.report.axis import Axis, drawable
from latebloom.results.report.inline_svg import ROLE_PREFIX, inline_svg

INK = "#1c2430"
_GRID = "#e6eaef"
_RULE = "#aab2bd"
_SETTINGS: dict[Any, Any] = {
    # Every setting is given, so that a user's matplotlibrc has no say. The backend is not ours to choose.
    **{key: matplotlib.rcParamsDefault[key] for key in matplotlib.rcParamsDefault if key != "backend"},
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "DejaVu Sans",  # It comes with matplotlib, so text is placed alike on every machine.
    "font.size": 12,
    "path.simplify": False,
    "axes.edgecolor": _GRID,
    "axes.linewidth": 1,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1,  # A fixed position spares measuring every label.
    "grid.color": _GRID,
    "grid.linewidth": 1,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.labelcolor": "#556070",
    "ytick.labelcolor": "#556070",
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
WIDTH = 390  # A phone shows a chart at about its own size, and a wider screen enlarges it.
SMALL_WIDTH = 340
_POINTS_PER_INCH = 72
_CHARACTER_WIDTH = 7
_TITLE_CHARACTER_WIDTH = 8
_LONGEST_NAME_AT_SIDE = 13  # Longer names stand above their rows.
LONGEST_NAME = 44
_MOST_NUMBERED_NAMES = 30
_LONGEST_TOOLTIP = 120
_NOT_PRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")  # XML refuses most of these.

Point = tuple[float, float]


@dataclass(frozen=True)
class LineStyle:
    role: str  # what the lines stand for, which becomes their class in the page
    colour: str
    width: float = 1
    dashed: bool = False


@dataclass(frozen=True)
class DotStyle:
    role: str
    colour: str
    radius: float
    hollow: bool = False


class Chart:
    """Gathers marks, and draws those of one style as one collection. Any text may be a user's.

    `name` must be unique in the page, because the ids of the chart's elements derive from it.
    """

    def __init__(self, name: str, x: Axis, y: Axis, width: int = WIDTH, height: int | None = None) -> None:
        """With names on `y`, it is as high as they need, and at least `height`."""
        self._name = name
        self._x = x
        self._y = y
        self._width = width
        self._has_names_above = any(cell_len(name) > _LONGEST_NAME_AT_SIDE for name in y.names)
        self._height = height or 240
        if y.names:
            self._height = max(
                height or 0, (74 if y.title else 56) + len(y.names) * (42 if self._has_names_above else 24)
            )
        if self._has_names_above:
            self._y = replace(y, low=-0.32, high=len(y.names) - 0.32)
        self._names: list[tuple[float, float, str]] = []
        self._bands: list[tuple[Point, Point, str]] = []
        # Each mark's points and tooltip. A style that is first used later is drawn on top.
        self._marks: dict[LineStyle | DotStyle, list[tuple[list[Point], str]]] = defaultdict(list)

    def line(self, points: Iterable[Point], style: LineStyle, tooltip: str = "") -> None:
        """A value that cannot be drawn leaves a gap."""
        for is_drawable, run in groupby(points, key=lambda point: drawable(point[0]) and drawable(point[1])):
            if not is_drawable:
                continue
            stretch = [(x, self._within_reach(y)) for x, y in run]
            if len(stretch) == 1:
                stretch.append(stretch[0])  # With round caps, a line of no length shows as a point.
            self._marks[style].append((stretch, tooltip))

    def dot(self, x: float, y: float, style: DotStyle, tooltip: str = "") -> None:
        """One that is off the scale is left out."""
        if self._x.holds(x) and self._y.holds(y):
            self._marks[style].append(([(x, y)], tooltip))

    def pinned_dot(self, x: float, y: float, style: DotStyle, tooltip: str) -> None:
        """One that is off the scale sits at the edge."""
        self.dot(self._x.pin(x), self._y.pin(y), style, tooltip)

    def name(self, x: float, y: float, text: str) -> None:
        """Beside a dot, if there is room."""
        self._names.append((self._x.pin(x), self._y.pin(y), text))

    def band(self, across: Point, up: Point, colour: str) -> None:
        """A rectangle behind the marks, given by its two ends on each axis."""
        self._bands.append((across, up, colour))

    def svg(self) -> Markup:
        document = io.StringIO()
        settings = {**_SETTINGS, "svg.hashsalt": self._name}
        with matplotlib.rc_context(settings), warnings.catch_warnings():
            # The browser draws the text, with fonts of its own.
            warnings.filterwarnings("ignore", message="Glyph .* missing from font", category=UserWarning)
            size = (self._width / _POINTS_PER_INCH, self._height / _POINTS_PER_INCH)
            figure = Figure(figsize=size, dpi=_POINTS_PER_INCH, frameon=False)
            axes, key = self._add_axes(figure)
            for (left, right), (bottom, top), colour in self._bands:
                band = Rectangle((left, bottom), right - left, top - bottom, color=colour, linewidth=2, zorder=0.1)
                axes.add_artist(band).set_gid(f"{ROLE_PREFIX}band")
            for style, marks in self._marks.items():
                _add_marks(axes, style, marks)
            _add_names(axes, self._names)
            FigureCanvasSVG(figure).print_svg(document, metadata=_NO_METADATA)
        label = f"{_title(self._y, self._width)} {_title(self._x, self._width)}"
        chart = inline_svg(document.getvalue(), label.strip())
        if not key:
            return chart
        items = Markup().join(Markup("<li>{}</li>").format(_printable(name, _LONGEST_TOOLTIP)) for name in key)
        return Markup('<figure>{}<ol class="aside">{}</ol></figure>').format(chart, items)

    def _within_reach(self, y: float) -> float:
        """Clipping a line loses all precision if its end is astronomically far away."""
        if self._y.log:
            return y
        reach = 20 * (self._y.high - self._y.low)
        return min(max(y, self._y.low - reach), self._y.high + reach)

    def _add_axes(self, figure: Figure) -> tuple[Axes, Sequence[str]]:
        """Also returns the names that the ticks on x stand for, if they are numbered.

        Margins are computed from the labels' lengths, since a layout engine would draw everything twice.
        """
        y_ticks: dict[float, str] = dict(enumerate(self._y.names)) or self._y.ticks(self._height // 34)
        y_labels = ["" if self._has_names_above else _printable(label, LONGEST_NAME) for label in y_ticks.values()]
        left = 12 + _CHARACTER_WIDTH * max(map(cell_len, y_labels), default=1)
        top = 24 if self._y.title else 6
        bottom = 42
        width = self._width - left - 16
        height = self._height - top - bottom
        x_ticks, key = self._x_ticks(width)

        axes = figure.add_axes((left / self._width, bottom / self._height, width / self._width, height / self._height))
        if self._x.log:
            axes.set_xscale("log")
        if self._y.log:
            axes.set_yscale("log")
        axes.set_xlim(self._x.low, self._x.high)
        axes.set_ylim(self._y.low, self._y.high)
        axes.minorticks_off()
        axes.set_xticks(list(x_ticks), list(x_ticks.values()))
        axes.set_yticks(list(y_ticks), y_labels)
        axes.yaxis.grid(not self._has_names_above)
        for place, name in y_ticks.items() if self._has_names_above else ():
            axes.axhline(place + 0.68, color=_RULE, linewidth=1)  # between one name's row and the next
            axes.text(0.012, place + 0.36, _printable(name, LONGEST_NAME + 4), transform=axes.get_yaxis_transform())
        # The titles are the figure's own text. Fixing the axes' empty labels spares measuring every tick.
        axes.xaxis.set_label_coords(0, 0)
        axes.yaxis.set_label_coords(0, 0)

        font = {"fontsize": 13, "fontweight": "bold", "color": INK}
        figure.text(2 / self._width, 1 - 13 / self._height, _title(self._y, self._width), font)
        figure.text((left + width / 2) / self._width, 6 / self._height, _title(self._x, width), font, ha="center")
        return axes, key

    def _x_ticks(self, width: int) -> tuple[dict[float, str], Sequence[str]]:
        """As many numbers as fit side by side. Names are all shown or, if they do not fit, numbered."""
        names = self._x.names
        if not names:
            ticks = self._x.ticks(max(width // 52, 2))
            fits = sum(8 * len(label) + 8 for label in ticks.values()) <= width
            return dict(list(ticks.items())[:: 1 if fits else 2]), ()
        if len(names) * (_CHARACTER_WIDTH * max(map(cell_len, names)) + 6) <= width:
            return {place: _printable(name, LONGEST_NAME) for place, name in enumerate(names)}, ()
        stride = math.ceil(len(names) * 18 / width)
        return {place: str(place + 1) for place in range(0, len(names), stride)}, names[:_MOST_NUMBERED_NAMES]


def _add_names(axes: Axes, names: list[tuple[float, float, str]]) -> None:
    """One that has no room on either side, between the named dots and the other names, is left out."""
    places = [axes.transData.transform((x, y)) for x, y, _ in names]
    taken = [(across, up, 5) for across, up in places]  # each with half its width
    for (x, y, text), (across, up) in zip(names, places, strict=True):
        for side, align in ((1, "left"), (-1, "right")):
            middle = across + 28 * side
            is_free = all(abs(middle - left) > 20 + half or abs(up - height) > 11 for left, height, half in taken)
            if is_free and axes.bbox.x0 + 20 < middle < axes.bbox.x1 - 20:
                taken.append((middle, up, 22))
                axes.annotate(text, (x, y), (8 * side, -4), textcoords="offset points", ha=align, color=INK)
                break


def _add_marks(axes: Axes, style: LineStyle | DotStyle, marks: list[tuple[list[Point], str]]) -> None:
    collection: LineCollection | PathCollection
    if isinstance(style, LineStyle):
        collection = LineCollection(
            [points for points, _ in marks],
            colors=style.colour,
            linewidths=style.width,
            linestyles=(0, (4, 4)) if style.dashed else "solid",
            capstyle="round",
        )
    else:
        collection = PathCollection(
            [Path.unit_circle()],
            sizes=[style.radius**2],
            offsets=[points[0] for points, _ in marks],
            offset_transform=axes.transData,
            transform=IdentityTransform(),
            facecolors="white" if style.hollow else style.colour,
            edgecolors=style.colour,
            linewidths=1.3 if style.hollow else 0,
            clip_on=False,
        )
    collection.set_zorder(3)
    collection.set_gid(ROLE_PREFIX + style.role)
    # A link is all that matplotlib can attach to one mark of a collection. `inline_svg` makes a tooltip of it.
    collection.set_urls([_printable(tooltip, _LONGEST_TOOLTIP) for _, tooltip in marks])
    axes.add_collection(collection, autolim=False)


def _title(axis: Axis, width: int) -> str:
    title = _printable(axis.title, width // _TITLE_CHARACTER_WIDTH)
    return f"{title} (log)" if axis.log else title


def _printable(text: str, longest: int) -> str:
    """On one line, and cut short if need be."""
    text = _NOT_PRINTABLE.sub(" ", text)
    return text if cell_len(text) <= longest else set_cell_size(text, longest - 1) + "…"
