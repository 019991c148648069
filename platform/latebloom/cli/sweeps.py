"""The commands that train a sweep file: run and train."""

import sys
from typing import Annotated

import typer

from latebloom.cli.options import Address, Dir, Overrides, SweepFile, TrackingUri, Verbose, command_for
from latebloom.errors import Interrupted

AcceptEdits = Annotated[
    bool,
    typer.Option("--accept-edits", help="Keep earlier results though the task's code changed; retry failed trials."),
]


def run(
    sweep: SweepFile,
    overrides: Overrides = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    address: Address = None,
    accept_edits: AcceptEdits = False,
    verbose: Verbose = False,
) -> None:
    """Run a search. The same command resumes or extends it."""
    _run(sweep, overrides or [], dir, tracking_uri, address, accept_edits, single=False)


def train(
    sweep: SweepFile,
    overrides: Overrides = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    address: Address = None,
    accept_edits: AcceptEdits = False,
    verbose: Verbose = False,
) -> None:
    """Train one configuration, under <name>-train. A range that you do not set takes its middle."""
    _run(sweep, overrides or [], dir, tracking_uri, address, accept_edits, single=True)


def _run(
    source: str,
    overrides: list[str],
    dir: str,
    tracking_uri: str | None,
    address: str | None,
    accept_edits: bool,
    single: bool,
) -> None:
    from latebloom.config.sweep_file import one_configuration, read_sweep

    sweep = read_sweep(source, overrides)
    if single:
        sweep = one_configuration(sweep)

    # Only now, so that a bad file is refused quickly.
    from latebloom.api import run_sweep
    from latebloom.results.formatting import make_console
    from latebloom.results.leaderboard import print_leaderboard
    from latebloom.search.run import RunOptions

    options = RunOptions(
        dir=dir,
        tracking_uri=tracking_uri,
        address=address,
        accept_edits=accept_edits,
        arguments=[source, *overrides],
        single=single,
    )
    try:
        result = run_sweep(sweep, options)
    except Interrupted as stop:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None
    console = make_console()
    console.print()
    print_leaderboard(console, result._state, result._selection, top=10)
    console.print(f"Report: {result.path}/report.html")
    console.print(f"MLflow: {command_for('ui', sweep.name, dir, tracking_uri)}")
