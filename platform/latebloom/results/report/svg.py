"""Small charts as inline SVG. Every search ends by drawing some, and importing matplotlib would cost more."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from markupsafe import Markup, escape

_HUGE = 1e150  # beyond it, differences and ratios overflow
_LOG_RATIO = 12  # values that span this factor get a log axis
Pair = tuple[float, float]


def drawable(value: float | None) -> bool:
    return value is not None and abs(value) < _HUGE


def _label(value: float, digits: int = 4) -> str:
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _short(text: str, length: int) -> Markup:
    return escape(text if len(text) <= length else text[: length - 1] + "…")


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    log: bool = False
    names: Sequence[str] = ()  # of the positions 0, 1, 2, ...
    whole: bool = False  # ticks at whole numbers only

    @classmethod
    def around(cls, title: str, values: Iterable[float], log: bool | None = None, whole: bool = False) -> Self:
        """With a margin. Unless `log` decides, logarithmic where the values are positive and span a wide range."""
        known = [value for value in values if drawable(value)] or [0.0, 1.0]
        low, high = min(known), max(known)
        if low > 1 / _HUGE and (high >= _LOG_RATIO * low if log is None else log and high > low):
            factor = (high / low) ** 0.04
            return cls(title, low / factor, high * factor, True)
        margin = 0.04 * (high - low) if high - low > max(1e-9 * abs(high), 1 / _HUGE) else 0.1 * abs(high) + 0.1
        return cls(title, low - margin, high + margin, whole=whole)

    @classmethod
    def of_names(cls, title: str, names: Sequence[str]) -> Self:
        return cls(title, -0.6, len(names) - 0.4, names=names)

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        if self.log:
            return math.log(max(value, 1 / _HUGE) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        if self.names:
            return [(float(place), name) for place, name in enumerate(self.names)][:: -(-len(self.names) // most)]
        if self.log and self.high >= 6 * self.low:
            decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for steps in ((1, 2, 5), (1, 3), (1,)):
                marks = [
                    at for power in decades for step in steps if self.low <= (at := step * 10.0**power) <= self.high
                ]
                if len(marks) <= most:
                    break
            return [(at, _label(at)) for at in marks[:: -(-len(marks) // most)]]
        rough = (self.high - self.low) / most
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = max(next(step * unit for step in (1, 2, 5, 10, 20) if step * unit >= rough), self.whole)
        digits = max(4, math.ceil(math.log10(max(abs(self.low), abs(self.high)) / gap)) + 1)
        counts = range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        return [(count * gap, _label(count * gap, digits)) for count in counts]


class Chart:
    """Marks take CSS classes as their `style`. Titles, names and tips may be a user's text, and are escaped."""

    def __init__(self, x: Axis, y: Axis, width: int = 520, height: int = 290) -> None:
        self._x, self._y, self._width, self._height = x, y, width, height
        self._y_ticks = y.ticks(len(y.names) or height // 42)
        widest = min(max((len(label) for _, label in self._y_ticks), default=1), 24)
        self._left, self._top = 12 + 7 * widest, 24 if y.title else 6
        self._across, self._down = width - self._left - 16, height - self._top - 42
        self._marks: list[str] = []

    def _place(self, x: float, y: float, reach: float) -> Pair:
        across, up = (min(max(share, -reach), 1 + reach) for share in (self._x.share(x), self._y.share(y)))
        return across * self._across, (1 - up) * self._down

    def line(self, points: Iterable[Pair], style: str, tip: str = "") -> None:
        """A value that cannot be drawn leaves a gap."""
        path, pen = [], "M"
        for x, y in points:
            if drawable(x) and drawable(y):
                # "h0" with round caps shows a point that has no neighbour.
                across, down = self._place(x, y, 20)
                path.append(f"{pen}{across:.1f} {down:.1f}" + "h0" * (pen == "M"))
                pen = "L"
            else:
                pen = "M"
        self._marks.append(f'<path class="{style}" d="{"".join(path)}">{_tip(tip)}</path>')

    def dot(self, x: float, y: float, style: str, radius: float = 3.5, tip: str = "", pinned: bool = False) -> None:
        """`pinned` keeps one that lies beyond the axes at their edge."""
        if drawable(x) and drawable(y):
            at = 'cx="{:.1f}" cy="{:.1f}"'.format(*self._place(x, y, -0.015 if pinned else 1))
            self._marks.append(f'<circle class="{style}" {at} r="{radius}">{_tip(tip)}</circle>')

    def svg(self) -> Markup:
        left, top, across, down = self._left, self._top, self._across, self._down
        grid, labels, x_ticks = [], [], self._x.ticks(max(across // 52, 2))
        if not self._x.names and sum(8 * len(label) + 8 for _, label in x_ticks) > across:
            x_ticks = x_ticks[::2]
        for at, label in x_ticks:
            x = left + self._x.share(at) * across
            grid.append(f"M{x:.1f} {top}v{down}")
            text = _short(label, max(across // len(x_ticks) // 7, 7) if self._x.names else 14)
            labels.append(f'<text x="{x:.1f}" y="{top + down + 16}" text-anchor="middle">{text}</text>')
        for at, label in self._y_ticks:
            y = top + (1 - self._y.share(at)) * down
            grid.append(f"M{left} {y:.1f}h{across}")
            labels.append(f'<text x="{left - 6}" y="{y + 4:.1f}" text-anchor="end">{_short(label, 24)}</text>')
        x_title, y_title = (_short(a.title, across // 9) + " (log)" * a.log for a in (self._x, self._y))
        frame = f'x="{left}" y="{top}" width="{across}" height="{down}"'
        return Markup(
            f'<svg class="chart" viewBox="0 0 {self._width} {self._height}" role="img" '
            f'aria-label="{y_title} {x_title}">'
            f'<path class="grid" d="{"".join(grid)}"/><rect class="grid" {frame}/>{"".join(labels)}'
            f'<text class="title" x="2" y="13">{y_title}</text>'
            f'<text class="title" x="{left + across / 2}" y="{self._height - 6}" text-anchor="middle">{x_title}</text>'
            f"<svg {frame}>{''.join(self._marks)}</svg></svg>"
        )


def _tip(text: str) -> str:
    return f"<title>{_short(text, 120)}</title>" if text else ""
