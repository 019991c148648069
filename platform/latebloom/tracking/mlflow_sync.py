"""Brings MLflow in line with a sweep's state. Doing so twice, or after any crash, changes nothing."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from latebloom.config.differences import flattened
from latebloom.results.report import FILE as REPORT
from latebloom.results.selection import Selection, select_winner
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.store import Store
from latebloom.tracking import artifacts
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import DIGEST, EPOCH, KEY, SWEEP, safe_key, safe_value
from latebloom.tracking.note import note
from latebloom.tracking.view import saved_view

# isort: split
# These import MLflow, so they come after .client has switched its telemetry off.

from latebloom.tracking import run_data
from latebloom.tracking.models import log_model, register
from latebloom.tracking.runs import Run, digest

logger = logging.getLogger(__name__)

_PARENT = "parent"
_SWEEP_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


class MlflowSync:
    """`complete` says that the state holds every trial, so that a run it does not know is left over from a lost one."""

    def __init__(self, tracker: Tracker, complete: bool = True, progress: Callable[[], None] = lambda: None) -> None:
        self._tracker = tracker
        self._complete = complete
        self._progress = progress
        self.client: Any = None
        self.experiment_id = ""
        self.model = ""  # the URI of the winner's model
        self.warnings: list[str] = []  # of the last update
        self._view: tuple[str, str] | None = None
        self._runs: dict[str, Run] = {}
        self._keys: dict[str, str] = {}
        self._attached: str | None = None

    @property
    def parent(self) -> Run:
        return self._runs[_PARENT]

    def run_of(self, trial: TrialState) -> Run:
        return self._runs[self._key(trial)]

    def update(self, state: SweepState, live: bool) -> None:
        """`live` says whether the sweep's driver still runs; if not, nothing is left RUNNING."""
        live = live and state.status == "running"
        try:
            if self._attached != state.id:
                self._attach(state)
            selection = select_winner(state)
            if _PARENT not in self._runs or live:
                self._update_parent(state, selection, live)
            for trial in state.trials.values():
                if trial.log or trial.evaluations:
                    self._update_trial(state, trial, live, won=not live and trial is selection.winner)
            self._update_view(state)
            if not live:
                self._update_model(state, selection.winner)
                self._update_parent(state, selection, live)
                self._close_unknown(state)
        except BaseException:
            self._attached = None  # A call that timed out may have taken effect, so look again.
            raise

    def _key(self, trial: TrialState) -> str:
        # A torn record can lose a trial, whose name is then drawn again with other values.
        if trial.name not in self._keys:
            self._keys[trial.name] = f"{trial.name}-{digest(trial.point)[:8]}"
        return self._keys[trial.name]

    def _attach(self, state: SweepState) -> None:
        self.client = self.client or open_client(self._tracker)
        client = self.client
        experiment = client.get_experiment_by_name(state.name)
        if experiment and experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        location = self._tracker.artifacts and f"{self._tracker.artifacts}/{digest(state.name)[:8]}"
        self.experiment_id = experiment.experiment_id if experiment else client.create_experiment(state.name, location)
        self._runs = {}
        self._keys = {}
        for sweep_id in (*state.retired, state.id):
            for found in self._search(sweep_id):
                key = found.data.tags.get(KEY, "")
                if sweep_id == state.id and key not in self._runs:
                    self._runs[key] = Run.of(found)
                else:
                    self._discard(Run.of(found))
        self._attached = state.id
        logger.info("Found %d runs of %s in MLflow at %s.", len(self._runs), state.name, self._tracker.shown)

    def _search(self, sweep_id: str) -> Iterator[Any]:
        ours = f"tags.`{SWEEP}` = '{sweep_id}'"
        token = None
        while True:
            page = self.client.search_runs(
                [self.experiment_id], ours, max_results=500, order_by=["start_time ASC"], page_token=token
            )
            self._progress()
            yield from page
            if not (token := page.token):
                return

    def _discard(self, run: Run) -> None:
        self.client.set_terminated(run.id, "KILLED")
        self.client.delete_run(run.id)
        if artifacts.local_folder(run.artifact_uri):
            artifacts.publish(self.client, run, {}, None)

    def _close_unknown(self, state: SweepState) -> None:
        for key in self._runs.keys() - {_PARENT, *map(self._key, state.trials.values())}:
            if self._complete:
                self._discard(self._runs.pop(key))
            elif self._runs[key].status == "RUNNING":
                self.client.set_terminated(self._runs[key].id, "KILLED")

    def _run(self, state: SweepState, key: str, name: str, created: float, role: str) -> Run:
        if key in self._runs:
            return self._runs[key]
        tags = {SWEEP: state.id, KEY: key, "role": role}
        tags |= {f"version.{package}": version for package, version in state.environment.versions.items()}
        if state.environment.git:
            tags["mlflow.source.git.commit"] = state.environment.git
        if key != _PARENT:
            tags["mlflow.parentRunId"] = self.parent.id
        info = self.client.create_run(self.experiment_id, int(created * 1000), tags, name).info
        self._runs[key] = Run(info.run_id, info.artifact_uri, info.status)
        return self._runs[key]

    def _update_view(self, state: SweepState) -> None:
        if (view := saved_view(state)) and view != self._view:
            self.client.set_experiment_tag(self.experiment_id, *view)
            self._view = view

    def _update_model(self, state: SweepState, winner: TrialState | None) -> None:
        self.model = ""
        self.warnings = []
        if not winner or not (path := state.model_path(winner)):
            return
        params = {safe_key(key): safe_value(value) for key, value in flattened(winner.params).items()}
        step = "logged"
        try:
            logged = log_model(self.client, self.experiment_id, self.run_of(winner), Store(path), params)
            self.model = logged.model_uri
            if name := state.sweep["tracking"].get("register_as"):
                step = f'registered as "{name}"'
                self.model = register(self.client, logged, name)
        except Exception as error:
            self.warnings = [f"the winner's model could not be {step} in MLflow: {' '.join(str(error).split())[:300]}"]

    def _update_parent(self, state: SweepState, selection: Selection, live: bool) -> None:
        run = self._run(state, _PARENT, state.name, state.created, "sweep")
        status = "RUNNING"
        model = ""
        report = ""
        if not live:
            status = _SWEEP_STATUS.get(state.status, "KILLED")
            model = self.model
            with suppress(OSError):
                report = state.folder.read(REPORT).decode(errors="replace")
        description = note(state, selection, model)
        mark = digest([status, description, state.sweep, state.baselines, report])
        if mark == run.digest and status == run.status:
            return

        artifacts.put_text(self.client, run, "sweep.json", json.dumps(state.sweep, indent=1, ensure_ascii=False))
        if report:
            artifacts.put_text(self.client, run, REPORT, report)
        winner = selection.winner
        tags = {
            "mlflow.note.content": description,
            "winner": winner.name if winner else "",
            "model": model,
            DIGEST: mark,
        }
        if "seed" in state.sweep["search"]:
            tags["seed"] = state.sweep["search"]["seed"]
        params: dict[str, Any] = {key: state.sweep[key] for key in ("task", "metric", "mode") if key in state.sweep}
        metrics = run_data.sweep_metrics(state, winner) if winner and not live else []
        run.set_status(self.client, status, state.updated)
        run.write(self.client, metrics, params, tags, self._progress)

    def _update_trial(self, state: SweepState, trial: TrialState, live: bool, won: bool) -> None:
        status = run_data.run_status(trial, live)
        shown = [status, trial.reason, trial.detail, len(trial.evaluations), list(trial.checkpoints), bool(trial.test)]
        mark = digest([*shown, won, trial.parameters])
        known = self._runs.get(self._key(trial))
        if known and known.digest == mark and known.status == status:
            return

        run = self._run(state, self._key(trial), trial.name, trial.created, "rerun" if trial.rerun_of else "trial")
        params = run_data.trial_params(trial)
        if params and not run.params:
            whole = {"params": trial.params, "loop": trial.loop, "task_args": state.sweep.get("task_args")}
            artifacts.put_text(self.client, run, "config.json", json.dumps(whole, indent=1, ensure_ascii=False))
        if trial.traceback:
            artifacts.put_text(self.client, run, "traceback.txt", trial.traceback)
        if trial.checkpoints or run.digest:
            artifacts.publish(self.client, run, artifacts.wanted(state, trial), "best" if won else None)
        last_epoch = trial.epochs if trial.evaluations else -1
        tags = {**run_data.trial_tags(trial, won), EPOCH: max(last_epoch, run.epoch), DIGEST: mark}
        run.set_status(self.client, status, trial.updated)
        run.write(self.client, list(run_data.trial_metrics(state, trial, run.epoch)), params, tags, self._progress)
