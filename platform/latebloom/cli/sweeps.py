"""The commands that take a sweep file: run, train and check."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.cli.options import Address, Dir, Overrides, SweepFile, TrackingUri, command_for
from latebloom.errors import InputError, Interrupted, SearchError, SettingError

if TYPE_CHECKING:
    from latebloom.api import Options
    from latebloom.config.sweep import Sweep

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
) -> None:
    """Run a search. The same command resumes or extends it."""
    from latebloom.config.sweep_file import read_sweep

    read = read_sweep(sweep, overrides or ())
    from latebloom.api import Options

    _run(read, Options(dir, tracking_uri, address, accept_edits, arguments=[sweep, *(overrides or ())]))


def train(
    sweep: SweepFile,
    overrides: Overrides = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    address: Address = None,
    accept_edits: AcceptEdits = False,
) -> None:
    """Train one configuration, under <name>-train. A range that you do not set takes its middle."""
    from latebloom.config.sweep_file import one_configuration, read_sweep

    read = one_configuration(read_sweep(sweep, overrides or ()))
    from latebloom.api import Options

    _run(read, Options(dir, tracking_uri, address, accept_edits, arguments=[sweep, *(overrides or ())], single=True))


def _run(sweep: "Sweep", options: "Options") -> None:
    from latebloom.api import run_sweep
    from latebloom.results.leaderboard import print_leaderboard, terminal

    try:
        result = run_sweep(sweep, options)
    except Interrupted as stop:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None
    console = terminal()
    console.print()
    print_leaderboard(console, result._state, result._judged, top=10)
    console.print(f"Report: {result.path}/report.html")
    console.print(f"MLflow: {command_for('ui', sweep.name, str(options.dir), options.tracking_uri)}")


def check(sweep: SweepFile, overrides: Overrides = None) -> None:
    """Validate a sweep, try a few batches and estimate the cost. Writes nothing."""
    from latebloom.config.sweep_file import read_sweep

    read = read_sweep(sweep, overrides or ())
    from latebloom.search.dry_run import dry_run
    from latebloom.search.planner import trial_limit
    from latebloom.worker.task_loading import users_traceback

    try:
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
        count, pruned = trial_limit(read), ", and less with pruning" * (read.search.scheduler != "none")
        print(f"{count:,} whole trials come to about {_duration(count * tried.trial_seconds)} of one worker{pruned}.")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
