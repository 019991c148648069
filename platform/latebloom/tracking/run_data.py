"""What MLflow's runs show of a sweep and its trials: statuses, params, tags and metrics."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mlflow.entities import Metric

from latebloom.config.differences import flattened
from latebloom.config.loop_settings import CHANGEABLE
from latebloom.results.formatting import winner_word
from latebloom.results.leaderboard import finalist_standing
from latebloom.results.selection import Selection
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState
from latebloom.tracking.names import RERUNS, STATE, safe_key


def run_status(trial: TrialState, live: bool) -> str:
    if trial.status.is_active:
        return "RUNNING" if live else "KILLED"
    if trial.status is TrialStatus.INTERRUPTED:
        return "KILLED"
    return "FAILED" if trial.status.is_failed and trial.status is not TrialStatus.RULED_OUT else "FINISHED"


def role(trial: TrialState) -> str:
    if trial.member_of:
        return "member"
    return "rerun" if trial.rerun_of else "trial"


def trial_params(trial: TrialState) -> dict[str, Any]:
    """MLflow's params can never change. So they wait for those that the task derives, and leave out the horizon."""
    if not (trial.parameters or trial.evaluations or trial.status.is_failed):
        return {}
    loop = {key: value for key, value in trial.loop.items() if f"loop.{key}" not in CHANGEABLE}
    return flattened(trial.params) | flattened(loop, "loop.")


def standing_tags(
    state: SweepState, trial: TrialState, selection: Selection, live: bool, is_on_front: bool
) -> dict[str, Any]:
    is_first = trial is selection.winner
    label = "interrupted" if trial.status.is_active and not live else trial.status_label
    if is_first:
        label = f"★ {winner_word(state)}, {label}"
    tags = {"winner": is_first and not live, STATE: label}
    if state.sweep["search"]["confirm"] and role(trial) == "trial":
        tags[RERUNS] = _on_fresh_seeds(trial, selection)
    if state.goal.others:
        tags["front"] = is_on_front
    if state.goal.constraints:
        tags["feasible"] = trial.best is not None
    return tags


def _on_fresh_seeds(trial: TrialState, selection: Selection) -> str:
    for finalist in selection.finalists:
        if finalist.trial == trial.name:
            mean = f"mean {finalist.interval.mean:.5g}" if finalist.interval else ""
            return ", ".join(filter(None, [mean, finalist_standing(finalist, finalist is selection.finalists[0])]))
    return ""


def trial_tags(trial: TrialState) -> dict[str, Any]:
    tags = {
        "role": role(trial),
        "trial": trial.name,
        "state": trial.status.state,
        "reason": trial.reason or "",
        "detail": trial.detail,
        "epochs": trial.epochs,
    }
    if "seed" in trial.loop:
        tags["seed"] = trial.loop["seed"]
    if trial.parameters:
        tags["parameters"] = trial.parameters
    if trial.rerun_of:
        tags["confirms"] = trial.rerun_of
    if trial.member_of:
        tags["member_of"] = trial.member_of
    return tags


def trial_metrics(state: SweepState, trial: TrialState, after_epoch: int) -> Iterator[Metric]:
    """With the record's own times, as MLflow stores an identical entry once."""
    every_norm = state.sweep["tracking"].get("weight_norms")
    improved_at = {evaluation.epoch for evaluation in trial.improvements}
    for evaluation in trial.evaluations:
        if evaluation.epoch <= after_epoch:
            continue
        metrics = trial.all_metrics(evaluation) if every_norm else evaluation.metrics
        if evaluation.epoch in improved_at:
            names = (state.metric, *state.goal.also_needs)
            metrics = metrics | {f"best/{name}": metrics[name] for name in names if name in metrics}
        for name, value in metrics.items():
            yield Metric(safe_key(name), value, int(evaluation.time * 1000), evaluation.epoch)
    if trial.test and trial.best:
        tested = trial.checkpoints.get(trial.test.checkpoint) or trial.best
        for name, value in trial.test.metrics.items():
            yield Metric(safe_key(name), value, int(trial.test.time * 1000), tested.epoch)


def sweep_metrics(state: SweepState, selection: Selection, shown: Mapping[str, float]) -> list[Metric]:
    """Those that differ from what the parent run shows. MLflow takes none back, so a former winner's become NaN."""
    values = dict(state.baselines or {})
    winner = selection.winner
    if selection.finalists and (interval := selection.finalists[0].interval):
        values[f"fresh_seeds/{state.metric}"] = interval.mean
    if winner and winner.best_value is not None:
        values |= {f"best/{state.metric}": winner.best_value, **winner.test_metrics}
    outdated = dict.fromkeys((key for key in shown if key.startswith(("best/", "fresh_seeds/", "test/"))), math.nan)
    wanted = outdated | {safe_key(name): value for name, value in values.items()}
    # MLflow shows the value with the highest step, and of those the latest.
    step = sum(len(trial.evaluations) for trial in state.trials.values())
    time = int(state.updated * 1000)
    return [Metric(key, value, time, step) for key, value in wanted.items() if repr(shown.get(key)) != repr(value)]
