"""How an actor's end is told: in one line if it was lost, and not at all if it was let go."""

import sys
from pathlib import Path
from typing import Any


def leave_quietly() -> None:
    """Ray may send SIGTERM to an actor that is already exiting, which would put a traceback in the user's log."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda raised: None if raised.exc_type is SystemExit else report(raised)


def error_of(trial: Any) -> str:
    """A Tune trial's own `get_error` reads a copy that is made only after callbacks have run."""
    try:
        return Path(trial.error_file).read_text(errors="replace").strip()
    except (OSError, TypeError):
        return "Ray gave no reason."


def cause(told: str) -> str:
    if "OutOfMemoryError" in told or "low on memory" in told:
        return "Ray killed the worker because its node was out of memory."
    if "node" in told and ("died" in told or "dead" in told) and "worker process has died" not in told:
        return "its node died."
    if "ActorDiedError" in told or "actor died" in told or "ActorUnavailableError" in told:
        return "the worker's process died or was killed."
    return told.strip().rpartition("\n")[2][-500:]
