"""A log.txt for each trial: its events and then what it has printed, for people to read."""

import time
from collections.abc import Iterable

from latebloom.storage.events import STORED_KINDS, Evaluated, PassSummary, TrialEnded, TrialPaused, TrialStarted
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_state import LogEvent, TrialState

LOG = "log.txt"
MOST_PRINTED_BYTES = 2_000_000  # Beyond that, the first and the last half are kept.
_HEADING = b"--- It printed: ---\n"
_GAP = b"[lines are left out here]\n"


def write_logs(state: SweepState, trials: Iterable[TrialState]) -> None:
    for trial in trials:
        events: list[LogEvent | Evaluated] = [*trial.log, *trial.evaluations]
        events.sort(key=lambda event: event.time)
        text = "".join(line for event in events for line in _lines(event, state.metric))
        folder = state.trial_folder(trial.name)
        _write(folder, text.encode(errors="backslashreplace").replace(_HEADING, b""), _read(folder)[1])


def add_printed(folder: Store, text: bytes) -> None:
    events, printed = _read(folder)
    _write(folder, events, shortened(printed + text))


def shortened(printed: bytes) -> bytes:
    if len(printed) <= MOST_PRINTED_BYTES:
        return printed
    half = (MOST_PRINTED_BYTES - len(_GAP)) // 2
    first = printed[:half].partition(_GAP)[0]
    return first[: first.rfind(b"\n") + 1] + _GAP + printed[-half:].partition(b"\n")[2]


def _read(folder: Store) -> tuple[bytes, bytes]:
    try:
        events, _, printed = folder.read(LOG).partition(_HEADING)
    except FileNotFoundError:
        return b"", b""
    return events, printed


def _write(folder: Store, events: bytes, printed: bytes) -> None:
    folder.write(LOG, events + _HEADING + printed if printed else events)


def _lines(event: LogEvent | Evaluated, metric: str) -> list[str]:
    passes = event.passes if isinstance(event, Evaluated | TrialPaused | TrialEnded) else ()
    sentences = [*map(_describe_passes, passes), _describe(event, metric)]
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event.time))
    return [f"{stamp} {sentence}\n" for sentence in sentences]


def _describe_passes(passes: PassSummary) -> str:
    if passes.first_epoch == passes.last_epoch:
        epochs = f"epoch {passes.first_epoch}"
    else:
        epochs = f"each of epochs {passes.first_epoch} to {passes.last_epoch}"
    return f"{epochs}: {passes.phase} pass of {passes.steps} steps, {passes.reason}"


def _describe(event: LogEvent | Evaluated, metric: str) -> str:
    match event:
        case Evaluated():
            return f"epoch {event.epoch}: {metric} {event.metrics.get(metric)}"
        case TrialStarted():
            return f"training up to epoch {event.until}"
        case TrialEnded():
            parts = [event.reason, event.detail, event.traceback]
        case _:
            parts = [event.detail]
    return ": ".join([STORED_KINDS[type(event)], *filter(None, parts)])
