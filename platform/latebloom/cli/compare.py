"""The command that compares two sweeps."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from latebloom.cli.options import Dir, Json, Verbose, find_state
from latebloom.cli.printing import print_json

if TYPE_CHECKING:
    from latebloom.results.comparison import Comparison, Matchup
    from latebloom.storage.state import SweepState

_MOST_DIFFERENCES = 30
_UNIT_NAMES = {"seconds": "worker-seconds", "epochs": "epochs"}


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A sweep's name, or the path of its folder.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    dir: Dir = "runs",
    by: Annotated[
        Literal["seconds", "epochs"] | None,
        typer.Option(help="The unit of compute that decides. Default: seconds, unless the resources differ."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Say which of two sweeps found the better configuration at equal compute, or that it is a tie."""
    from latebloom.results.comparison import Side, compare_sweeps

    first = _find(a, dir)
    second = first if a == b else _find(b, dir)
    comparison = compare_sweeps(Side(a, first), Side(b, second), by)
    if as_json:
        print_json(_as_data(comparison))
    else:
        _print(comparison)


def _find(given: str, dir: str) -> "SweepState":
    """A sweep's name has no slash and no leading dot, so whatever has is a path."""
    from latebloom.storage.store import Store

    if "/" not in given and not given.startswith("."):
        return find_state(given, dir)
    folder = Store(given)
    if folder.path:
        folder = Store(folder.path.resolve())
    return find_state(folder.location.rpartition("/")[2], folder.parent.location)


def _as_data(comparison: "Comparison") -> dict[str, Any]:
    state = comparison.sides[0].state
    deciding = comparison.at_equal[comparison.unit]
    sweeps = [
        {
            "name": side.label,
            "path": str(side.state.folder),
            "status": side.state.status,
            "trials": len(side.state.searched_trials),
            "seconds": side.state.worker_seconds,
            "epochs": side.state.epochs_trained,
        }
        for side in comparison.sides
    ]
    return {
        "metric": state.metric,
        "mode": state.sweep["mode"],
        "unit": comparison.unit,
        "outcome": deciding.outcome,
        "winner": deciding.winner,
        "verdict": deciding.verdict,
        "sweeps": sweeps,
        "at_equal": {
            unit: {"budget": comparison.budgets[unit], **_matchup_data(matchup)}
            for unit, matchup in comparison.at_equal.items()
        },
        "at_end": _matchup_data(comparison.at_end),
        "differences": [asdict(difference) for difference in comparison.differences],
        "notes": comparison.notes,
    }


def _matchup_data(matchup: "Matchup") -> dict[str, Any]:
    return {**asdict(matchup), "winner": matchup.winner}


def _print(comparison: "Comparison") -> None:
    from latebloom.results.formatting import make_console, make_table

    console = make_console()
    labels = [side.label for side in comparison.sides]
    states = [side.state for side in comparison.sides]
    unit = comparison.unit
    direction = "lower" if states[0].sign > 0 else "higher"
    console.print(f"{labels[0]} against {labels[1]}, by {states[0].metric} ({direction} is better).", style="bold")
    rows: list[list[Any]] = [
        ["trials", *(len(state.searched_trials) for state in states), ""],
        ["worker-seconds", *(_amount(state.worker_seconds) for state in states), ""],
        ["epochs", *(_amount(state.epochs_trained) for state in states), ""],
    ]
    points = {each: f"{_amount(budget)} {_UNIT_NAMES[each]}" for each, budget in comparison.budgets.items()}
    for each, matchup in comparison.at_equal.items():
        rows.append([f"best at {points[each]}", *_cells(matchup)])
    rows.append(["best at the end", *_cells(comparison.at_end)])
    console.print(make_table(["", *labels, ""], rows), soft_wrap=False)

    console.print()
    if comparison.differences:
        shown = comparison.differences[:_MOST_DIFFERENCES]
        rows = [[each.kind, each.key, _setting(each.a), _setting(each.b)] for each in shown]
        console.print(make_table(["differs", "", *labels], rows), soft_wrap=False)
        if more := len(comparison.differences) - len(shown):
            console.print(f"and {more} more; --json lists them.")
    else:
        console.print("Their code, spaces and settings are the same.")

    console.print()
    deciding = comparison.at_equal[unit]
    console.print(f"Compute is counted in {_UNIT_NAMES[unit]}, as {comparison.why_unit}.")
    console.print(f"At equal compute ({points[unit]}). {deciding.verdict}", style="bold")
    at_end = comparison.at_end.verdict
    console.print(f"At the end. {'The same.' if at_end == deciding.verdict else at_end}")
    for note in comparison.notes:
        console.print(f"Note: {note}", style="yellow")


def _cells(matchup: "Matchup") -> list[str]:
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
