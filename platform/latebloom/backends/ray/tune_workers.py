"""A sweep under Ray Tune.

Each Tune trial is a shift: one warm actor that works through piece after piece. Tune places, starts and watches the
actors and brings in their results; its scheduler hook answers each result with the conductor's next orders. So a
start, a pause or a resume costs one round trip, and no short trial can take the actor that another is waiting for.
"""

import logging
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from latebloom.backends.ray.environment import variables
from latebloom.backends.ray.failures import cause, error_of, leave_quietly
from latebloom.backends.ray.placement import actor_resources, start_runner
from latebloom.backends.ray.preflight import StorageProbe
from latebloom.config.sweep import Resources
from latebloom.search.controller import SearchController
from latebloom.worker.protocol import Command, Message
from latebloom.worker.task_loading import TaskRef

_BUSY_SECONDS = 0.5  # between results while there is nothing to decide; evaluations travel in bulk
_WAITING_SECONDS = 0.02


@dataclass
class _Parcel:
    """Opaque to Tune, and emptied on arrival so that Tune keeps no copy."""

    reports: list[Message]
    actor: Any = None


class Shift(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._runner = start_runner(*config["runner"].arguments)
        self._seconds = 0.0

    def instruct(self, orders: list[Command], seconds: float) -> None:
        self._seconds = seconds
        for order in orders:
            self._runner.send(order)

    def step(self) -> dict[str, Any]:
        actor = None if self.iteration else ray.get_runtime_context().current_actor
        return {"parcel": _Parcel(self._runner.receive(self._seconds), actor)}

    def cleanup(self) -> None:
        leave_quietly()
        self._runner.close()


@dataclass
class _Arguments:
    arguments: tuple[TaskRef, Resources, StorageProbe]


@dataclass
class _Post:
    actor: Any
    seconds: float = 0.0
    placement_group: Any = None


class _Unsaved:
    """Tune snapshots its collaborators for `Tuner.restore`. We resume from the record, so there is nothing to keep."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Dispatcher(_Unsaved, FIFOScheduler):
    def __init__(self, controller: SearchController) -> None:
        super().__init__()
        self.controller = controller
        self._posts: dict[str, _Post] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        parcel, name = result["parcel"], trial.trial_id
        post = self._posts.setdefault(name, _Post(parcel.actor))
        reports, parcel.reports, parcel.actor = parcel.reports, [], None
        for report in reports:
            post.placement_group = report.get("placement_group", post.placement_group)
        orders = self.controller.exchange(name, reports)
        if orders is None or self.controller.done:
            return self.STOP
        # Tune takes one result at a time, so a large cluster reports less often, and so does a long wait.
        seconds = max(_BUSY_SECONDS, len(self._posts) / 50)
        if self.controller.is_waiting(name):
            seconds = min(post.seconds * 2, seconds) if post.seconds < seconds and not reports else _WAITING_SECONDS
            seconds = min(seconds, 0.2)
        if orders or seconds != post.seconds:
            post.seconds = seconds
            post.actor.instruct.remote(orders, seconds)  # An actor takes calls in order: this, then Tune's next step.
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._posts.pop(trial.trial_id, None)

    def lose(self, name: str, why: str) -> None:
        self.controller.lose(name, why)
        self.remove(name)

    def remove(self, name: str) -> None:
        if post := self._posts.pop(name, None):
            ray.kill(post.actor)
            if post.placement_group:  # Train would free it only with the dashboard's help.
                with suppress(Exception):
                    ray.util.remove_placement_group(post.placement_group)


class _Roster(_Unsaved, Searcher):
    """Suggests another shift whenever there is work for one."""

    def __init__(self, controller: SearchController, arguments: _Arguments) -> None:
        super().__init__()
        self._controller, self._arguments = controller, arguments

    def suggest(self, trial_id: str) -> Any:
        if self._controller.done:
            return Searcher.FINISHED
        if not self._controller.wants_slot():
            return None
        self._controller.join(trial_id)
        return {"runner": self._arguments}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "wb").close()


class _Watch(_Unsaved, tune.Callback, tune.Stopper):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        self._dispatcher = dispatcher

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._dispatcher.lose(trial.trial_id, cause(error_of(trial)))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        for name in self._dispatcher.controller.tick():
            self._dispatcher.remove(name)
        return self._dispatcher.controller.done


def run_shifts(controller: SearchController, reference: TaskRef, resources: Resources, probe: StorageProbe) -> None:
    dispatcher = _Dispatcher(controller)
    watch = _Watch(dispatcher)
    settings = {
        "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even when it is told to be silent.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
        "TUNE_MAX_PENDING_TRIALS_PG": str(controller.capacity),
        "TUNE_WARN_THRESHOLD_S": "1000000000",
    }
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It would report a lost worker, which we retry, as a failed trial.
    try:
        with variables(settings), tempfile.TemporaryDirectory(prefix="latebloom-tune-") as scratch:
            warnings.filterwarnings("ignore", module=r"ray\.")
            tune.Tuner(
                tune.with_resources(Shift, actor_resources(resources, 0.0001)),
                tune_config=tune.TuneConfig(
                    search_alg=_Roster(controller, _Arguments((reference, resources, probe))),
                    scheduler=dispatcher,
                    num_samples=-1,
                ),
                run_config=tune.RunConfig(
                    name="shifts",
                    storage_path=scratch,
                    callbacks=[watch],
                    stop=watch,
                    verbose=0,
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        logger.setLevel(level)
