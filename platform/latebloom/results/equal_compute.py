"""What a search has spent, and how it stood when it had spent less."""

from typing import Literal

from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState

Unit = Literal["seconds", "epochs"]
UNITS: tuple[Unit, ...] = ("seconds", "epochs")


def spent(state: SweepState, unit: Unit) -> float:
    """As a budget counts it: over all workers, and without confirmation."""
    return state.worker_seconds if unit == "seconds" else state.epochs_trained


def fair_unit(a: SweepState, b: SweepState) -> tuple[Unit, str]:
    """The unit in which to cut, and why."""
    if not (a.worker_seconds and b.worker_seconds):
        return "epochs", "one sweep has recorded no time"
    if any(a.sweep["resources"].get(key) != b.sweep["resources"].get(key) for key in ("cpus", "gpus")):
        return "epochs", "the workers had different CPUs or GPUs, so their seconds are not alike"
    return "seconds", "they allow for models of different cost, if the machines were alike"


def cut_back(state: SweepState, unit: Unit, budget: float) -> SweepState:
    """The sweep just before it spent more than `budget`. That is `state` itself if it never has."""
    if spent(state, unit) <= budget:
        return state
    cut = SweepState(state.folder)
    ahead = SweepState(state.folder)  # by one event, as applying one cannot be undone
    for event in RecordReader(state.folder).read():
        ahead.apply(event)
        if ahead.id == state.id and spent(ahead, unit) > budget:  # Under an earlier id, the sweep started over.
            break
        cut.apply(event)
    return cut
