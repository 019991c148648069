"""Brings MLflow in line with a sweep's state. Doing so twice, or after any crash, changes nothing."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from latebloom.config.differences import flattened
from latebloom.results.selection import Selection, select_winner
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState
from latebloom.tracking import artifacts
from latebloom.tracking.client import WatchedClient, open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import (
    COLOUR,
    DIGEST,
    EPOCH,
    KEY,
    LOGGED,
    ORDER,
    PARENT_RUN,
    SOURCE,
    SWEEP,
    as_json_data,
    safe_key,
    safe_value,
)
from latebloom.tracking.note import note
from latebloom.tracking.order import order_tags
from latebloom.tracking.view import saved_view

# isort: split
# These import MLflow, so they come after .client has switched its telemetry off.

from latebloom.tracking import run_data, task_logs
from latebloom.tracking.bulk import BulkWriter
from latebloom.tracking.models import log_model, register
from latebloom.tracking.parents import discard
from latebloom.tracking.placement import Placement, experiment_name, open_experiment, place
from latebloom.tracking.run_files import sweep_files, trial_files
from latebloom.tracking.runs import Run, digest, search_runs
from latebloom.tracking.sources import Source
from latebloom.tracking.uploads import Uploads

logger = logging.getLogger(__name__)

_PARENT = "parent"
_LOST = "lost"  # the role of a trial that the record no longer holds
_WINNER_COLOUR = "#e6a700"
_SWEEP_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


def _is_rejection(error: BaseException) -> bool:
    """MLflow works, but will not take this call, as when its run has been deleted."""
    return getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")


class MlflowSync:
    """`complete` says that the state comes from a record, and so holds every trial. `progress` follows each answer."""

    def __init__(self, tracker: Tracker, complete: bool = True, progress: Callable[[], None] = lambda: None) -> None:
        self._tracker = tracker
        self._complete = complete
        self._progress = progress
        self.client: Any = None
        self.placement = Placement("", "")
        self.model = ""  # the URI of the winner's model
        self.warnings: list[str] = []  # of the last update
        self.notes: list[str] = []  # on what was done beyond this sweep's runs
        self.uploads = Uploads(tracker)
        self.is_uploading = False  # True while an update has only files left to wait for
        self._bulk: BulkWriter | None = None  # writes runs in the client's place, where it can
        self._view: tuple[str, str] | None = None
        self._runs: dict[str, Run] = {}
        self._keys: dict[str, str] = {}
        self._with_files: dict[str, str] = {}  # each run's digest when it was last seen to have all its files
        self._attached: str | None = None

    @property
    def experiment_id(self) -> str:
        return self.placement.experiment_id

    @property
    def parent(self) -> Run:
        return self._runs[_PARENT]

    def run_of(self, trial: TrialState) -> Run:
        return self._runs[self._key(trial)]

    def update(self, state: SweepState, live: bool) -> None:
        """`live` says whether the sweep's driver still runs. If not, nothing is left RUNNING or uploading."""
        was_attached = self._attached == state.id
        try:
            self._update(state, live and state.status == "running")
        except BaseException as error:
            self._attached = None  # A call that timed out may have taken effect, so look again.
            if not (was_attached and _is_rejection(error)):
                raise
            self.update(state, live)

    def _update(self, state: SweepState, live: bool) -> None:
        if self._attached != state.id:
            self._attach(state)
        self.warnings = list(self.placement.warnings)
        if self.placement.left_alone:
            self.warnings.append(self.placement.left_alone)
            if self.placement.is_its_own and not live:
                self._close(list(self._runs.values()))
            return

        selection = select_winner(state)
        winner = None if live else selection.winner
        trials = [trial for trial in state.trials_and_means if any(run.log or run.evaluations for run in trial.runs)]
        self._update_view(state)  # first, so that whoever finds the parent run finds the view too
        if _PARENT not in self._runs or live:
            self._update_parent(state, selection, live, model="")
        rejections = self._update_trials(state, trials, live, selection)
        if not live:
            self._close_unknown(state)
            self._update_parent(state, selection, live, self._known_model(winner))
        if rejections:
            raise rejections[0]

        if live:
            self._send_files(state, trials, live, winner)
        else:
            self._finish_files(state, trials, winner)
            self._update_parent(state, selection, live, self.model)
        if problem := self.uploads.problem:
            self.warnings.append(problem)

    @property
    def _writer(self) -> Any:
        return self._bulk or self.client

    def _flush(self) -> None:
        if self._bulk:
            self._bulk.flush()
            self._progress()

    def _key(self, trial: TrialState) -> str:
        # A torn record can lose a trial, whose name is then drawn again with other values.
        if trial.name not in self._keys:
            self._keys[trial.name] = f"{trial.name}-{digest(as_json_data(trial.sampled_point))[:8]}"
        return self._keys[trial.name]

    def _attach(self, state: SweepState) -> None:
        name = experiment_name(self._tracker, state, self._complete)
        self.client = self.client or WatchedClient(open_client(self._tracker), self._progress)
        if self._complete:
            self.placement = place(self.client, self._tracker, state, name)
        else:
            self.placement = Placement(open_experiment(self.client, self._tracker, name), state.id)
        self.notes += self.placement.notes
        self._runs = {}
        self._keys = {}
        self._view = None
        self._with_files = {}
        for found in search_runs(self.client, [self.experiment_id], SWEEP, self.placement.tracked_as):
            run = Run.of(found)
            key = run.tags.get(KEY, "")
            if not run.deleted and key not in self._runs:
                self._runs[key] = run
            elif self.placement.left_alone:
                continue
            elif run.deleted:
                artifacts.free(run)
            else:
                discard(self.client, run)
        if self._tracker.database and not self.placement.left_alone:
            self._bulk = BulkWriter.open(self._tracker.database, self.client.get_experiment(self.experiment_id))
        self._attached = None if self.placement.left_alone else state.id
        logger.info("Found %d runs of %s in MLflow at %s.", len(self._runs), state.name, self._tracker.shown)

    def _close(self, runs: list[Run]) -> None:
        for run in runs:
            if run.status == "RUNNING":
                self.client.set_terminated(run.id, "KILLED")
                run.status = "KILLED"

    def _close_unknown(self, state: SweepState) -> None:
        """A torn record leaves runs that it does not know, and so does one restored from a backup. Results stay."""
        for key in self._runs.keys() - {_PARENT, *map(self._key, state.trials_and_means)}:
            run = self._runs[key]
            name = key.rpartition("-")[0]
            is_stub = run.epoch < 0 or (state.find(name) is not None and run.status in ("RUNNING", "KILLED"))
            if self._complete and is_stub:
                discard(self.client, self._runs.pop(key))
                continue
            self._close([run])
            if self._complete and run.tags.get("role") != _LOST:
                tags = {"role": _LOST, "winner": False, "mlflow.runName": f"{name} (lost)", DIGEST: ""}
                run.write(self.client, [], {}, tags)
                warning = f"the record no longer holds MLflow's {name}, which is kept there as {name} (lost)."
                self.warnings.append(warning)
                self.placement.warnings.append(warning)  # The user hears only those of the last update.

    def _run(self, state: SweepState, key: str, name: str, created: float, tags: dict[str, str]) -> Run:
        if key not in self._runs:
            tags = {SWEEP: self.placement.tracked_as, KEY: key, **tags}
            tags |= {f"version.{package}": version for package, version in state.environment.versions.items()}
            if state.environment.git:
                tags["mlflow.source.git.commit"] = state.environment.git
            created_run = self._writer.create_run(self.experiment_id, int(created * 1000), tags, safe_value(name))
            self._runs[key] = Run.of(created_run)
        return self._runs[key]

    def _update_view(self, state: SweepState) -> None:
        view = saved_view(state, self.placement.tracked_as)
        if view != self._view:
            try:
                self.client.set_experiment_tag(self.experiment_id, *view)
            except Exception as error:
                if not _is_rejection(error):
                    raise
                logger.info("MLflow did not take the saved view: %s", self._tracker.explain(error))
            self._view = view

    def _known_model(self, winner: TrialState | None) -> str:
        tags = self.parent.tags
        return tags.get("model", "") if winner and tags.get("winner") == winner.name else ""

    def _update_parent(self, state: SweepState, selection: Selection, live: bool, model: str) -> None:
        source = {SOURCE: Source.of(state, self._tracker).text} if self._complete else {}
        run = self._run(state, _PARENT, state.name, state.created, {"role": "sweep", **source})
        status = "RUNNING" if live else _SWEEP_STATUS.get(state.status, "KILLED")
        description = note(state, selection, model, has_report=self._complete)
        winner = selection.winner
        figures = [state.baselines, winner and winner.best_value, winner and winner.test_metrics]
        mark = digest([status, description, state.sweep, figures, source])
        if mark == run.digest and status == run.status:
            return

        tags = {"mlflow.note.content": description, "winner": winner.name if winner else "", "model": model, **source}
        if "seed" in state.sweep["search"]:
            tags["seed"] = state.sweep["search"]["seed"]
        params: dict[str, Any] = {key: state.sweep[key] for key in ("task", "metric", "mode") if key in state.sweep}
        metrics = run_data.sweep_metrics(state, selection, run.metrics)
        run.set_status(self._writer, status, state.updated)
        run.write(self._writer, metrics, params, {**tags, DIGEST: mark})
        run.metrics |= {metric.key: metric.value for metric in metrics}
        self._flush()

    def _update_trials(
        self, state: SweepState, trials: list[TrialState], live: bool, selection: Selection
    ) -> list[Exception]:
        """Returns MLflow's rejections, as one trial's must not keep the others out."""
        our_metrics = task_logs.our_metrics(state) if any(trial.logged for trial in trials) else set()
        front = {each.trial.name for each in selection.front}
        orders = order_tags(state, selection)
        rejections = []
        for trial in trials:
            try:
                standing = run_data.standing_tags(state, trial, selection, live, trial.name in front)
                if trial.name in orders:
                    standing[ORDER] = orders[trial.name]
                self._update_trial(state, trial, live, standing, our_metrics)
            except Exception as error:
                if not _is_rejection(error):
                    raise
                rejections.append(error)
            if self._bulk and self._bulk.is_full:
                self._flush()
        self._flush()
        return rejections

    def _update_trial(
        self, state: SweepState, trial: TrialState, live: bool, standing: dict[str, Any], our_metrics: Collection[str]
    ) -> None:
        status = run_data.run_status(trial, live)
        logged = len(trial.logged) if task_logs.is_ready(trial) or not live else 0
        shown = [status, trial.reason, trial.detail, len(trial.evaluations), list(trial.checkpoints), bool(trial.test)]
        mark = digest([*shown, *standing.values(), trial.parameters, logged, self.parent.id])
        known = self._runs.get(self._key(trial))
        if known and known.digest == mark and known.status == status:
            return

        tags = {PARENT_RUN: self.parent.id, "role": run_data.role(trial)}
        run = self._run(state, self._key(trial), trial.name, trial.created, tags)
        if run.tags.get("role") == _LOST:
            tags["mlflow.runName"] = trial.name
        if standing["winner"] or run.tags.get(COLOUR) == _WINNER_COLOUR:
            tags[COLOUR] = _WINNER_COLOUR if standing["winner"] else ""
        params = run_data.trial_params(trial)
        metrics = list(run_data.trial_metrics(state, trial, run.epoch))
        marks: dict[str, Any] = {EPOCH: max(trial.epochs if trial.evaluations else -1, run.epoch)}
        if logged > run.logged:
            task_params, task_tags = task_logs.params_and_tags(trial, params or flattened(trial.params))
            params = task_params | params
            tags = task_tags | tags
            metrics += task_logs.metrics(trial, our_metrics, run.logged)
            marks[LOGGED] = logged
        run.set_status(self._writer, status, trial.updated)
        run.write(self._writer, metrics, params, tags | run_data.trial_tags(trial) | standing | marks | {DIGEST: mark})

    def _send_files(self, state: SweepState, trials: list[TrialState], live: bool, winner: TrialState | None) -> None:
        self.uploads.retry(at_once=not live)
        self.uploads.send(self.client, self.parent, state.name, sweep_files(self.client, self.parent, state))
        for trial in trials:
            run = self.run_of(trial)
            if trial.members or self._with_files.get(run.id) == run.digest:
                continue
            files = trial_files(self.client, run, state, trial, winner is not None and trial is winner.model_run)
            if self.uploads.send(self.client, run, trial.name, files):
                self._with_files[run.id] = run.digest

    def _finish_files(self, state: SweepState, trials: list[TrialState], winner: TrialState | None) -> None:
        self.is_uploading = True
        try:
            self.uploads.finish()
            self._send_files(state, trials, live=False, winner=winner)
            self._update_model(state, winner)
            self.uploads.finish()
        finally:
            self.is_uploading = False

    def _update_model(self, state: SweepState, winner: TrialState | None) -> None:
        self.model = ""
        if not winner or not (path := state.model_path(winner)):
            return
        params = {safe_key(key): safe_value(value) for key, value in flattened(winner.params).items()}
        step = "logged"
        try:
            logged = log_model(self.client, self.experiment_id, self.run_of(winner.model_run), Store(path), params)
            self.model = logged.model_uri
            if name := state.sweep["tracking"].get("register_as"):
                step = f'registered as "{name}"'
                self.model = register(self.client, logged, name)
        except Exception as error:
            self.warnings.append(f"the winner's model could not be {step} in MLflow: {self._tracker.explain(error)}.")
