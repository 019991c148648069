"""How an actor's end is told: in one line if it was lost, and not at all if it was let go."""

import sys
from typing import Any


def leave_quietly() -> None:
    """Ray may send SIGTERM to an actor that is already exiting, which would put a traceback in the user's log."""
    report = sys.unraisablehook

    def report_unless_exit(raised: Any) -> None:
        if raised.exc_type is not SystemExit:
            report(raised)

    sys.unraisablehook = report_unless_exit


def describe_loss(error: str) -> str:
    """From the text of Ray's exception."""
    if "OutOfMemoryError" in error or "low on memory" in error:
        return "Ray killed the worker because its node was out of memory."
    if "node" in error and ("died" in error or "dead" in error) and "worker process has died" not in error:
        return "its node died."
    if "ActorDiedError" in error or "actor died" in error or "ActorUnavailableError" in error:
        return "the worker's process died or was killed."
    return error.strip().rpartition("\n")[2][-500:]
