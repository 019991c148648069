"""The command that compares two sweeps."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from latebloom.cli.options import Dir, Json, Verbose, find_state
from latebloom.cli.printing import print_json

if TYPE_CHECKING:
    from latebloom.results.comparison import Comparison, Matchup
    from latebloom.storage.state import SweepState

_MOST_DIFFERENCES = 30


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
        _write_page(comparison)


def _find(given: str, dir: str) -> "SweepState":
    """A sweep's name has no slash and no leading dot, so whatever has is a path."""
    from latebloom.storage.store import Store

    if "/" not in given and not given.startswith("."):
        return find_state(given, dir)
    folder = Store(given)
    if folder.path:
        folder = Store(folder.path.resolve())
    return find_state(folder.name, folder.parent.location)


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
    from latebloom.results.comparison_tables import differences_table, matchups_table, verdict_lines
    from latebloom.results.formatting import make_console, make_table

    console = make_console()
    first, second = comparison.sides
    direction = "lower" if first.state.sign > 0 else "higher"
    heading = f"{first.label} against {second.label}, by {first.state.metric} ({direction} is better)."
    console.print(heading, style="bold")
    console.print(make_table(*matchups_table(comparison)), soft_wrap=False)

    console.print()
    if comparison.differences:
        console.print(make_table(*differences_table(comparison, _MOST_DIFFERENCES)), soft_wrap=False)
        if more := len(comparison.differences[_MOST_DIFFERENCES:]):
            console.print(f"and {more} more; --json lists them.")
    else:
        console.print("Their code, spaces and settings are the same.")

    console.print()
    on_unit, at_equal, at_end = verdict_lines(comparison)
    console.print(on_unit)
    console.print(at_equal, style="bold")
    console.print(at_end)
    for note in comparison.notes:
        console.print(f"Note: {note}", style="yellow")


def _write_page(comparison: "Comparison") -> None:
    """In the first sweep's folder, so that it goes when that is deleted."""
    from latebloom.results.formatting import make_console
    from latebloom.results.report.compare_page import render
    from latebloom.results.report.templates import write_page

    first, second = (side.state.folder for side in comparison.sides)
    name = f"against-{second.name}.html"
    problem = write_page(first, lambda: render(comparison), name)
    make_console().print(f"Warning: {problem}" if problem else f"Charts: {first}/{name}")
