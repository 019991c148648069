"""The entry point: the list of commands, and how errors become an exit status."""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer

from latebloom import __version__
from latebloom.cli import (
    check,
    compare,
    housekeeping,
    import_sweep,
    replay,
    results,
    scale_coords,
    scale_fit,
    scale_transfer,
    scale_workers,
    starter,
    steering,
    sweeps,
    ui,
)
from latebloom.cli.options import Verbose
from latebloom.cli.printing import escape_what_cannot_be_printed
from latebloom.cli.sudden_exits import sudden_exits_reported
from latebloom.errors import InputError, SearchError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        print(f"latebloom {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Hyperparameter search and scaling for PyTorch, on Ray and MLflow.

    Exit status: 0 finished, 1 no usable result, 2 bad input, 128 + the signal when interrupted.
    """


for _command in (
    starter.init,
    check.check,
    sweeps.run,
    sweeps.train,
    results.status,
    compare.compare,
    steering.add,
    steering.stop,
    housekeeping.delete,
    ui.report,
    ui.ui,
    results.sync,
    replay.replay,
):
    app.command()(_command)
app.command("list")(housekeeping.list_sweeps)
app.command("eval")(results.evaluate)
app.command("import")(import_sweep.import_sweep)

_scale = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure how training scales.")
_scale.command()(scale_fit.fit)
_scale.command(cls=scale_transfer.SeveralValues)(scale_transfer.transfer)
_scale.command()(scale_workers.workers)
_scale.command()(scale_coords.coords)
app.add_typer(_scale, name="scale")


def _skip_last_collections() -> None:
    """They take half a second once Ray is loaded. But after a user's code, which comes with torch, they close files."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(_skip_last_collections)
    escape_what_cannot_be_printed()
    try:
        with sudden_exits_reported():
            app(prog_name="latebloom")
    except (InputError, SearchError) as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=True)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
