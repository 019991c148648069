"""A tag by which MLflow lists trials as `latebloom status` does.

A rank would change for most trials whenever one moves up, and each change is a call. This changes only with the trial.
"""

import struct

from latebloom.results.ranking import merit
from latebloom.results.selection import Selection
from latebloom.storage.state import SweepState


def order_tags(state: SweepState, selection: Selection) -> dict[str, str]:
    """By trial. They are hexadecimal digits of one length, which every database's collation sorts alike."""
    numbers = {trial.name: number for number, trial in enumerate(state.searched_trials)}
    places = {finalist.trial: place for place, finalist in enumerate(selection.finalists)}
    # Before confirmation is complete, earlier finalists may have swapped places, and take each other's keys.
    owners = selection.ranking if places else selection.by_value
    tags = {}
    for trial, owner in zip(selection.ranking, owners, strict=True):
        key = (places.get(trial.name, float("inf")), *merit(state, owner), numbers[owner.name])
        tags[trial.name] = "".join(map(_sortable, key))
    return tags


def _sortable(number: float) -> str:
    """A float's bits are in its order once those of a negative one are inverted, and the sign bit of any other."""
    (bits,) = struct.unpack(">Q", struct.pack(">d", number + 0.0))  # The sum turns -0.0 into 0.0.
    return f"{bits ^ (2**64 - 1 if bits >> 63 else 2**63):016x}"
