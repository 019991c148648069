"""Values, counts and tables as text, for the terminal, the report and MLflow."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from latebloom.errors import encodable
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus

_LONGEST_VALUE = 40
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def format_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, Text):  # It has been cut to length already.
        return value.plain
    text = f"{value:.4g}" if isinstance(value, float) else encodable(str(value))
    if len(text) > _LONGEST_VALUE:
        return text[: _LONGEST_VALUE - 1] + "…"
    return text


def short_key(key: str) -> str:
    return key.removeprefix("params.")


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Such as "a, b and c", or "a, b, c, d and 3 more"."""
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def count_trials(state: SweepState) -> str:
    """Such as "12 trials: 9 paused, 3 completed"."""
    labels = (trial.status_label for trial in state.searched_trials)
    counts = Counter("ended in an error" if label == "error" else label for label in labels)
    if not counts:
        return "No trial has started"
    states = ", ".join(f"{count:,} {label}" for label, count in counts.most_common())
    text = f"{count_of(counts.total(), 'trial')}: {states}"
    if reruns := state.reruns:
        ended = sum(rerun.status.is_finished for rerun in reruns)
        done = "" if ended == len(reruns) else f", {ended:,} of them done"
        text += f"; {count_of(len(reruns), 'rerun')} of the best on fresh seeds{done}"
    return text


def describe_status(state: SweepState) -> str:
    return f"{state.status.capitalize()}. {count_trials(state)}."


def status_note(state: SweepState) -> str | None:
    """A first search leaves most trials paused, which looks as if it were not done."""
    if state.status == "interrupted":
        return "The command that ran it resumes it, with every result kept."
    if not any(trial.status is TrialStatus.PAUSED for trial in state.searched_trials):
        return None
    if state.status != "finished":
        return "Paused trials may yet train further. The reason given for each dates from when it paused."
    return "Paused trials were set aside to save time. They can train further if you extend the search."


def winner_word(state: SweepState) -> str:
    return "winner" if state.status == "finished" else "leader"


class _EscapingConsole(Console):
    """Writes an escape for each character that the terminal's encoding lacks, or that the terminal would obey."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        encoding = self.encoding
        for segment in super().render(renderable, options):
            if segment.control:
                yield segment
            else:
                text = _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", segment.text)
                yield segment._replace(text=encodable(text, encoding))


def make_console(stderr: bool = False) -> Console:
    """Prints users' text as it is."""
    console = _EscapingConsole(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.width = console.width if console.is_terminal else 400  # A log has no width to wrap to.
    return console


def make_table(headings: list[str], rows: list[list[Any]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(Text(encodable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(format_value(cell)) for cell in row))
    return table


def json_safe(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(data, dict):
        return {key: json_safe(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [json_safe(value) for value in data]
    if isinstance(data, float) and not math.isfinite(data):
        return None
    return data
