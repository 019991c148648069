"""What `latebloom train` makes of --trial and --pdb."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from latebloom.config.sweep import Sweep
from latebloom.config.sweep_file import read_sweep, shipped_sweeps
from latebloom.errors import InputError
from latebloom.search.repeating import changes_among, find_run, repeat_of
from latebloom.storage.deletion import is_sweep
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState

_NO_TIMEOUT = 10**9  # seconds


@dataclass(frozen=True)
class Repeat:
    sweep: Sweep
    original: TrialState
    home: str  # where its relative paths start
    note: str  # for the user


def read_repeat(source: str, overrides: Sequence[str], root: Store, trial: str) -> Repeat:
    """`source` is a sweep file, a sweep's name or a shipped sweep, in that order."""
    is_renamed = any(override.startswith("name=") for override in overrides)
    is_name = not (os.path.isfile(source) or is_renamed or source.endswith((".yaml", ".yml")))
    if is_name and source in shipped_sweeps():
        is_name = is_sweep(root / source)
    file = None if is_name else read_sweep(source, overrides)
    state = read_state(root, file.name if file else source)
    original = find_run(state, trial)
    changes = changes_among(state, overrides)
    sweep = repeat_of(state, original, file, changes)
    changed = f", and with {' '.join(changes)}" if changes else ""
    note = f"Training {trial} of {state.name} again, as t0001 of {sweep.name}, with the code as it is now{changed}."
    home = state.task.home if is_name and os.path.isdir(state.task.home) else os.getcwd()
    return Repeat(sweep, original, home, note)


def for_debugger(sweep: Sweep, original: TrialState | None) -> Sweep:
    """In this process, and with no time limit on a look around."""
    if sweep.script:
        line = f": {original.command_line}" if original and original.command_line else "."
        raise InputError(
            "--pdb cannot reach a command, which runs in processes of its own. Leave it out, or run the script "
            f"yourself with `python -m pdb`{line}"
        )
    if sweep.resources.workers > 1:
        print(
            f"--pdb trains on one worker in place of {sweep.resources.workers}. Numbers may differ, and a fault that "
            "needs several will not show.",
            file=sys.stderr,
        )
    overrides = ["resources.workers=1", f"search.timeout={_NO_TIMEOUT}"]
    debugged = read_sweep(sweep, overrides)
    if original is None:  # Plain `train` keeps its results.
        debugged = debugged.model_copy(update={"name": f"{sweep.name}-pdb"})
    return debugged
