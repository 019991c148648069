"""What a running search expects of the rest of its run. It is a guess, so it stays out of the record."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from latebloom.storage.outages import without_waiting
from latebloom.storage.state import SweepState

FILE = ".progress"


@dataclass(frozen=True)
class Progress:
    time: float  # when it was guessed
    seconds_left: float | None  # with the finalists' reruns; None until there is a pace to go by
    trials: int | None  # that the search will have started in the end; None if only its budget limits them
    is_searching: bool  # False once it has come to the finalists


def write_progress(state: SweepState, progress: Progress) -> None:
    with suppress(OSError), without_waiting():  # If storage is failing, the journal says so.
        state.folder.write(FILE, json.dumps(asdict(progress)).encode())


def remove_progress(state: SweepState) -> None:
    with suppress(OSError), without_waiting():
        state.folder.remove(FILE)


def read_progress(state: SweepState) -> Progress | None:
    """None unless it is of the run that is under way. A killed one leaves its file behind."""
    if state.status != "running":
        return None
    try:
        with without_waiting():
            progress = Progress(**json.loads(state.folder.read(FILE)))
    except (OSError, ValueError, TypeError):
        return None
    return progress if progress.time >= state.opened else None
