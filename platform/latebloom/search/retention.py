"""Which checkpoints may go."""

import re

from latebloom.config.sweep import Keep
from latebloom.results.confirmation import compare_reruns
from latebloom.results.front import front
from latebloom.results.ranking import has_every_rerun, ranked
from latebloom.search.frozen_cleanup import remove_stray_frozen_files
from latebloom.storage.events import CheckpointSaved
from latebloom.storage.links import remove_stale_links
from latebloom.storage.state import OWN_FILES, SweepState
from latebloom.storage.trial_state import TrialState


def superseded(trial: TrialState, saved: CheckpointSaved) -> list[str]:
    """Earlier bests and lasts, once a new last is stored."""
    if saved.name != saved.last:
        return []
    needed = (trial.last_checkpoint, trial.marked_best, trial.best_checkpoint)
    return [name for name in trial.checkpoints if not name.startswith("epoch_") and name not in needed]


def surplus(state: SweepState, keep: Keep) -> dict[str, list[str]]:
    """What to remove to meet `keep.trials`. `DiskBound` sees to `keep.gigabytes`.

    Never a checkpoint of a trial that has won or may yet win as it stands, nor one that a trial needs to go on.
    """
    if keep.trials is None:
        return {}
    ranking = ranked(state)
    usable = [trial for trial in ranking if trial.usable]
    # A leader that is still training may fail, which would leave the win to the best that has finished.
    finished = [trial for trial in usable if trial.status.is_finished]
    count = finalist_count(state)
    contenders = {trial.name for trial in [*possible_winners(state, usable), *finished[:count], *front(state)]}
    removals = {}
    for trial in [*ranking, *state.reruns][keep.trials :]:
        for run in trial.runs if trial.name not in contenders else ():
            is_done = run.status.is_finished
            if not run.status.is_active and (names := list(run.checkpoints) if is_done else spare(run)):
                removals[run.name] = names
    return removals


def finalist_count(state: SweepState) -> int:
    confirm = state.sweep["search"]["confirm"]
    return confirm["top"] if confirm else 1


def possible_winners(state: SweepState, usable: list[TrialState]) -> list[TrialState]:
    """Of trials in order of merit: the finalists, and the best of any that were finalists before."""
    count = finalist_count(state)
    former = [trial for trial in usable[count:] if has_every_rerun(state, trial)]
    return [*usable[:count], *(state.whole(each.trial) for each in compare_reruns(state, former)[:1])]


def spare(trial: TrialState) -> list[str]:
    """The checkpoints that are neither its best nor needed to go on."""
    needed = {*trial.resumable_from()[:1], trial.last_checkpoint, trial.best_checkpoint}
    return [name for name in trial.checkpoints if name not in needed]


def remove_own_files(state: SweepState, trial: TrialState) -> None:
    state.trial_folder(trial.name).remove(f"{OWN_FILES}.json")  # their index in an object store
    state.trial_folder(trial.name).remove(OWN_FILES)


def remove_strays(state: SweepState) -> None:
    """Files that a crash left on storage but not in the record. Call it while no worker has a trial."""
    remove_stray_frozen_files(state)
    for name in state.folder.names("trials"):
        trial = state.trials.get(name)
        if trial is None:
            if re.fullmatch(r"t\d{4,}(-s\d+)?(-m\d+)?", name):
                state.folder.remove(f"trials/{name}")
        elif state.folder.path or trial.status.is_active:  # Listing every trial in an object store is slow.
            for found in state.folder.names(f"trials/{name}"):
                if found.startswith(("epoch_", "step_")) and found not in trial.checkpoints:
                    state.folder.remove(f"trials/{name}/{found}")
                elif found == OWN_FILES and trial.has_lost_files and not trial.checkpoints:
                    remove_own_files(state, trial)
            remove_stale_links(state, name)
