"""Schedulers by name."""

from latebloom.errors import InputError, nearest
from latebloom.schedulers.asha import Asha
from latebloom.schedulers.base import Scheduler
from latebloom.schedulers.median import Median
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.run_to_end import RunToEnd

SCHEDULERS = ("promote", "asha", "median", "none")


def make_scheduler(name: str, epochs: int, grace: int | None = None, factor: float | None = None) -> Scheduler:
    """`grace` and `factor` left as None take the scheduler's own defaults."""
    if name not in SCHEDULERS:
        raise InputError(f'there is no scheduler "{name}". {nearest(name, SCHEDULERS)}')
    if grace is not None and grace < 1:
        raise InputError(f"grace must be at least 1 epoch, got {grace}.")
    if factor is not None and not 1 < factor < float("inf"):
        raise InputError(f"factor must be a number above 1, got {factor:g}. Try 2 or 4.")
    if name == "promote":
        return Promote(epochs, grace, factor)
    if name == "none":
        return RunToEnd(epochs)
    if name == "asha":
        return Asha(epochs, grace, factor)
    if name == "median":
        return Median(epochs, grace)
    raise NotImplementedError(f'"{name}" is in SCHEDULERS, and make_scheduler has no branch for it.')
