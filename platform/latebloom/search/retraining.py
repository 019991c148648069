"""Epochs that a trial trains a second time, because the checkpoint that held them is gone."""

import math

from latebloom.results.warnings import is_repeated
from latebloom.storage.events import Evaluated, Retrained, TrialStarted, WarningRaised
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState
from latebloom.training.evaluation_schedule import is_power_of_two


def as_retrained(state: SweepState, evaluation: Evaluated, previous_epoch: int) -> Retrained:
    return Retrained(
        trial=evaluation.trial,
        epoch=evaluation.epoch,
        step=evaluation.step,
        epochs=max(evaluation.epoch - previous_epoch, 0),
        seconds=evaluation.seconds,
        value=evaluation.metrics.get(state.metric, math.nan),
    )


def unrepeatable_warning(state: SweepState, retrained: Retrained) -> WarningRaised | None:
    """For a trial whose checkpoints were removed. The few epochs that a lost worker repeats are let pass."""
    trial = state.trials[retrained.trial]
    if not trial.has_lost_weights:
        return None
    first = next((each for each in trial.evaluations if each.step == retrained.step), None)
    recorded = first.metrics.get(state.metric, math.nan) if first else math.nan
    if math.isnan(recorded) or is_repeated(recorded, retrained.value):
        return None
    if state.has_raised_horizon(trial):
        cause = "loop.epochs was raised in between, which changes a learning-rate schedule"
    else:
        cause = "Its code has been edited, or its training is not deterministic"
    return WarningRaised(
        topic="unrepeatable",
        text=f"{trial.name} lost its checkpoints and was trained again. It gave {state.metric} {retrained.value:.5g} "
        f"at epoch {retrained.epoch}, where it first gave {recorded:.5g}, so its curve joins two runs. {cause}. "
        "Raise the limits under keep, so that fewer trials are trained again.",
    )


def job_ends(trial: TrialState) -> list[int]:
    """The epochs at which a job of its has ended, with an evaluation."""
    ends = {event.until for event in trial.log if isinstance(event, TrialStarted)}
    return sorted(ends & {evaluation.epoch for evaluation in trial.evaluations})


def next_stop(state: SweepState, trial: TrialState, epoch: int, until: int) -> int:
    """A task is evaluated where a job ends, so it must stop where it first did to find the same best and endings."""
    if state.pausing or epoch >= trial.epochs:
        return until
    stops = job_ends(trial)
    return min((stop for stop in stops if epoch < stop < until and not is_power_of_two(stop)), default=until)
