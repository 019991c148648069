"""The commands that show results in a browser: ui and report."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.cli.options import Dir, Name, TrackingUri, Verbose, find_ladder, find_state
from latebloom.errors import InputError, SearchError, nearest

if TYPE_CHECKING:
    from latebloom.storage.state import SweepState
    from latebloom.storage.store import Store
    from latebloom.tracking.browsing import Listing
    from latebloom.tracking.location import Tracker

_LISTED = 10


def report(name: Name, dir: Dir = "runs", verbose: Verbose = False) -> None:
    """Write a sweep's report.html: one file that works offline."""
    ladder = find_ladder(name, dir)
    states = ladder.states if ladder else [find_state(name, dir)]
    from latebloom.results.report import FILE
    from latebloom.results.report.page import write_report

    problems = list(map(write_report, states))
    if ladder:
        from latebloom.ladder import report as ladder_report

        problems.append(ladder_report.write_report(ladder))
    if problem := next(filter(None, problems), None):
        raise SearchError(problem)
    print(f"{ladder.folder if ladder else states[0].folder}/{FILE}")


def ui(
    name: Annotated[str | None, typer.Argument(help="A sweep, or an MLflow experiment. Default: all.")] = None,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 5000, or any that is free.")] = None,
    verbose: Verbose = False,
) -> None:
    """Serve a sweep's report and MLflow on this machine, and print links to them. The search may still be running."""
    from latebloom.storage.ladder import ladder_names
    from latebloom.storage.state import sweep_names
    from latebloom.storage.store import Store
    from latebloom.tracking.location import IMPATIENT, QUIET, locate_tracker
    from latebloom.tracking.server import listen, report_link, serve

    root = Store(dir)
    tracker = locate_tracker(root, tracking_uri)
    recorded = sweep_names(root)
    ladder = find_ladder(name, dir) if name else None
    if ladder:
        states = ladder.states[::-1]
    else:
        states = [find_state(name, dir)] if name and name in recorded else _readable([] if name else recorded, dir)
    if not states and not ladder and tracker.database and not tracker.database.exists():
        raise _unknown(name, recorded, dir)
    if tracker.is_databricks:
        raise InputError("Databricks has its own UI. Run `latebloom sync`, and open the experiment in your workspace.")
    listener = None if tracker.is_server else listen(port)
    os.environ |= {**QUIET, **IMPATIENT, "MLFLOW_HTTP_REQUEST_TIMEOUT": "30", **os.environ}
    _replace_abandoned_reports(states)
    listings = _look(tracker, root, states, name)
    if not listings and not states and not ladder:
        raise _unknown(name, [*recorded, *(each.experiment.name for each in _look(tracker, root, [], None))], dir)
    if not listings and not (ladder and listener):
        raise SearchError(f"MLflow at {tracker.shown} has no runs of {name or dir} yet. Try again in a moment.")
    if listener is None:
        _print_links(listings, tracker.shown, serves_reports=False)
        return
    from latebloom.cli.served_reports import ServedReports

    ladders = [each for each in ladder_names(root) if name in (None, each)]

    def ready(address: str) -> None:
        for each in ladders[:_LISTED]:
            print(f"{each}\n  report:  {report_link(address, each)}")
        _print_links(listings, address, serves_reports=True)
        print("If MLflow opens its Assistant panel, close it to make room for the trials.")
        print("Serving the report and MLflow. Ctrl-C stops it.", flush=True)

    serve(tracker, listener, ready, ServedReports(dir).render)


def _replace_abandoned_reports(states: "list[SweepState]") -> None:
    """A search that was killed with all its processes leaves one that says that it is running."""
    from latebloom.results.report.live import has_live_report

    for state in states:
        if state.status == "interrupted" and has_live_report(state.folder):
            from latebloom.results.report.page import write_report

            write_report(state)


def _readable(names: list[str], dir: str) -> "list[SweepState]":
    """A copy that is half made, or half deleted, hides no other sweep."""
    states = []
    for name in names:
        try:
            states.append(find_state(name, dir))
        except InputError as error:
            print(f"Warning: {error}")
    return states


def _unknown(name: str | None, known: list[str], dir: str) -> InputError:
    hint = nearest(name, dict.fromkeys(known)) if name and known else "Give --dir the folder that it was run with."
    what = f'sweep "{name}"' if name else "sweep"
    return InputError(f"there is no {what} in {dir} or its MLflow. {hint}")


def _look(tracker: "Tracker", root: "Store", states: "list[SweepState]", name: str | None) -> "list[Listing]":
    from latebloom.tracking.browsing import await_new_sweeps, catch_up, experiments, sweep_listing

    try:
        for line in catch_up(tracker, root, states):
            print(tracker.censored(line))
        await_new_sweeps(tracker, root, states)
        if name and states:
            return [listing for state in states for listing in sweep_listing(tracker, root, state)]
        return experiments(tracker, root, name, _LISTED)
    except Exception as error:
        remedy = "Move the file away, and this command rebuilds it." if tracker.database else "Check --tracking-uri."
        raise SearchError(f"cannot use MLflow at {tracker.shown}: {tracker.explain(error)}. {remedy}") from None


def _print_links(listings: "list[Listing]", address: str, serves_reports: bool) -> None:
    from latebloom.tracking.server import report_link
    from latebloom.tracking.view import links

    for experiment, parent, sweep in listings[:_LISTED]:
        is_shared = parent and sum(each.experiment.name == experiment.name for each in listings) > 1
        print(parent.info.run_name if is_shared else experiment.name)
        found = links(experiment, parent, address)
        if sweep and serves_reports:
            found["report"] = report_link(address, sweep)
        for shows, link in found.items():
            print(f"  {shows + ':':9}{link}")
    if listings[_LISTED:]:
        print(f"and {len(listings) - _LISTED} older ones; give a name for its links.")
