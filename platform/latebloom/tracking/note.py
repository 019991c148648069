"""The parent run's description, in Markdown in which users' text stays text."""

import re

from latebloom.results.formatting import count_trials
from latebloom.results.ladder import ladder_with_target
from latebloom.results.ladder_summary import target_settings
from latebloom.results.selection import Selection, reproduce_command
from latebloom.storage.state import SweepState

# Besides Markdown's own marks: what MLflow's renderer would turn into a link, a mention or an emoji.
_MARKS = re.compile(r"[\\`*\[\]<>&|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+=]")


def _plain(text: str) -> str:
    """Entities rather than backslashes, of which the renderer knows only some."""
    return _MARKS.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def note(state: SweepState, selection: Selection, model: str) -> str:
    """MLflow shows only the start until it is expanded, so the verdict comes first."""
    said = [selection.verdict, *selection.warnings, state.detail[:500], state.findings or "", f"{count_trials(state)}."]
    if ladder := ladder_with_target(state):
        said[:1] = [ladder.verdict, *target_settings(ladder), *(ladder.target.stage.warnings if ladder.target else ())]
    parts = [_plain(text) for text in said if text]
    command = reproduce_command(state, selection.winner) if selection.winner else None
    for lead, code in (("To train the winner alone:", command), ("Its model:", model)):
        if code and len(code) < 2000:
            parts += [lead, "\n".join(f"    {line}" for line in code.splitlines())]
    return "\n\n".join(parts)
