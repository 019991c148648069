"""A log.txt for each trial: its events, for people to read."""

import time
from collections.abc import Iterable

from latebloom.storage.events import STORED_KINDS, Evaluated, PassSummary, TrialEnded, TrialPaused, TrialStarted
from latebloom.storage.state import LogEvent, SweepState, TrialState


def write_logs(state: SweepState, trials: Iterable[TrialState]) -> None:
    for trial in trials:
        events: list[LogEvent | Evaluated] = [*trial.log, *trial.evaluations]
        events.sort(key=lambda event: event.time)
        text = "".join(line for event in events for line in _lines(event, state.metric))
        state.trial_folder(trial.name).write("log.txt", text.encode(errors="backslashreplace"))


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
