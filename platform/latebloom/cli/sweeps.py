"""The commands that train a sweep file: run and train."""

import sys
from contextlib import chdir
from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.cli.options import Address, Dir, Overrides, SweepFile, TrackingUri, Verbose, command_for
from latebloom.errors import InputError, Interrupted

if TYPE_CHECKING:
    from latebloom.results.result import Result

AcceptEdits = Annotated[
    bool,
    typer.Option("--accept-edits", help="Keep earlier results though the task's code changed; retry failed trials."),
]
_NO_LADDER = "This leaves the ladder out, and takes from its first step only what the file sets nowhere else."
Slurm = Annotated[
    bool, typer.Option("--slurm", help="In a batch job: start Ray on its nodes, and requeue it before its time limit.")
]


def run(
    sweep: SweepFile,
    overrides: Overrides = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    address: Address = None,
    accept_edits: AcceptEdits = False,
    slurm: Slurm = False,
    verbose: Verbose = False,
) -> None:
    """Run a search. The same command resumes or extends it."""
    _run(sweep, overrides or [], dir, tracking_uri, address, accept_edits, single=False, slurm=slurm)


def train(
    sweep: SweepFile,
    overrides: Overrides = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    address: Address = None,
    accept_edits: AcceptEdits = False,
    trial: Annotated[str | None, typer.Option(help="Train this trial again. SWEEP may then be a sweep's name.")] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger where an error is raised.")] = False,
    verbose: Verbose = False,
) -> None:
    """Train one configuration, under <name>-train. A range that you do not set takes its middle."""
    from latebloom.worker.debugger import debugging

    with debugging(post_mortem=pdb):
        if trial is None and not pdb:
            _run(sweep, overrides or [], dir, tracking_uri, address, accept_edits, single=True)
        else:
            _train_afresh(sweep, overrides or [], dir, tracking_uri, address, trial, pdb)


def _train_afresh(
    source: str,
    overrides: list[str],
    dir: str,
    tracking_uri: str | None,
    address: str | None,
    trial: str | None,
    pdb: bool,
) -> None:
    from latebloom.cli.debugging import for_debugger, read_repeat
    from latebloom.config.sweep_file import one_configuration, read_sweep
    from latebloom.search.repeating import compare_curves
    from latebloom.search.retraining import job_ends
    from latebloom.storage.store import Store
    from latebloom.tracking.location import locate_tracker

    root = Store(dir)
    repeat = None if trial is None else read_repeat(source, overrides, root, trial)
    sweep = repeat.sweep if repeat else one_configuration(read_sweep(source, overrides))
    if pdb:
        sweep = for_debugger(sweep, repeat.original if repeat else None)
    if repeat:
        print(repeat.note, file=sys.stderr)

    from latebloom.api import run_sweep
    from latebloom.search.run import RunOptions

    options = RunOptions(
        dir=str(root),
        tracking_uri=locate_tracker(root, tracking_uri).uri,
        address=address,
        single=True,
        afresh=True,
        stops=job_ends(repeat.original) if repeat else (),
    )
    try:
        with chdir(repeat.home if repeat else "."):
            result = run_sweep(sweep, options)
    except Interrupted as stop:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None
    _print_result(result, dir, tracking_uri)
    if repeat:
        (again,) = result._state.trials.values()
        print(compare_curves(sweep.metric, repeat.original, again))


def _run(
    source: str,
    overrides: list[str],
    dir: str,
    tracking_uri: str | None,
    address: str | None,
    accept_edits: bool,
    single: bool,
    slurm: bool = False,
) -> None:
    from latebloom.backends.slurm import SlurmJob, hold_warning
    from latebloom.config.sweep_file import one_configuration, read_sweep

    if slurm and address:
        raise InputError("--slurm starts a Ray cluster of its own. Leave out --address.")
    job = SlurmJob.current() if slurm else None
    if job:
        hold_warning()
    sweep = read_sweep(source, overrides)
    if single and sweep.ladder:
        print(_NO_LADDER, file=sys.stderr)
    if single:
        sweep = one_configuration(sweep)

    # Only now, so that a bad file is refused quickly.
    from latebloom.api import run_sweep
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
        if job:
            from latebloom.cli.slurm_job import run_in_job

            result = run_in_job(sweep, options, job)
        else:
            result = run_sweep(sweep, options)
    except Interrupted as stop:
        if not job:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None
    _print_result(result, dir, tracking_uri)


def _print_result(result: "Result", dir: str, tracking_uri: str | None) -> None:
    from latebloom.results.formatting import make_console
    from latebloom.results.leaderboard import print_leaderboard
    from latebloom.results.result import LadderResult

    if isinstance(result, LadderResult):
        from latebloom.cli.ladders import print_outcome

        print_outcome(result._ladder, dir, tracking_uri)
        return
    console = make_console()
    console.print()
    print_leaderboard(console, result._state, result._selection, top=10)
    console.print(f"Report: {result.path}/report.html")
    console.print(f"MLflow: {command_for('ui', result._state.name, dir, tracking_uri)}")
