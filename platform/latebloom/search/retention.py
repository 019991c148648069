"""Which checkpoints may go."""

import re

from latebloom.config.sweep import Keep
from latebloom.results.ranking import ranked
from latebloom.results.selection import select_winner
from latebloom.storage.state import SweepState, TrialState
from latebloom.worker.protocol import Message


def superseded(trial: TrialState, saved: Message) -> list[str]:
    """Earlier bests and lasts, once a new last is stored."""
    if saved["name"] != saved["last"]:
        return []
    needed = (trial.last_checkpoint, trial.marked_best, trial.best_checkpoint)
    return [name for name in trial.checkpoints if not name.startswith("epoch_") and name not in needed]


def surplus(state: SweepState, keep: Keep) -> dict[str, list[str]]:
    """What to remove, from the worst trial up, to meet `keep`.

    Never a checkpoint of a trial that has won or may yet win as it stands, nor one that a trial needs to go on.
    """
    size = sum(saved["bytes"] for trial in state.trials.values() for saved in trial.checkpoints.values())
    excess = size - (keep.gigabytes or float("inf")) * 1e9
    if keep.trials is None and excess <= 0:
        return {}
    ranking, confirm = ranked(state), state.sweep["search"]["confirm"]
    usable, contenders = [trial for trial in ranking if trial.usable], confirm["top"] if confirm else 1
    # A leader that is still training may fail, which would leave the win to the best that has ended.
    over = [trial for trial in usable if trial.state == "ended" and trial.reason != "interrupted"]
    winner = select_winner(state).winner
    safe = {trial.name for trial in [*usable[:contenders], *over[:contenders], *([winner] if winner else [])]}
    order = [*ranking, *(trial for trial in state.trials.values() if trial.confirms)]
    removals = {}
    for place, trial in reversed(list(enumerate(order))):
        if trial.name in safe or (excess <= 0 and (keep.trials is None or place < keep.trials)):
            continue
        goes_on = trial.state != "ended" or trial.reason == "interrupted"
        needed = {*trial.resumable_from()[:1], trial.last_checkpoint, trial.best_checkpoint} if goes_on else set()
        if trial.state != "running" and (names := [name for name in trial.checkpoints if name not in needed]):
            removals[trial.name] = names
            excess -= sum(trial.checkpoints[name]["bytes"] for name in names)
    return removals


def remove_strays(state: SweepState) -> None:
    """Checkpoints that a crash left on storage but not in the record. Call it before any worker starts."""
    for name in state.folder.names("trials"):
        trial = state.trials.get(name)
        if trial is None:
            if re.fullmatch(r"t\d{4,}(-s\d+)?", name):
                state.folder.remove(f"trials/{name}")
        elif state.folder.path or trial.state == "running":  # Listing every trial in an object store is slow.
            for found in state.folder.names(f"trials/{name}"):
                if found.startswith(("epoch_", "step_")) and found not in trial.checkpoints:
                    state.folder.remove(f"trials/{name}/{found}")
