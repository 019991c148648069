"""What `check` and `run` both say of a sweep."""

import math

from latebloom.config.sweep import Sweep
from latebloom.results.warnings import random_tpe_warning
from latebloom.samplers.base import TPE_STARTUP
from latebloom.search.points import shortfall, trial_limit
from latebloom.storage.events import Pausing

_FEWEST_FOR_TPE = 3 * TPE_STARTUP


def opening_notes(sweep: Sweep) -> list[str]:
    notes = [sweep.inferred_direction, shortfall(sweep)]
    if sweep.search.sampler == "tpe" and sweep.space.dimensions and not sweep.search.learn_from:
        trials = trial_limit(sweep)
        if trials < TPE_STARTUP + (sweep.search.concurrency or 1) * sweep.search.stack:
            notes.append(f"Warning: {random_tpe_warning(trials)}")
    notes.append(_tpe_suggestion(sweep))
    return [note for note in notes if note]


def _tpe_suggestion(sweep: Sweep) -> str | None:
    """Only where TPE gets to guide most trials, and has something to choose between."""
    if "sampler" in sweep.search.model_fields_set:
        return None
    drawn = [each for each in sweep.space.dimensions if each not in sweep.enumerated and not each.key.endswith("seed")]
    counts = [dimension.distribution.count or math.inf for dimension in drawn]
    trials = trial_limit(sweep)
    if trials < max(_FEWEST_FOR_TPE, 2 * (sweep.search.concurrency or 1)):
        return None
    is_open_ended = not sweep.search.trials
    if is_open_ended and not (sweep.search.budget.time or sweep.search.budget.worker_hours):  # one trial for each cell
        return None
    if math.prod(min(count, 1e6) for count in counts) < 2 * (_FEWEST_FOR_TPE if is_open_ended else trials):
        return None
    return "Tip: search.sampler=tpe learns from earlier trials, and usually beats the default, random, at this size."


def pausing_note(sweep: Sweep, pausing: Pausing) -> str:
    """For a function or a command."""
    trial = "trial" if sweep.script is None else "lb.current_trial()"
    if pausing == "checkpoint":
        return "Pausing: by checkpoint. A paused trial goes on from where it stopped."
    if pausing == "restart":
        return (
            "Pausing: by restart, as the code saves no state. A trial goes on in place while it ranks well, and starts "
            "again from the beginning if it is promoted later or its worker is lost. To resume from checkpoints, loop "
            f"over {trial}.epochs(model=model, optimizer=optimizer), or give your Trainer a LatebloomCallback and its "
            "resume_from."
        )
    remedy = f"give {sweep.metric} after each epoch"
    if sweep.has_one_result:
        remedy += ", and set loop.epochs to their number"
    return f"Pausing: none. Each trial runs to its end, and its last {sweep.metric} counts. To prune trials, {remedy}."
