"""Gives a user's Ray Tune scheduler the record's trials as Tune's results."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.own_objects import OwnObject
from latebloom.config.sweep import Sweep
from latebloom.config.validation import check
from latebloom.config.values import copied
from latebloom.schedulers.base import Scheduler
from latebloom.schedulers.tune_scheduler import TuneScheduler
from latebloom.storage.state import SweepState


def own_scheduler(sweep: Sweep, state: SweepState, on_failure: Callable[[Exception], None]) -> Scheduler | None:
    """None if the sweep names one of latebloom's."""
    given = sweep.search.scheduler
    if not isinstance(given, OwnObject):
        return None
    return TuneScheduler(given, sweep.epochs, _RecordedResults(sweep, state), on_failure)


class _RecordedResults:
    def __init__(self, sweep: Sweep, state: SweepState) -> None:
        self.metric = sweep.metric
        self.mode: str = sweep.mode
        self.seed = sweep.search.seed
        self._state = state
        self._loop = check(LoopSettings, {"epochs": 1, **sweep.configuration(sweep.space.middle())["loop"]}, "loop")

    def config(self, trial: str) -> dict[str, Any]:
        recorded = self._state.whole(trial)
        return copied({**recorded.given_params, "loop": recorded.loop})

    def result(self, trial: str, epoch: int) -> dict[str, Any]:
        evaluations = self._state.whole(trial).evaluations
        found = evaluations[bisect_left(evaluations, epoch, key=lambda evaluation: evaluation.epoch)]
        return {**found.metrics, "step": found.step, "samples": found.samples, "time_this_iter_s": found.seconds}

    def next_evaluation(self, epoch: int) -> int:
        return max(int(self._loop.eval_growth * epoch), epoch + self._loop.eval_every)
