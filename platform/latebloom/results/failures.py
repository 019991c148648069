"""Telling whether failures are one and the same."""

import re

from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState


def signature(detail: str, traceback: str | None) -> tuple[str, ...]:
    """Where it failed and with what kind of exception. The message is left out, as it may hold the trial's values."""
    frames = [line for line in (traceback or "").splitlines() if line.startswith("  File ")]
    if not frames:
        return (without_numbers(detail),)
    place = frames[-1].rpartition("/")[2]  # Each node of a cluster has the code in another folder.
    return place, detail.partition(":")[0]


def without_numbers(text: str) -> str:
    return re.sub(r"\d[\d.e+-]*", "0", text)


def distinct_errors(state: SweepState) -> list[list[TrialState]]:
    """Of every run, so with the finalists' reruns and the members of a mean. The commonest comes first."""
    groups: dict[tuple[str, ...], list[TrialState]] = {}
    for run in state.trials.values():
        if run.status is TrialStatus.ERROR:
            groups.setdefault(signature(run.detail, run.traceback), []).append(run)
    return sorted(groups.values(), key=lambda runs: -len(runs))
