"""The parent run's description, in Markdown in which users' text stays text."""

import re

from latebloom.results.formatting import describe_status, status_note, winner_word
from latebloom.results.ladder import ladder_with_target
from latebloom.results.ladder_summary import target_settings
from latebloom.results.report import FILE as REPORT
from latebloom.results.selection import Selection, reproduce_command
from latebloom.results.widening import split_off_command
from latebloom.storage.state import SweepState

_LONGEST_COMMAND = 2000
# Besides Markdown's own marks: what MLflow's renderer would turn into a link, a mention or an emoji.
_MARKS = re.compile(r"[\\`*\[\]<>&|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+=]")


def _plain(text: str) -> str:
    """Entities rather than backslashes, of which the renderer knows only some."""
    return _MARKS.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def note(state: SweepState, selection: Selection, model: str, has_report: bool) -> str:
    """MLflow shows only the start until it is expanded, so the verdict comes first."""
    said = [selection.verdict, *selection.warnings, state.detail[:500]]
    if ladder := ladder_with_target(state):
        said[:1] = [ladder.verdict, *target_settings(ladder), *(ladder.target.stage.warnings if ladder.target else ())]
    said += [describe_status(state), status_note(state) or "", state.findings or ""]
    if has_report:
        said.append(f"{REPORT}, under Artifacts, shows which values did well and what to try next.")
    command = reproduce_command(state, selection.winner) if selection.winner else None
    parts = []
    for text in filter(None, said):
        prose, code = split_off_command(text)
        parts.append(_with_code(prose, code) if code else _plain(prose))
    for lead, offered in ((f"To train the {winner_word(state)} alone:", command), ("Its model:", model)):
        if offered and len(offered) < _LONGEST_COMMAND:
            parts.append(_with_code(lead, offered))
    return "\n\n".join(parts)


def _with_code(lead: str, code: str) -> str:
    """A block of code would not wrap, and would push the run's metrics off the page."""
    if not code.isprintable() or "  " in code:  # Within a line, Markdown would change such a command.
        return f"{_plain(lead)} see {REPORT}."
    fence = "`" * (1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{_plain(lead)} {fence} {code} {fence}"
