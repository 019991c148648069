"""What the runs of an averaged trial say about its mean."""

import math

from latebloom.config.averaging import averaged_values
from latebloom.results.confirmation import Interval, compare, interval
from latebloom.results.front import values_at_best
from latebloom.storage.averaged import evaluation_from
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_RIVALS = 3  # that the winner is compared with


def member_values(state: SweepState, trial: TrialState) -> list[float]:
    """Each run's value at the best epoch of their mean."""
    if trial.best_epoch is None:
        return []
    evaluations = (evaluation_from(run, trial.best_epoch) for run in trial.members)
    return [evaluation.metrics.get(state.metric, math.nan) for evaluation in evaluations if evaluation]


def member_interval(state: SweepState, trial: TrialState) -> Interval | None:
    values = member_values(state, trial)
    return interval(values) if len(values) > 1 else None


def tied_with_winner(state: SweepState, ranking: list[TrialState]) -> list[str]:
    """Of the runners-up, those that cannot be told from the first, run for run."""
    leaders = [trial for trial in ranking[: 1 + _RIVALS] if trial.usable]
    compared = compare({trial.name: list(member_values(state, trial)) for trial in leaders}, state.sign)
    # Among equal means, rounding can put another first.
    return [each.trial for each in compared if (each.tied or each is compared[0]) and each.trial != ranking[0].name]


def describe_model(state: SweepState, winner: TrialState) -> str | None:
    """For a mean, whose own figures are no single model's."""
    run = winner.model_run
    if not winner.members or run.best_checkpoint is None:
        return None
    scores = {state.metric: run.best_value or 0.0, **run.test_metrics}
    listed = ", ".join(f"{name} {value:.5g}" for name, value in scores.items())
    return f"{run.name} at epoch {run.best_epoch}, its own best, with {listed}"


def model_warning(state: SweepState, winner: TrialState) -> list[str]:
    run = winner.model_run
    broken = state.goal.broken(values_at_best(run)) if winner.members and run.best_checkpoint else []
    if not broken:
        return []
    return [
        f"The winner's mean meets the constraints, but its model, that of {run.name}, does not: {'; '.join(broken)}. "
        "Load another of result.best.members, or train the configuration again."
    ]


def averaging_warnings(state: SweepState) -> list[str]:
    """A key that changes nothing makes each run a copy, and the interval falsely narrow."""
    trials = [trial for trial in state.searched_trials if len(trial.members) > 1 and trial.usable]
    listed = averaged_values(state.sweep["search"].get("average_over", {})) if trials else {}
    warnings = []
    for key, values in listed.items():
        if len(values) > 1 and not any(_changes_results(state, trial, key) for trial in trials):
            remedy = "Make the code use it."
            if key.endswith("seed") and key != "loop.seed":
                remedy = "To vary the seed, average over loop.seed."
            elif key == "loop.seed" and state.pausing:
                remedy = "If the code sets a seed of its own, use trial.seed, or {seed} in a command."
            warnings.append(
                f"{key} is averaged over, but runs that differ in it have the same {state.metric} to the last digit, "
                f"so the interval says nothing of chance. {remedy}"
            )
    return warnings


def _changes_results(state: SweepState, trial: TrialState, key: str) -> bool:
    curves: dict[str, str] = {}
    for run in trial.members:
        rest = repr([item for item in run.point.items() if item[0] != key])
        curve = repr([each.metrics.get(state.metric) for each in run.evaluations if each.epoch <= trial.epochs])
        if curves.setdefault(rest, curve) != curve:
            return True
    return False
