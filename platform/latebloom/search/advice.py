"""What can be said of a sweep before anything has trained. `check` and `run` both say it."""

from latebloom.config.sweep import Sweep
from latebloom.results.warnings import random_tpe_warning
from latebloom.samplers.base import TPE_STARTUP
from latebloom.search.points import shortfall, trial_limit


def opening_notes(sweep: Sweep) -> list[str]:
    notes = [sweep.inferred_direction, shortfall(sweep)]
    if sweep.search.sampler == "tpe" and sweep.space.dimensions:
        trials = trial_limit(sweep)
        if trials < TPE_STARTUP + (sweep.search.concurrency or 1):
            notes.append(f"Warning: {random_tpe_warning(trials)}")
    return [note for note in notes if note]
