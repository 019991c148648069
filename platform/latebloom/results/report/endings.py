"""Why trials paused or ended, as the report lists it."""

from dataclasses import dataclass

from latebloom.results.commands import repeat_command
from latebloom.results.failures import distinct_errors, without_numbers
from latebloom.results.formatting import listed
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

_MOST_EXAMPLES = 4
_MOST_NAMES = 12
_LONGEST_MESSAGE = 600
_LONGEST_TRACEBACK = 8000


@dataclass(frozen=True)
class Example:
    trial: str
    more: int  # how many other trials ended with the same words, but for their numbers
    detail: str


@dataclass(frozen=True)
class Ending:
    name: str
    count: int
    epochs: int
    examples: list[Example]


@dataclass(frozen=True)
class Error:
    trial: str  # the first to meet it, whose message and traceback these are
    others: str
    message: str
    traceback: str | None
    command: str | None


def endings(ranking: list[TrialState]) -> list[Ending]:
    """Errors have no examples here, as `errors` lists each."""
    groups: dict[str, list[TrialState]] = {}
    for trial in ranking:
        if not trial.status.is_active:
            groups.setdefault(trial.status_label, []).append(trial)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    return [
        Ending(name, len(trials), sum(trial.epochs for trial in trials), _examples(trials))
        for name, trials in largest_first
    ]


def _examples(trials: list[TrialState]) -> list[Example]:
    alike: dict[str, list[TrialState]] = {}
    for trial in trials:
        if trial.detail and trial.status is not TrialStatus.ERROR:
            alike.setdefault(without_numbers(trial.detail), []).append(trial)
    commonest = sorted(alike.values(), key=lambda group: -len(group))[:_MOST_EXAMPLES]
    return [Example(first.name, len(others), first.detail[:_LONGEST_MESSAGE]) for first, *others in commonest]


def errors(state: SweepState) -> list[Error]:
    found = []
    for first, *rest in distinct_errors(state):
        others = listed([run.name for run in rest], _MOST_NAMES) if rest else ""
        traceback = first.traceback and first.traceback[-_LONGEST_TRACEBACK:]
        command = repeat_command(state, first.name, from_here=False)
        found.append(Error(first.name, others, first.detail[:_LONGEST_MESSAGE], traceback, command))
    return found
