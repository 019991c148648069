"""What the report's charts share: colours, the metric's axis, and bounds on the number of marks."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from latebloom.config.direction import known_mode
from latebloom.results.report.axis import Axis, drawable
from latebloom.results.selection import Selection
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

WINNER = "#e08a00"
BLUE = "#0a62b5"
LEADER_COLOURS = (WINNER, BLUE, "#009e73", "#c565a0", "#56b4e9")  # by rank
FAINT = "#c2c9d3"  # the curves of the other trials
GREY = "#7d8898"  # their dots
RED = "#d01c1c"
BAND = "#dcebf9"

LEADERS = len(LEADER_COLOURS)
MOST_DOTS = 400  # in one chart

Item = TypeVar("Item")


def leaders(selection: Selection) -> list[TrialState]:
    """The trials that have a colour of their own."""
    return [trial for trial in selection.ranking[:LEADERS] if trial.evaluations]


def leader_colours(selection: Selection) -> dict[str, str]:
    """By the trial's name."""
    return {trial.name: colour for trial, colour in zip(leaders(selection), LEADER_COLOURS, strict=False)}


def metric_axis(state: SweepState, metric: str, title: str, values: Iterable[float]) -> Axis:
    """Only what falls as it improves may get a log axis, which would hide the differences between good accuracies."""
    modes = {**state.goal.others, state.metric: state.sweep["mode"]}
    falls = (modes.get(metric) or known_mode(metric)) == "min"
    return Axis.around(title, values, log=None if falls else False)


def thinned(items: Sequence[Item], most: int) -> list[Item]:
    """The first and last, and ever fewer in between, as suits a log axis or a ranking."""
    if len(items) <= most:
        return list(items)
    half = most // 2
    geometric = {round(len(items) ** (step / half)) - 1 for step in range(half)}
    even = {step * (len(items) - 1) // half for step in range(half + 1)}
    return [items[place] for place in sorted(geometric | even)]


def without_outliers(values: Sequence[float]) -> list[float]:
    """So that one trial that blows up does not flatten the rest."""
    ordered = sorted(value for value in values if drawable(value))
    if len(ordered) < 4:
        return ordered
    tenth = len(ordered) // 10
    low = ordered[tenth]
    high = ordered[-1 - max(tenth, 1)]
    reach = 3 * (high - low)
    return [value for value in ordered if low - reach <= value <= high + reach]
