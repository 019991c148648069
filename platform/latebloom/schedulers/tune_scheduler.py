"""A user's Ray Tune scheduler that only stops trials. It is called as Tune would call it, and needs no Ray running."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from latebloom.config.own_objects import OWN_TUNER, OwnObject
from latebloom.errors import InputError, SearchError
from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget, Scheduler

_WORST = 1e300  # stands in for infinity, which would switch off one of ASHA's rungs
_NOTHING_LOST = "Every trial is kept, and the search goes on with another search.scheduler."


class Results(Protocol):
    """What a Tune scheduler may want to know beyond the metric's value."""

    metric: str
    mode: str
    seed: int

    def config(self, trial: str) -> dict[str, Any]: ...

    def result(self, trial: str, epoch: int) -> dict[str, Any]:
        """All metrics of that evaluation, with its `step`, `samples` and `time_this_iter_s`."""

    def next_evaluation(self, epoch: int) -> int: ...


@dataclass(eq=False)
class TuneTrial:
    """Stands in for Tune's Trial."""

    trial_id: str
    config: dict[str, Any]
    status: str = "RUNNING"
    last_result: dict[str, Any] = field(default_factory=dict)

    def is_finished(self) -> bool:
        return self.status != "RUNNING"

    def __str__(self) -> str:
        return self.trial_id


class TuneTrials:
    """Stands in for Tune's controller. No trial is ever pending or paused."""

    def __init__(self) -> None:
        self.by_name: dict[str, TuneTrial] = {}

    def get_trials(self) -> list[TuneTrial]:
        return list(self.by_name.values())

    def get_live_trials(self) -> set[TuneTrial]:
        return {trial for trial in self.by_name.values() if not trial.is_finished()}

    def get_trial(self, trial_id: str) -> TuneTrial | None:
        return self.by_name.get(trial_id)


class TuneScheduler(Scheduler):
    """After a fault of the user's object, which `on_failure` is told of, it pauses every trial and starts none."""

    def __init__(self, own: OwnObject, epochs: int, results: Results, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(epochs)
        self._scheduler = own.fresh_copy()
        self._kind = type(self._scheduler).__name__
        self._results = results
        self._on_failure = on_failure
        self._has_failed = False
        self._trials = TuneTrials()
        self._stopped: dict[str, Prune] = {}
        metric = None if getattr(self._scheduler, "_metric", None) else results.metric
        mode = None if getattr(self._scheduler, "_mode", None) else results.mode
        self._call("set_search_properties", metric, mode)

    def observe(self, trial: str, epoch: int, value: float, train: float | None) -> None:
        if epoch == 0:  # It measures the initial weights.
            return
        shown = self._trial(trial)
        if shown.is_finished():
            return
        shown.last_result = result = self._result(shown, epoch, value)
        if result["done"]:
            self._finish(shown)
            return
        decision = self._call("on_trial_result", self._trials, shown, result)
        if decision == "STOP":
            metric = self._results.metric
            self._stopped[trial] = Prune(f"{self._kind} stopped it at epoch {epoch}, at {metric} {result[metric]:.5g}")
            self._finish(shown)
        elif decision != "CONTINUE" and not self._has_failed:
            self._fail(
                InputError(
                    f"search.scheduler: {self._kind} answered {decision} for {trial} at epoch {epoch}, and in a sweep "
                    f"a Tune scheduler can only answer CONTINUE or STOP. {OWN_TUNER} {_NOTHING_LOST}"
                )
            )

    def fail(self, trial: str) -> None:
        shown = self._trial(trial)
        if not shown.is_finished():
            self._call("on_trial_error", self._trials, shown)
            shown.status = "ERROR"

    def end(self, trial: str) -> None:
        shown = self._trial(trial)
        if not shown.is_finished():
            self._finish(shown)

    def review(self, trial: str, epoch: int) -> Job | Prune | None:
        if trial in self._stopped:
            return self._stopped[trial]
        return None if self._has_failed else Job(trial, self._next_stop(epoch))

    def choose(self, budget: RemainingBudget) -> NewTrial | None:
        return None if self._has_failed or budget.trials == 0 else NewTrial(self._next_stop(0))

    def why_paused(self, trial: str) -> str:
        return f"{self._kind} cannot go on" if self._has_failed else super().why_paused(trial)

    def _next_stop(self, epoch: int) -> int:
        return min(self._results.next_evaluation(epoch), self.epochs)

    def _trial(self, name: str) -> TuneTrial:
        if name not in self._trials.by_name:
            trial = self._trials.by_name[name] = TuneTrial(name, self._results.config(name))
            # ASHA draws a trial's bracket from NumPy's global stream, and must draw the same after a resume.
            with _numpy_seeded(zlib.crc32(f"{self._results.seed}/{name}".encode())):
                self._call("on_trial_add", self._trials, trial)
        return self._trials.by_name[name]

    def _result(self, trial: TuneTrial, epoch: int, value: float) -> dict[str, Any]:
        result = self._results.result(trial.trial_id, epoch)
        value = _WORST if value == math.inf else value
        return result | {
            self._results.metric: value if self._results.mode == "min" else -value,
            "epoch": epoch,
            "training_iteration": trial.last_result.get("training_iteration", 0) + 1,
            "time_total_s": trial.last_result.get("time_total_s", 0.0) + result["time_this_iter_s"],
            "trial_id": trial.trial_id,
            "config": trial.config,
            "done": epoch >= self.epochs,
        }

    def _finish(self, trial: TuneTrial) -> None:
        if trial.last_result:
            self._call("on_trial_complete", self._trials, trial, trial.last_result)
        else:
            self._call("on_trial_remove", self._trials, trial)
        trial.status = "TERMINATED"

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._has_failed:
            return None
        try:
            return getattr(self._scheduler, method)(*arguments)
        except Exception as error:
            needs_tune = isinstance(error, AttributeError) and isinstance(error.obj, TuneTrial | TuneTrials)
            remedy = f"It needs more of Tune than a sweep has. {OWN_TUNER} " if needs_tune else ""
            failure = SearchError(f"search.scheduler: {self._kind}.{method} raised {error!r}. {remedy}{_NOTHING_LOST}")
            failure.__cause__ = error
            self._fail(failure)
            return None

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        self._on_failure(error)


@contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
