"""The commands that read a sweep's results: status, sync and eval."""

from typing import Annotated, Literal

import typer

from latebloom.cli.options import Dir, Json, Name, Overrides, TrackingUri, Verbose, find_ladder, find_state
from latebloom.cli.printing import print_json
from latebloom.errors import InputError, SearchError, nearest


def status(
    name: Name,
    dir: Dir = "runs",
    every: Annotated[bool, typer.Option("--all", help="List every trial, not just the first 20.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show a sweep's leaderboard, and why each trial is paused or ended."""
    from latebloom.results.formatting import make_console
    from latebloom.results.ladder_summary import ladder_as_data, print_ladder
    from latebloom.results.leaderboard import as_data, print_leaderboard
    from latebloom.results.selection import select_winner

    if ladder := find_ladder(name, dir):
        if as_json:
            print_json(ladder_as_data(ladder))
            return
        console = make_console()
        for step in ladder.steps if every else ():
            if step.state and step.selection:
                print_leaderboard(console, step.state, step.selection, len(step.state.trials), explain=True)
                console.print()
        print_ladder(console, ladder)
        return
    state = find_state(name, dir)
    if as_json:
        print_json(as_data(state, select_winner(state)))
    else:
        print_leaderboard(make_console(), state, select_winner(state), len(state.trials) if every else 20, explain=True)


def sync(name: Name, dir: Dir = "runs", tracking_uri: TrackingUri = None, verbose: Verbose = False) -> None:
    """Bring MLflow, the report and the Parquet tables up to date with a sweep's record."""
    ladder = find_ladder(name, dir)
    if ladder is None:
        _sync(name, dir, tracking_uri)
        return
    from latebloom.ladder.report import write_report

    if problem := write_report(ladder):
        print(f"Warning: {problem}")
    for each in ladder.stages:
        if each.state:
            _sync(each.stage.sweep, dir, tracking_uri)


def _sync(name: str, dir: str, tracking_uri: str | None) -> None:
    from latebloom.storage.store import Store
    from latebloom.storage.tables import write_tables
    from latebloom.tracking.location import locate_tracker
    from latebloom.tracking.sync_process import SyncProcess

    tracker = locate_tracker(Store(dir), tracking_uri)
    with SyncProcess(Store(dir) / name, tracker) as sync_process:  # It loads MLflow while this one reads the record.
        state = find_state(name, dir)
        # The runs are then written beside the report, which the last pass adds. A server's trouble would be met twice.
        starts_early = state.status == "finished" and tracker.database is not None
        if starts_early:
            sync_process.start()
        from latebloom.results.report.page import write_report

        if problem := write_report(state):
            print(f"Warning: {problem}")
        if not starts_early:
            sync_process.start()
        sync_process.finish(live=state.status == "running")
        try:
            write_tables(state)
        except OSError as error:
            print(f"Warning: cannot write the tables in {state.folder}: {error.strerror or error}.")
        warnings = sync_process.wait()
    if not sync_process.caught_up:
        raise SearchError(warnings[-1])
    for warning in warnings:
        print(f"Warning: {warning}")
    if not sync_process.left_alone:
        print(f"MLflow at {tracker.shown} holds all {len(state.trials)} trials of {name}.")
    if sync_process.model:
        print(f"The winner's model is {sync_process.model}.")


def evaluate(
    name: Name,
    overrides: Overrides = None,
    dir: Dir = "runs",
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="What to score.")] = "val",
    trial: Annotated[str | None, typer.Option(help="Default: the winner.")] = None,
    checkpoint: Annotated[str, typer.Option(help="best, last, or a name such as epoch_4.")] = "best",
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score a checkpoint on a split. Overrides of params, loop and task_args change how."""
    from latebloom.results.selection import select_winner

    ladder = find_ladder(name, dir)
    if ladder and ladder.target and ladder.target.state and trial is None:
        name = ladder.target.stage.sweep
    state = find_state(name, dir)
    if trial is not None and state.find(trial) is None:
        raise InputError(f'{name} has no trial "{trial}". {nearest(trial, list(state.trials)[:50])}')
    chosen = state.find(trial) if trial else select_winner(state).winner
    if chosen is None:
        raise SearchError(f"{name} has no winner yet. Name a trial with --trial.")
    chosen = chosen.model_run
    from latebloom.results.loading import score
    from latebloom.tracking.names import storable

    metrics = score(state, chosen, checkpoint, split, overrides or ())
    if as_json:
        print_json({"trial": chosen.name, "checkpoint": checkpoint, "metrics": metrics})
    else:
        print(f"{chosen.name}, checkpoint {checkpoint}:")
        for metric, value in metrics.items():
            print(f"  {storable(metric)} {value:.6g}")
