"""Brings MLflow in line with a sweep's state. Doing so twice, or after any crash, changes nothing."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.loop_settings import CHANGEABLE
from latebloom.results.report.page import FILE as REPORT
from latebloom.results.selection import Selection, select_winner
from latebloom.storage.state import FAILURES, SweepState, TrialState
from latebloom.storage.store import Store
from latebloom.tracking import artifacts
from latebloom.tracking.client import open_client
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import DIGEST, EPOCH, KEY, SWEEP, safe_key, safe_value
from latebloom.tracking.note import note
from latebloom.tracking.view import saved_view

# isort: split
# These import MLflow, so they come after .client has switched its telemetry off.
from mlflow.entities import Metric

from latebloom.tracking.models import log_model, register
from latebloom.tracking.runs import Run, digest

_PARENT = "parent"
_SWEEP_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


class MlflowSync:
    """`complete` says that the state holds every trial, so that a run it does not know is left over from a lost one."""

    def __init__(self, tracker: Tracker, complete: bool = True, progress: Callable[[], None] = lambda: None) -> None:
        self._tracker, self._complete, self._progress = tracker, complete, progress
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
                    self._update_trial(state, trial, live, not live and trial is selection.winner)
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
        self.client = client = self.client or open_client(self._tracker)
        experiment = client.get_experiment_by_name(state.name)
        if experiment and experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        location = self._tracker.artifacts and f"{self._tracker.artifacts}/{digest(state.name)[:8]}"
        self.experiment_id = experiment.experiment_id if experiment else client.create_experiment(state.name, location)
        self._runs, self._keys = {}, {}
        for sweep_id in (*state.retired, state.id):
            for found in self._search(sweep_id):
                run, tags = Run.of(found), found.data.tags
                if sweep_id != state.id or self._runs.setdefault(tags.get(KEY, ""), run) is not run:
                    self._discard(run)
        self._attached = state.id

    def _search(self, sweep_id: str) -> Iterator[Any]:
        token, ours = None, f"tags.`{SWEEP}` = '{sweep_id}'"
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
        if key not in self._runs:
            environment = state.environment
            tags = {
                SWEEP: state.id,
                KEY: key,
                "role": role,
                **{f"version.{k}": v for k, v in environment.get("versions", {}).items()},
            }
            tags |= {"mlflow.source.git.commit": environment["git"]} if environment.get("git") else {}
            tags |= {} if key == _PARENT else {"mlflow.parentRunId": self.parent.id}
            info = self.client.create_run(self.experiment_id, int(created * 1000), tags, name).info
            self._runs[key] = Run(info.run_id, info.artifact_uri, info.status)
        return self._runs[key]

    def _update_view(self, state: SweepState) -> None:
        if (view := saved_view(state)) and view != self._view:
            self.client.set_experiment_tag(self.experiment_id, *view)
            self._view = view

    def _update_model(self, state: SweepState, winner: TrialState | None) -> None:
        self.model, self.warnings = "", []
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
        run, report = self._run(state, _PARENT, state.name, state.created, "sweep"), ""
        with suppress(OSError):
            report = "" if live else state.folder.read(REPORT).decode(errors="replace")
        status, model = "RUNNING" if live else _SWEEP_STATUS.get(state.status, "KILLED"), "" if live else self.model
        described = note(state, selection, model)
        mark = digest([status, described, state.sweep, state.baselines, report])
        if mark == run.digest and status == run.status:
            return
        artifacts.put_text(self.client, run, "sweep.json", json.dumps(state.sweep, indent=1, ensure_ascii=False))
        if report:
            artifacts.put_text(self.client, run, REPORT, report)
        winner, metrics = selection.winner, {}
        if winner and winner.best_value is not None and not live:
            metrics = {**(state.baselines or {}), f"best/{state.metric}": winner.best_value}
            metrics |= winner.test["metrics"] if winner.test else {}
        tags = {"mlflow.note.content": described, "winner": winner.name if winner else "", "model": model, DIGEST: mark}
        tags |= {"seed": state.sweep["search"]["seed"]} if "seed" in state.sweep["search"] else {}
        params: dict[str, Any] = {key: state.sweep[key] for key in ("task", "metric", "mode") if key in state.sweep}
        # Extending a sweep adds a step, so that the latest figures are the ones shown.
        step, stamp = sum(len(trial.evaluations) for trial in state.trials.values()), int(state.created * 1000)
        listed = [Metric(safe_key(name), value, stamp, step) for name, value in metrics.items()]
        run.set_status(self.client, status, state.updated)
        run.write(self.client, listed, params, tags, self._progress)

    def _update_trial(self, state: SweepState, trial: TrialState, live: bool, won: bool) -> None:
        status = "FAILED" if trial.reason in FAILURES else "KILLED" if trial.reason == "interrupted" else "FINISHED"
        if trial.state == "running":
            status = "RUNNING" if live else "KILLED"
        facts = [
            status,
            trial.reason,
            trial.detail,
            len(trial.evaluations),
            list(trial.checkpoints),
            bool(trial.test),
            won,
        ]
        mark, known = digest([*facts, trial.parameters]), self._runs.get(self._key(trial))
        if known and known.digest == mark and known.status == status:
            return
        run = self._run(state, self._key(trial), trial.name, trial.created, "rerun" if trial.confirms else "trial")
        # The horizon can be raised, and MLflow's params can never change.
        loop = {key: value for key, value in trial.loop.items() if f"loop.{key}" not in CHANGEABLE}
        settled = trial.parameters or trial.evaluations or trial.reason in FAILURES  # A task may derive some.
        params = flattened(trial.params) | flattened(loop, "loop.") if settled else {}
        if params and not run.params:
            whole = {"params": trial.params, "loop": trial.loop, "task_args": state.sweep.get("task_args")}
            artifacts.put_text(self.client, run, "config.json", json.dumps(whole, indent=1, ensure_ascii=False))
        if trial.traceback:
            artifacts.put_text(self.client, run, "traceback.txt", trial.traceback)
        if trial.checkpoints or run.digest:
            artifacts.publish(self.client, run, artifacts.wanted(state, trial), "best" if won else None)
        tags = {
            "trial": trial.name,
            "state": trial.state,
            "reason": trial.reason or "",
            "detail": trial.detail,
            "winner": won,
            **({"seed": trial.loop["seed"]} if "seed" in trial.loop else {}),
            "epochs": trial.epochs,
            **({"parameters": trial.parameters} if trial.parameters else {}),
            **({"confirms": trial.confirms} if trial.confirms else {}),
            EPOCH: max(trial.epochs if trial.evaluations else -1, run.epoch),
            DIGEST: mark,
        }
        run.set_status(self.client, status, trial.updated)
        run.write(self.client, list(_metrics(state, trial, run.epoch)), params, tags, self._progress)


def _metrics(state: SweepState, trial: TrialState, after: int) -> Iterator[Metric]:
    """With the record's own times, as MLflow stores an identical entry once."""
    every_norm, best = state.sweep["tracking"].get("weight_norms"), math.inf
    for evaluation in trial.evaluations:
        metrics, value = evaluation["metrics"], evaluation["metrics"].get(state.metric, math.nan)
        if math.isfinite(value) and state.sign * value < best:
            best, metrics = state.sign * value, {**metrics, f"best/{state.metric}": value}
        for name, value in metrics.items() if evaluation["epoch"] > after else ():
            if every_norm or not name.startswith("weight_norm/") or name == "weight_norm/total":
                yield Metric(safe_key(name), value, int(evaluation["time"] * 1000), evaluation["epoch"])
    if trial.test and trial.best:
        for name, value in trial.test["metrics"].items():
            step = trial.checkpoints.get(trial.test["checkpoint"], trial.best)["epoch"]
            yield Metric(safe_key(name), value, int(trial.test["time"] * 1000), step)
