"""Loading a large library without the garbage collector, which takes a fifth of the time and finds next to nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Not for the user's code, whose garbage may be large."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _age_all_objects()
            gc.enable()


def _age_all_objects() -> None:
    """Move them to the oldest generation at once. They would otherwise be examined in each on their way there."""
    if not gc.get_freeze_count():  # What someone else has frozen stays so.
        gc.freeze()
        gc.unfreeze()
