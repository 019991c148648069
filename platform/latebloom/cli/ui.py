"""The commands that show results in a browser: ui and report."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latebloom.cli.options import Dir, Name, TrackingUri, Verbose, find_state
from latebloom.errors import InputError, SearchError, nearest

if TYPE_CHECKING:
    from latebloom.storage.state import SweepState
    from latebloom.tracking.location import Tracker

_LISTED = 10


def report(name: Name, dir: Dir = "runs", verbose: Verbose = False) -> None:
    """Write a sweep's report.html: one file that works offline."""
    state = find_state(name, dir)
    from latebloom.results.report import FILE, hide_scikit_learn
    from latebloom.results.report.page import write_report

    hide_scikit_learn()
    if problem := write_report(state):
        raise SearchError(problem)
    print(f"{state.folder}/{FILE}")


def ui(
    name: Annotated[str | None, typer.Argument(help="A sweep, or an MLflow experiment. Default: all.")] = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 5000, or any that is free.")] = None,
    verbose: Verbose = False,
) -> None:
    """Serve MLflow on this machine, and print a link to a sweep's ranked trials and their curves."""
    from latebloom.storage.state import sweep_names
    from latebloom.storage.store import Store
    from latebloom.tracking.location import IMPATIENT, QUIET, locate_tracker
    from latebloom.tracking.server import listen, serve

    root = Store(dir)
    tracker = locate_tracker(root, tracking_uri)
    recorded = sweep_names(root)
    states = [find_state(each, dir) for each in recorded if name in (None, each)]
    if not states and tracker.database and not tracker.database.exists():
        raise _unknown(name, recorded, dir)
    if tracker.uri.startswith("databricks"):
        raise InputError("Databricks has its own UI. Run `latebloom sync`, and open the experiment in your workspace.")
    listener = None if tracker.artifacts is None else listen(port)
    os.environ |= {**QUIET, **IMPATIENT, **os.environ}
    client, experiments = _look(tracker, states, name)
    if not experiments:
        raise _unknown(name, [*recorded, *(each.name for each in _look(tracker, [], None)[1])], dir)
    if listener is None:
        _print_links(client, experiments, tracker.shown)
        return

    def ready(address: str) -> None:
        _print_links(client, experiments, address)
        print("Serving MLflow. Ctrl-C stops it.", flush=True)

    serve(tracker, listener, ready)


def _unknown(name: str | None, known: list[str], dir: str) -> InputError:
    hint = nearest(name, dict.fromkeys(known)) if name and known else "Give --dir the folder that it was run with."
    what = f'sweep "{name}"' if name else "sweep"
    return InputError(f"there is no {what} in {dir} or its MLflow. {hint}")


def _look(tracker: "Tracker", states: "list[SweepState]", name: str | None) -> tuple[Any, list[Any]]:
    from latebloom.tracking.browsing import catch_up, experiments

    try:
        for warning in catch_up(tracker, states):
            print(f"Warning: {warning}")
        return experiments(tracker, name)
    except Exception as error:
        reason = " ".join(str(error).replace(tracker.uri, tracker.shown).split())[:300]
        remedy = "Move the file away, and this command rebuilds it." if tracker.database else "Check --tracking-uri."
        raise SearchError(f"cannot use MLflow at {tracker.shown}: {reason}. {remedy}") from None


def _print_links(client: Any, experiments: list[Any], address: str) -> None:
    from latebloom.tracking.view import links

    for experiment in experiments[:_LISTED]:
        print(experiment.name)
        for shows, link in links(client, experiment, address).items():
            print(f"  {shows + ':':9}{link}")
    if experiments[_LISTED:]:
        print(f"and {len(experiments) - _LISTED} older ones; give a name for its links.")
