"""MLflow tracking for a user's own Tuner: the same runs as a sweep gets, written off Tune's loop."""

import hashlib
import json
import logging
import math
import numbers
import threading
import time
from collections import defaultdict, deque
from pathlib import PurePosixPath
from typing import Any

from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS

from latebloom.backends.ray.failures import error_of
from latebloom.config.differences import flattened
from latebloom.storage.provenance import provenance
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from latebloom.training.evaluation_schedule import is_power_of_two

_PACE_SECONDS = 2.0
_FINISH_SECONDS = 120.0
_NOT_METRICS = {*AUTO_RESULT_KEYS, "epoch", "step", "samples", "seconds", "should_checkpoint"}
logger = logging.getLogger(__name__)


class MLflowCallback(tune.Callback):
    """One parent run, and one child run for each trial's whole life, across pauses and `Tuner.restore`.

    MLflow is `tracking_uri`, else `MLFLOW_TRACKING_URI`, else `dir`/mlflow.db. The experiment is named as Tune's,
    unless `experiment` is given. `best/<metric>` follows `metric` and `mode`. A value that PBT changes is tracked
    as the metric `params/<key>`.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        dir: str = "runs",
        metric: str = "val/loss",
        mode: str = "min",
    ) -> None:
        self._tracker = locate_tracker(Store(dir), tracking_uri)
        self._experiment, self._metric, self._mode = experiment, metric, mode
        self._session: _Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def _add(self, trial: Any, kind: str, **facts: Any) -> None:
        if self._session is None:
            folder = PurePosixPath(trial.path).parent
            sweep = {"name": self._experiment or folder.name, "metric": self._metric, "mode": self._mode}
            self._session = _Session(self._tracker, Store(folder), sweep)
        if trial.trial_id not in self._session.configs:
            self._session.configs[trial.trial_id] = flattened(trial.config)
            params = json.loads(json.dumps(trial.config, default=str))
            given = {"point": {}, "params": params, "loop": params.pop("loop", {}), "origin": "tune", "confirms": None}
            self._session.add("sampled", trial=trial.trial_id, **given)
        self._session.add(kind, trial=trial.trial_id, **facts)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._add(trial, "started", until=0)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if self._session is None or trial.trial_id not in self._session.configs:
            self._add(trial, "started", until=0)
        assert self._session
        own = flattened({key: value for key, value in result.items() if key not in _NOT_METRICS and key != "config"})
        metrics = {key: float(value) for key, value in own.items() if isinstance(value, numbers.Real)}
        first, changed = self._session.configs[trial.trial_id], self._session.changed
        # The scheduler has seen this result first, and may have changed `trial.config` for the epochs to come.
        for key, value in flattened(result["config"]).items():
            if value != first.get(key) or (trial.trial_id, key) in changed:
                changed.add((trial.trial_id, key))
                metrics |= {f"params/{key}": float(value)} if isinstance(value, numbers.Real) else {}
        # PBT can move a trial back to an earlier epoch of another's; its curve goes on from where it was.
        epoch = result.get("epoch", result["training_iteration"])
        shift = self._session.shifts.get(trial.trial_id, 0)
        if any(name == trial.trial_id for name, _ in changed) and epoch + shift <= self._session.epochs[trial.trial_id]:
            shift = self._session.shifts[trial.trial_id] = self._session.epochs[trial.trial_id] + 1 - epoch
        self._session.epochs[trial.trial_id] = epoch + shift
        place = {key: result.get(key, 0) for key in ("step", "samples", "seconds")}
        self._add(trial, "evaluated", epoch=epoch + shift, metrics=metrics, **place)

    def on_checkpoint(self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **info: Any) -> None:
        epoch, step = trial.last_result.get("epoch", 0), trial.last_result.get("step", 0)
        if checkpoint is not None:
            name = f"epoch_{epoch}" if is_power_of_two(epoch) else f"step_{step}"
            scheme = checkpoint.filesystem.type_name
            path = checkpoint.path if scheme == "local" else f"{scheme}://{checkpoint.path}"
            self._add(trial, "saved", name=name, epoch=epoch, step=step, bytes=0, best=None, last=name, path=path)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        last = trial.last_result
        stopped = f"Tune's scheduler or stopper ended it at epoch {last.get('epoch')}."
        self._add(trial, "ended", reason=last.get("reason", "pruned"), detail=last.get("detail", stopped))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        told = error_of(trial)
        self._add(trial, "ended", reason="error", detail=told.rpartition("\n")[2], traceback=told)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        session, self._session = self._session, None
        if session:
            whole = all(trial.is_finished() for trial in trials)
            session.add("closed", status="finished" if whole else "interrupted", detail="", findings=None, paused={})
            session.finish()


class _Session:
    """The events of one `fit()`, and the thread that mirrors them."""

    def __init__(self, tracker: Any, folder: Store, sweep: dict[str, Any]) -> None:
        self.configs: dict[str, dict[str, Any]] = {}
        self.changed: set[tuple[str, str]] = set()
        self.shifts: dict[str, int] = {}
        self.epochs: dict[str, float] = defaultdict(lambda: -math.inf)
        self._events: deque[dict[str, Any]] = deque()
        self._state, self._tracker, self._over = SweepState(folder), tracker, threading.Event()
        rest = {"search": {"confirm": None}, "resources": {"workers": 1}, "tracking": {}, "params": {}, "loop": {}}
        identity = hashlib.sha256(str(folder).encode()).hexdigest()[:32]
        self.add("opened", id=identity, sweep={**rest, **sweep}, task={}, environment=provenance("."))
        self._thread = threading.Thread(target=self._mirror, daemon=True, name="mlflow")
        self._thread.start()

    def add(self, kind: str, **facts: Any) -> None:
        self._events.append({"kind": kind, "time": time.time(), **facts})

    def _mirror(self) -> None:
        from latebloom.tracking.mlflow_sync import MlflowSync

        mirror = MlflowSync(self._tracker, complete=False)
        while True:
            last = self._over.wait(_PACE_SECONDS)
            while self._events:
                self._state.apply(self._events.popleft())
            try:
                mirror.update(self._state, live=not last)
            except Exception as error:
                if last:
                    logger.warning("MLflow at %s is not up to date: %s", self._tracker.shown, error)
            if last:
                return

    def finish(self) -> None:
        self._over.set()
        self._thread.join(_FINISH_SECONDS)
        if self._thread.is_alive():
            logger.warning("MLflow at %s did not catch up within %g s.", self._tracker.shown, _FINISH_SECONDS)
