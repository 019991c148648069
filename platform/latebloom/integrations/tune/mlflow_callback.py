"""MLflow tracking for a user's own Tuner: the same runs as a sweep gets, written off Tune's loop."""

import hashlib
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ray import tune

from latebloom.backends.ray import _compat
from latebloom.config.direction import known_mode
from latebloom.config.loop_settings import UNSTATED_MODE
from latebloom.integrations.tune.trial_events import TrialEvents
from latebloom.storage.events import RecordedTask, SweepClosed, SweepOpened, TrialEnded, TrialStarted
from latebloom.storage.provenance import describe_environment
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.sync_thread import SyncThread


class MLflowCallback(tune.Callback):
    """One parent run, and one child run for each trial's whole life, across pauses and `Tuner.restore`.

    MLflow is `tracking_uri`, else `MLFLOW_TRACKING_URI`, else `dir`/mlflow.db. The experiment is named as Tune's,
    unless `experiment` is given. `best/<metric>` follows `metric` and `mode`, which a well-known name implies.
    A value that PBT changes is tracked as the metric `params/<key>`.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        dir: str = "runs",
        metric: str = "val/loss",
        mode: str = UNSTATED_MODE,
    ) -> None:
        if mode is UNSTATED_MODE:
            mode = known_mode(metric) or "min"
        # Pickled Tuners hold these five names.
        self._tracker = locate_tracker(Store(dir), tracking_uri)
        self._experiment = experiment
        self._metric = metric
        self._mode = mode
        self._session: _Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._session_with(trial).sync.add(TrialStarted(trial=trial.trial_id, until=0))

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if self._session is None or trial.trial_id not in self._session.trials:
            self.on_trial_start(iteration, trials, trial)
        session = self._session_with(trial)
        session.sync.add(session.trials[trial.trial_id].evaluated(result))

    def on_checkpoint(self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **info: Any) -> None:
        if checkpoint is not None:
            session = self._session_with(trial)
            session.sync.add(session.trials[trial.trial_id].saved(trial.last_result, checkpoint))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        last = trial.last_result
        reason = last.get("reason", "pruned")
        detail = last.get("detail", f"Tune's scheduler or stopper ended it at epoch {last.get('epoch')}.")
        self._session_with(trial).sync.add(TrialEnded(trial=trial.trial_id, reason=reason, detail=detail))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        error = _compat.trial_error(trial)
        ended = TrialEnded(trial=trial.trial_id, reason="error", detail=error.rpartition("\n")[2], traceback=error)
        self._session_with(trial).sync.add(ended)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        session, self._session = self._session, None
        if session:
            whole = all(trial.is_finished() for trial in trials)
            closed = SweepClosed(status="finished" if whole else "interrupted", detail="", findings=None, paused={})
            session.sync.add(closed)
            session.sync.finish()

    def _session_with(self, trial: Any) -> "_Session":
        """The present `fit`'s session, once it knows of this trial."""
        if self._session is None:
            folder = Store(PurePosixPath(trial.path).parent)
            name = self._experiment or PurePosixPath(trial.path).parent.name
            self._session = _Session(SyncThread(self._tracker, folder))
            self._session.sync.add(_opened(folder, name, self._metric, self._mode))
        if trial.trial_id not in self._session.trials:
            events = TrialEvents(trial.trial_id, trial.config)
            self._session.trials[trial.trial_id] = events
            self._session.sync.add(events.sampled())
        return self._session


@dataclass
class _Session:
    sync: SyncThread
    trials: dict[str, TrialEvents] = field(default_factory=dict)


def _opened(folder: Store, name: str, metric: str, mode: str) -> SweepOpened:
    """The id follows from the folder, so that a restored Tuner finds its runs."""
    sweep = {
        "search": {"confirm": None},
        "resources": {"workers": 1},
        "tracking": {},
        "params": {},
        "loop": {},
        "name": name,
        "metric": metric,
        "mode": mode,
    }
    sweep_id = hashlib.sha256(str(folder).encode()).hexdigest()[:32]
    return SweepOpened(id=sweep_id, sweep=sweep, task=RecordedTask(), environment=describe_environment("."))
