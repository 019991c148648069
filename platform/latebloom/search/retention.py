"""Which checkpoints may go."""

import math
import re

from latebloom.config.sweep import Keep
from latebloom.results.ranking import ranked
from latebloom.results.selection import select_winner
from latebloom.storage.events import CheckpointSaved
from latebloom.storage.state import SweepState, TrialState


def superseded(trial: TrialState, saved: CheckpointSaved) -> list[str]:
    """Earlier bests and lasts, once a new last is stored."""
    if saved.name != saved.last:
        return []
    needed = (trial.last_checkpoint, trial.marked_best, trial.best_checkpoint)
    return [name for name in trial.checkpoints if not name.startswith("epoch_") and name not in needed]


def surplus(state: SweepState, keep: Keep) -> dict[str, list[str]]:
    """What to remove, from the worst trial up, to meet `keep`.

    Never a checkpoint of a trial that has won or may yet win as it stands, nor one that a trial needs to go on.
    """
    stored_bytes = sum(saved.bytes for trial in state.trials.values() for saved in trial.checkpoints.values())
    excess_bytes = stored_bytes - (keep.gigabytes or math.inf) * 1e9
    if keep.trials is None and excess_bytes <= 0:
        return {}
    ranking = ranked(state)
    contenders = _contenders(state, ranking)
    removals = {}
    for place, trial in reversed(list(enumerate([*ranking, *state.reruns]))):
        beyond_count = keep.trials is not None and place >= keep.trials
        if trial.name in contenders or not (beyond_count or excess_bytes > 0):
            continue
        if names := _removable(trial):
            removals[trial.name] = names
            excess_bytes -= sum(trial.checkpoints[name].bytes for name in names)
    return removals


def _contenders(state: SweepState, ranking: list[TrialState]) -> set[str]:
    confirm = state.sweep["search"]["confirm"]
    count = confirm["top"] if confirm else 1
    usable = [trial for trial in ranking if trial.usable]
    # A leader that is still training may fail, which would leave the win to the best that has finished.
    finished = [trial for trial in usable if trial.status.is_finished]
    names = {trial.name for trial in [*usable[:count], *finished[:count]]}
    if winner := select_winner(state).winner:
        names.add(winner.name)
    return names


def _removable(trial: TrialState) -> list[str]:
    if trial.status.is_active:
        return []
    if trial.status.is_finished:
        return list(trial.checkpoints)
    needed = {*trial.resumable_from()[:1], trial.last_checkpoint, trial.best_checkpoint}
    return [name for name in trial.checkpoints if name not in needed]


def remove_strays(state: SweepState) -> None:
    """Checkpoints that a crash left on storage but not in the record. Call it before any worker starts."""
    for name in state.folder.names("trials"):
        trial = state.trials.get(name)
        if trial is None:
            if re.fullmatch(r"t\d{4,}(-s\d+)?", name):
                state.folder.remove(f"trials/{name}")
        elif state.folder.path or trial.status.is_active:  # Listing every trial in an object store is slow.
            for found in state.folder.names(f"trials/{name}"):
                if found.startswith(("epoch_", "step_")) and found not in trial.checkpoints:
                    state.folder.remove(f"trials/{name}/{found}")
