"""The commands that take a sweep file: run, train and check."""

import sys
from typing import Annotated

import typer

from latebloom.cli.options import Address, Dir, Overrides, SweepFile, TrackingUri, Verbose, command_for
from latebloom.errors import InputError, Interrupted, SearchError, SettingError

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


def check(sweep: SweepFile, overrides: Overrides = None, verbose: Verbose = False) -> None:
    """Validate a sweep, try a few batches and estimate the cost. Writes nothing."""
    from latebloom.config.sweep_file import read_sweep

    read = read_sweep(sweep, overrides or ())
    from latebloom.search.advice import opening_notes
    from latebloom.search.dry_run import dry_run
    from latebloom.search.points import trial_limit
    from latebloom.worker.mlflow_capture import capture_mlflow
    from latebloom.worker.task_loading import users_traceback

    for warning in read.warnings.values():  # now, as the task may well fail on such a value
        print(f"Warning: {warning}", flush=True)
    try:
        with capture_mlflow():
            tried = dry_run(read)
    except SettingError as error:
        raise read.located(error) from None
    except InputError:
        raise
    except Exception as error:
        raise SearchError(f"the task failed on the middle configuration.\n{users_traceback(error)}") from None
    searched = ", ".join(dimension.key for dimension in read.space.dimensions) or "nothing"
    samples = ", ".join(f"{count:,} {split}" for split, count in tried.samples.items())
    reported = ", ".join(name for name in tried.metrics if name.startswith(("val/", "full_train/", "train/")))
    print(f"{read.name} is valid. It searches {searched}.")
    print(f"The middle configuration has {tried.parameters:,} parameters. Samples: {samples}.")
    print(f"It reports {reported}." if reported else "Warning: it diverged within its first steps.")
    each = _duration(tried.trial_seconds)
    print(f"A whole trial is {tried.steps:,} steps, about {each} on one {tried.device} worker here.")
    budget = read.search.budget
    if read.search.trials or not (budget.time or budget.worker_hours):
        count = trial_limit(read)
        pruned = "" if read.search.scheduler == "none" else ", and less with pruning"
        print(f"{count:,} whole trials come to about {_duration(count * tried.trial_seconds)} of one worker{pruned}.")
    for note in opening_notes(read):
        print(note)
    for warning in tried.warnings:
        print(f"Warning: {warning}")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
