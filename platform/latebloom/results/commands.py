"""Commands that the terminal and the pages offer for a sweep."""

import re
import shlex
from pathlib import Path

from latebloom.config.passwords import without_passwords
from latebloom.storage.state import SweepState
from latebloom.worker.code_history import has_no_file

_IS_A_REPEAT = re.compile(r".*-train-(pdb|t\d{4,}(-\w+)*)")


def command_on(verb: str, name: str, dir: str, tracking_uri: str | None = None) -> str:
    words = ["latebloom", verb, name]
    if dir != "runs":
        words += ["--dir", dir]
    if tracking_uri:
        words += ["--tracking-uri", without_passwords(tracking_uri)]
    return shlex.join(words)


def repeat_command(state: SweepState, trial: str, from_here: bool = True) -> str | None:
    """None where the command line cannot reach the code. A page is read elsewhere, so it always names the folder."""
    name = state.folder.name
    if has_no_file(state.task) or _IS_A_REPEAT.fullmatch(name):
        return None
    words = ["latebloom", "train", name, "--trial", trial]
    root = state.folder.parent
    if not from_here or root.path != Path("runs").absolute():
        words += ["--dir", str(root)]
    return shlex.join(words if "command" in state.sweep else [*words, "--pdb"])
