"""A comparison of two sweeps as tables and sentences, for the terminal and its page."""

import json
from typing import Any

from latebloom.results.comparison import Comparison, Matchup
from latebloom.results.equal_compute import Unit

_UNIT_NAMES = {"seconds": "worker-seconds", "epochs": "epochs"}

Table = tuple[list[str], list[list[Any]]]  # headings and rows


def amount_of(comparison: Comparison, unit: Unit) -> str:
    """What the shorter search spent."""
    return f"{_amount(comparison.budgets[unit])} {_UNIT_NAMES[unit]}"


def matchups_table(comparison: Comparison) -> Table:
    states = [side.state for side in comparison.sides]
    rows: list[list[Any]] = [
        ["trials", *(len(state.searched_trials) for state in states), ""],
        ["worker-seconds", *(_amount(state.worker_seconds) for state in states), ""],
        ["epochs", *(_amount(state.epochs_trained) for state in states), ""],
    ]
    for unit, matchup in comparison.at_equal.items():
        rows.append([f"best at {amount_of(comparison, unit)}", *_cells(matchup)])
    rows.append(["best at the end", *_cells(comparison.at_end)])
    return ["", *(side.label for side in comparison.sides), ""], rows


def differences_table(comparison: Comparison, most: int) -> Table:
    rows = [[each.kind, each.key, _setting(each.a), _setting(each.b)] for each in comparison.differences[:most]]
    return ["differs", "", *(side.label for side in comparison.sides)], rows


def verdict_lines(comparison: Comparison) -> tuple[str, str, str]:
    """On the unit, on who is better at equal compute, and on who is at the end."""
    unit = comparison.unit
    deciding = comparison.at_equal[unit].verdict
    at_end = comparison.at_end.verdict
    return (
        f"Compute is counted in {_UNIT_NAMES[unit]}, as {comparison.why_unit}.",
        f"At equal compute ({amount_of(comparison, unit)}). {deciding}",
        "At the end, the verdict is the same." if at_end == deciding else f"At the end. {at_end}",
    )


def _cells(matchup: Matchup) -> list[str]:
    cells = []
    for place, (best, value) in enumerate(zip(matchup.contenders, matchup.values, strict=True)):
        repeats = f", mean of {matchup.gap.counts[place]}" if matchup.gap else ""
        cells.append(f"{value:.5g} ({best.trial}{repeats})" if best else "none yet")
    words = {"better": f"{matchup.ahead} is better", "tie": "tie", "uncertain": "undecided"}
    return [*cells, words[matchup.outcome]]


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _setting(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
