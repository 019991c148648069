"""What a task's own MLflow calls logged, as params, tags and metrics that leave latebloom's own alone."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

from mlflow.entities import Metric

from latebloom.storage.events import LoggedMetric, TrialEnded, TrialPaused, TrialStarted
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import LogEvent, TrialState
from latebloom.tracking.names import PARENT_RUN, RERUNS, STATE, safe_key, safe_value

_OUR_TAGS = {
    *("role", "trial", "state", "reason", "detail", "winner", "epochs", "seed", "parameters", "confirms"),
    *(RERUNS, STATE, PARENT_RUN, "mlflow.runName", "mlflow.source.git.commit"),
}
_SPLITS = ("train", "full_train", "val", "test")
_LAST_STEP = 2**63 - 1


def is_ready(trial: TrialState) -> bool:
    """Which names are ours is not known before the first evaluation, and MLflow takes no param or metric back."""
    return bool(trial.evaluations) or not trial.status.is_active


def params_and_tags(trial: TrialState, our_params: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """A param keeps its first value, and a tag gives its latest if that differs."""
    params: dict[str, str] = {}
    tags: dict[str, str] = {}
    for event in trial.logged:
        for key, value in event.params.items():
            if key in our_params and value in (str(our_params[key]), safe_value(our_params[key])):
                continue
            name = f"task.{key}" if key in our_params or key.startswith("loop.") else key
            if params.setdefault(name, value) != value or f"latest.{name}" in tags:
                tags[f"latest.{name}"] = value
        for key, value in event.tags.items():
            is_ours = key in _OUR_TAGS or key.startswith(("latebloom.", "version."))
            tags[f"task.{key}" if is_ours else key] = value
    return params, tags


def our_metrics(state: SweepState) -> set[str]:
    """Those that the sweep has reported, and those that it yet may."""
    names = {state.metric, f"best/{state.metric}", "train/loss"}
    for trial in state.trials.values():
        for evaluation in [*trial.evaluations[:1], *trial.evaluations[-1:]]:
            names.update(evaluation.metrics)
        names.update(trial.test_metrics)
    scored = {name.partition("/")[2] for name in names if name.partition("/")[0] in _SPLITS}
    return names | {f"{split}/{name}" for split in ("full_train", "test") for name in scored}


def metrics(trial: TrialState, ours: Collection[str], already_sent: int) -> Iterator[Metric]:
    """Of the events after the first `already_sent`. Their times follow from the record, so a replay adds nothing."""
    last_time: dict[str, int] = {}
    for place, entry in _without_repeats(trial):
        # MLflow orders the values of one step by time, and merges equal ones of one time.
        time = max(int(trial.logged[place].time * 1000), last_time.get(entry.name, 0) + 1)
        last_time[entry.name] = time
        if place >= already_sent:
            name = f"task/{entry.name}" if entry.name in ours else entry.name
            yield Metric(safe_key(name), entry.value, time, max(-_LAST_STEP, min(entry.step, _LAST_STEP)))


def _without_repeats(trial: TrialState) -> Iterator[tuple[int, LoggedMetric]]:
    """Each entry with its event's place. As with evaluations, of what a retry repeats the first recorded stands."""
    starts = [event.time for event in trial.log if isinstance(event, TrialStarted)]
    retries = {
        event.time
        for before, event in pairwise(trial.log)
        if isinstance(event, TrialStarted) and _was_cut_short(trial, before, event)
    }
    latest: dict[tuple[str, int], tuple[int, float]] = {}  # the job and the value, by name and step
    first_job: dict[tuple[str, int, float], int] = {}
    for place, event in enumerate(trial.logged):
        job = bisect_right(starts, event.time)
        is_retry = job > 0 and starts[job - 1] in retries
        for entry in event.metrics:
            last_job, last_value = latest.get((entry.name, entry.step), (job, 0.0))
            if last_job < job and (last_value == entry.value or (is_retry and entry.step != 0)):
                continue
            # Step 0 is also that of a call that gives none, so there only its value shows a repeat.
            if first_job.setdefault((entry.name, entry.step, entry.value), job) < job and is_retry:
                continue
            latest[entry.name, entry.step] = (job, entry.value)
            yield place, entry


def _was_cut_short(trial: TrialState, before: LogEvent, start: TrialStarted) -> bool:
    match before:
        case TrialPaused():
            return False
        case TrialEnded():
            return before.reason != "max_epochs"
        case TrialStarted():  # Either its driver died, or it reached its epoch and was told to go on.
            return not any(each.epoch >= before.until and each.time <= start.time for each in trial.evaluations)
    return True
