"""The commands that look after a results folder: list and delete."""

import logging
import os
import shlex
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latebloom.cli.options import Dir, Json, Name, TrackingUri, Verbose, command_for, find_ladder, find_state
from latebloom.cli.printing import print_json
from latebloom.errors import InputError, SearchError, nearest

if TYPE_CHECKING:
    from latebloom.results.ladder import LadderState
    from latebloom.storage.store import Store
    from latebloom.tracking.location import Tracker

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 30  # for the sync process of a driver that was killed to finish
_FACTS = ("trials", "metric", "mode", "best_trial", "best_value", "bytes", "created", "updated", "problem")


def list_sweeps(dir: Dir = "runs", as_json: Json = False, verbose: Verbose = False) -> None:
    """List the sweeps in a results folder, the most recent first."""
    from latebloom.results.formatting import make_console, make_table
    from latebloom.storage.store import Store

    root = Store(dir)
    sweeps = [_describe(root, name) for name in _sweep_names(root)]
    sweeps.sort(key=lambda sweep: sweep["updated"] or "", reverse=True)
    if as_json:
        print_json({"dir": str(root), "sweeps": sweeps})
        return
    if not sweeps:
        print(f"There is no sweep in {root}. --dir names another folder.")
        return
    headings = ["sweep", "state", "trials", "metric", "best", "trial", "disk", "updated"]
    table = make_table(headings, [_row(sweep) for sweep in sweeps])
    console = make_console()
    console.print(table, soft_wrap=False)
    for sweep in sweeps:
        if sweep["problem"]:
            console.print(f"{sweep['name']}: {sweep['problem']}")


def delete(
    name: Name,
    dir: Dir = "runs",
    tracking_uri: TrackingUri = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    keep_mlflow: Annotated[bool, typer.Option("--keep-mlflow", help="Leave MLflow as it is.")] = False,
    verbose: Verbose = False,
) -> None:
    """Delete a sweep's files, and its runs in MLflow. Registered models stay."""
    from latebloom.storage import deletion
    from latebloom.storage.ladder import read_ladder
    from latebloom.storage.lease import Lease, is_held
    from latebloom.storage.store import Store
    from latebloom.tracking.location import locate_tracker

    root = Store(dir)
    name = name.removesuffix("/")  # as a shell completes it
    tracker = locate_tracker(root, tracking_uri)
    folder = _folder_to_delete(root, name, tracker)
    ladder = read_ladder(folder)
    present = _sweep_names(root) if ladder else []
    parts = [stage.sweep for stage in [*ladder.stages, *ladder.former] if stage.sweep in present] if ladder else []
    for each in [name, *parts]:
        if is_held(_folder_to_delete(root, each, tracker)):
            raise InputError(f"{each} is running. Stop it first: {command_for('stop', each, dir)}")
    sweep = _describe(root, name)
    if not yes:
        trials = "" if sweep["trials"] is None else f"{sweep['trials']} trial{'' if sweep['trials'] == 1 else 's'}, "
        own = f", its sweeps {', '.join(parts)}," if parts else ""
        runs = "" if keep_mlflow else f" and its runs in MLflow at {tracker.shown}"
        _ask(f"{folder} ({sweep['status']}, {trials}{_in_units(sweep['bytes'])}){own}{runs}")
    with Lease(folder):
        for part in parts:
            delete(part, dir, tracking_uri, yes=True, keep_mlflow=keep_mlflow)
        notes = [] if keep_mlflow or ladder else _clear_mlflow(folder, tracker)
        try:
            deletion.remove_files(folder)
        except OSError as error:
            raise SearchError(f"{folder} is only partly deleted: {error}. Mend that, and delete it again.") from None
    others = deletion.remove_if_empty(folder)
    print(f"Deleted {name}, which held {_in_units(sweep['bytes'])}.", *notes, sep="\n")
    if others:
        print(f"{folder} stays, for what is not the sweep's: {', '.join(others[:10])}.")


def _sweep_names(root: "Store") -> list[str]:
    from latebloom.storage.deletion import is_sweep
    from latebloom.storage.ladder import is_ladder

    try:
        inside = root.names()
    except OSError as error:
        raise InputError(f"cannot read {root}: {error}. Check the path and its permissions.") from None
    names = []
    for name in inside:
        with suppress(OSError):  # such as lost+found
            if is_sweep(root / name) or is_ladder(root / name):
                names.append(name)
    return names


def _describe(root: "Store", name: str) -> dict[str, Any]:
    from latebloom.results.selection import select_winner
    from latebloom.storage.deletion import is_half_deleted

    sweep: dict[str, Any] = {"name": name, "status": "damaged", **dict.fromkeys(_FACTS)}
    try:
        sweep["bytes"] = root.size(name)
        if is_half_deleted(root / name):
            return sweep | {"status": "deleting", "problem": "it is half deleted. `latebloom delete` finishes that."}
        if ladder := find_ladder(name, str(root)):
            return sweep | _describe_ladder(ladder, sweep["bytes"])
        state = find_state(name, str(root))
        winner = select_winner(state).winner
        return sweep | {
            "status": state.status,
            "trials": len(state.searched_trials),
            "metric": state.metric,
            "mode": state.sweep["mode"],
            "best_trial": winner.name if winner else None,
            "best_value": winner.best_value if winner else None,
            "created": _moment(state.created),
            "updated": _moment(state.updated),
        }
    except Exception as error:  # One sweep's trouble must not hide the others.
        logger.debug("%s cannot be read.", name, exc_info=True)
        is_explained = isinstance(error, InputError) and not str(error).startswith("there is no sweep")
        return sweep | {"problem": str(error) if is_explained else "its record cannot be read."}


def _describe_ladder(ladder: "LadderState", own_bytes: int) -> dict[str, Any]:
    """With the totals of its sweeps, and the result of the largest."""
    states = ladder.states
    if not states:
        return {"status": ladder.status, "trials": 0}
    largest = ladder.stages[-1]
    return {
        "status": ladder.status,
        "trials": sum(len(state.searched_trials) for state in states),
        "metric": states[0].metric,
        "mode": states[0].sweep["mode"],
        "best_trial": largest.winner.name if largest.winner else None,
        "best_value": largest.best_value,
        "bytes": own_bytes + sum(state.folder.size("") for state in states),
        "created": _moment(min(state.created for state in states)),
        "updated": _moment(max(state.updated for state in states)),
    }


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _row(sweep: dict[str, Any]) -> list[Any]:
    from rich.text import Text

    updated = sweep["updated"] and f"{datetime.fromisoformat(sweep['updated']).astimezone():%Y-%m-%d %H:%M}"
    facts = [sweep[key] for key in ("status", "trials", "metric", "best_value", "best_trial")]
    return [Text(sweep["name"]), *facts, _in_units(sweep["bytes"]), updated]


def _in_units(size: int | None) -> str:
    if size is None:
        return "an unknown size"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _folder_to_delete(root: "Store", name: str, tracker: "Tracker") -> "Store":
    names = _sweep_names(root)
    if name not in names:  # Only what lies directly in the folder and has a record, so neither ".." nor a path.
        hint = nearest(name, names) if names else "Give --dir the folder that it was run with."
        raise InputError(f'there is no sweep "{name:.200}" in {root}. {hint}')
    folder = root / name
    if folder.path and folder.path.is_symlink():
        target = folder.path.resolve()
        raise InputError(
            f"{folder} is a link. To remove just that: rm {shlex.quote(str(folder))}. To delete the sweep that it "
            f"points to: {command_for('delete', target.name, str(target.parent), tracker.uri)}"
        )
    return folder


def _ask(what: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"this would delete {what}, and there is no terminal to ask. Add --yes.")
    typer.confirm(f"Delete {what}?", abort=True, err=True)


def _clear_mlflow(folder: "Store", tracker: "Tracker") -> list[str]:
    """Returns what to tell the user."""
    from latebloom.results.formatting import count_of
    from latebloom.storage.record_files import RecordReader
    from latebloom.storage.state import SweepState, fold
    from latebloom.tracking.location import IMPATIENT
    from latebloom.tracking.sync_lock import SyncLock

    if tracker.database and not tracker.database.exists():
        return [f"There is no MLflow at {tracker.shown}, so no runs are deleted."]
    for variable, value in IMPATIENT.items():
        os.environ.setdefault(variable, value)
    from latebloom.tracking.deletion import clear_sweep

    state = SweepState(folder)
    with suppress(Exception):  # The events before the damage still tell which sweep it is.
        fold(RecordReader(folder), state)
    deadline = time.monotonic() + _SYNC_SECONDS
    with SyncLock(folder, tracker) as lock:
        while not lock.try_acquire():
            if time.monotonic() > deadline:
                raise InputError(f"another process is writing {folder} to MLflow. Delete it once that is done.")
            time.sleep(0.2)
        try:
            cleared = clear_sweep(tracker, state)
        except Exception as error:
            logger.debug("MLflow could not be cleared.", exc_info=True)
            raise SearchError(
                f"MLflow at {tracker.shown} could not be cleared: {tracker.explain(error)}. The sweep's folder is as "
                "it was. Try again, or add --keep-mlflow to delete only that."
            ) from None
    return [f"Deleted {count_of(cleared.runs, 'run')} in MLflow at {tracker.shown}.", *cleared.notes]
