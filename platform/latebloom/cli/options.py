"""Arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.logs import enable_verbose

if TYPE_CHECKING:
    from latebloom.results.ladder import LadderState
    from latebloom.storage.state import SweepState

SweepFile = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file, or the name of a shipped one.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as loop.epochs=4.")]
Name = Annotated[str, typer.Argument(help="The sweep's name.")]
Dir = Annotated[str, typer.Option("--dir", help="The results folder, or a URI such as s3://bucket/runs.")]
TrackingUri = Annotated[str | None, typer.Option(help="MLflow. Default: MLFLOW_TRACKING_URI, else DIR/mlflow.db.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster. Default: RAY_ADDRESS, else an embedded Ray.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _set_verbosity(verbose: bool) -> None:
    if verbose:
        enable_verbose()


Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", "-v", callback=_set_verbosity, help="Log each step, and let Ray Tune and Train log theirs."
    ),
]


def command_for(verb: str, name: str, dir: str, tracking_uri: str | None = None) -> str:
    from latebloom.results.commands import command_on
    from latebloom.tracking.location import Tracker

    return command_on(verb, name, dir, tracking_uri and Tracker(tracking_uri, None).shown)


def find_ladder(name: str, dir: str) -> "LadderState | None":
    from latebloom.results.ladder import LadderState
    from latebloom.storage.store import Store

    return LadderState.read(Store(dir) / name)


def find_state(name: str, dir: str) -> "SweepState":
    """A sweep that no process is running any more is shown as interrupted."""
    from latebloom.storage.lease import is_held
    from latebloom.storage.state import read_state
    from latebloom.storage.store import Store

    state = read_state(Store(dir), name)
    if state.status == "running" and not is_held(state.folder):
        state.mark_driver_dead()
    return state
