"""Runs a search controller under Ray Tune.

Each Tune trial is one warm worker, which does job after job. Tune places, starts and watches the actors and brings in
their results; its scheduler hook answers each result with the controller's next commands. So a start, a pause or a
resume costs one round trip, and no short trial can take the actor that another is waiting for.
"""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from latebloom.backends.ray import _compat
from latebloom.backends.ray.environment import variables
from latebloom.backends.ray.failures import describe_loss
from latebloom.backends.ray.mailbox import GroupPlaced
from latebloom.backends.ray.placement import actor_resources
from latebloom.backends.ray.worker_actor import Delivery, WorkerActor
from latebloom.backends.ray.worker_spec import WorkerSpec
from latebloom.search.controller import SearchController

_BUSY_SECONDS = 0.5  # between results while there is nothing to decide; evaluations travel in bulk
_FIRST_WAIT_SECONDS = 0.02  # between the results of a worker that waits for a job; it doubles while none comes
_LONGEST_WAIT_SECONDS = 0.2
_NEVER = "1000000000"


@dataclass
class _ActorState:
    handle: Any
    wait_seconds: float = 0.0  # that its next step waits for an urgent message
    placement_group: Any = None  # of its group of ranks


class _NotSnapshotted:
    """Tune snapshots its collaborators for `Tuner.restore`. We resume from the record, so there is nothing to keep."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Dispatcher(_NotSnapshotted, FIFOScheduler):
    """Gives each result's messages to the controller, and its commands to the actor."""

    def __init__(self, controller: SearchController) -> None:
        super().__init__()
        self._controller = controller
        self._actors: dict[str, _ActorState] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = trial.trial_id
        delivery: Delivery = result["delivery"]
        actor = self._actors.setdefault(name, _ActorState(delivery.actor))
        messages = delivery.messages
        delivery.messages = []
        delivery.actor = None
        for message in messages:
            if isinstance(message, GroupPlaced):
                actor.placement_group = message.placement_group

        commands = self._controller.on_messages(name, messages)
        if commands is None or self._controller.done:
            return self.STOP
        wait_seconds = self._next_wait(name, actor.wait_seconds, heard=bool(messages))
        if commands or wait_seconds != actor.wait_seconds:
            actor.wait_seconds = wait_seconds
            # An actor takes calls in order: this, then Tune's next step.
            actor.handle.send.remote(commands, wait_seconds)
        return self.CONTINUE

    def _next_wait(self, name: str, last_wait: float, heard: bool) -> float:
        # Tune takes one result at a time, so a large cluster reports less often, and so does a long wait.
        if not self._controller.is_waiting(name):
            return max(_BUSY_SECONDS, len(self._actors) / 50)
        if heard or last_wait > _LONGEST_WAIT_SECONDS:
            return _FIRST_WAIT_SECONDS
        return min(2 * last_wait, _LONGEST_WAIT_SECONDS)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._actors.pop(trial.trial_id, None)

    def kill(self, name: str) -> None:
        actor = self._actors.pop(name, None)
        if actor is None:
            return
        ray.kill(actor.handle)
        if actor.placement_group:  # Train would free it only with the dashboard's help.
            with suppress(Exception):
                ray.util.remove_placement_group(actor.placement_group)


class _WorkerSearcher(_NotSnapshotted, Searcher):
    """Suggests another Tune trial whenever the controller wants another worker."""

    def __init__(self, controller: SearchController, spec: WorkerSpec) -> None:
        super().__init__()
        self._controller = controller
        self._spec = spec

    def suggest(self, trial_id: str) -> Any:
        if self._controller.done:
            return Searcher.FINISHED
        if not self._controller.wants_worker():
            return None
        self._controller.on_worker_added(trial_id)
        return {"spec": self._spec}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "wb").close()


class _Monitor(_NotSnapshotted, tune.Callback, tune.Stopper):
    """Tells the controller of lost actors, and polls it at each round of Tune's loop."""

    def __init__(self, controller: SearchController, dispatcher: _Dispatcher) -> None:
        self._controller = controller
        self._dispatcher = dispatcher

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._controller.on_worker_lost(trial.trial_id, describe_loss(_compat.trial_error(trial)))
        self._dispatcher.kill(trial.trial_id)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        for name in self._controller.poll():
            self._dispatcher.kill(name)
        return self._controller.done


@contextmanager
def _tune_silenced() -> Iterator[None]:
    """Tune would report a lost worker, which we retry, as a failed trial."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with variables({"TUNE_WARN_THRESHOLD_S": _NEVER, **_compat.NO_TUNE_BANNER}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            yield
    finally:
        logger.setLevel(level)


def run_under_tune(controller: SearchController, spec: WorkerSpec) -> None:
    dispatcher = _Dispatcher(controller)
    monitor = _Monitor(controller, dispatcher)
    settings = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": _NEVER,
        "TUNE_MAX_PENDING_TRIALS_PG": str(controller.capacity),
    }
    with (
        variables(settings),
        _compat.no_count_of_callbacks(),
        nullcontext() if spec.verbose else _tune_silenced(),
        tempfile.TemporaryDirectory(prefix="latebloom-tune-") as scratch,
    ):
        tune.Tuner(
            tune.with_resources(WorkerActor, actor_resources(spec.resources, node_fraction=0.0001)),
            tune_config=tune.TuneConfig(
                search_alg=_WorkerSearcher(controller, spec), scheduler=dispatcher, num_samples=-1
            ),
            run_config=tune.RunConfig(
                name="workers",
                storage_path=scratch,
                callbacks=[monitor],
                stop=monitor,
                verbose=1 if spec.verbose else 0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
