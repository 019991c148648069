"""Brings MLflow in line with a sweep's state. Doing so twice, or after any crash, changes nothing."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..analysis.verdict import judge
from ..differences import flattened
from ..loop.settings import CHANGEABLE
from ..record.state import FAILURES, SweepState, TrialState
from . import artifacts
from .client import open_client
from .location import Tracker
from .names import safe_key, safe_value

from mlflow.entities import Metric, Param, RunTag  # isort: skip  # after .client has switched telemetry off

SWEEP, KEY, _EPOCH, _DIGEST = "latebloom.sweep", "latebloom.key", "latebloom.epoch", "latebloom.digest"
_PARENT = "parent"
_SWEEP_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


@dataclass
class Run:
    id: str
    artifact_uri: str
    status: str
    epoch: int = -1  # evaluations up to this one are in MLflow
    digest: str = ""  # of what was last written
    params: set[str] = field(default_factory=set)


class Mirror:
    """`complete` says that the state holds every trial, so that a run it does not know is left over from a lost one."""

    def __init__(self, tracker: Tracker, complete: bool = True, progress: Callable[[], None] = lambda: None) -> None:
        self._tracker, self._complete, self._progress = tracker, complete, progress
        self.client: Any = None
        self.experiment_id = ""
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
            if _PARENT not in self._runs or live:
                self._update_parent(state, live)
            winner = None if live else judge(state).winner
            for trial in state.trials.values():
                if trial.log or trial.evaluations:
                    self._update_trial(state, trial, live, trial is winner)
            if not live:
                self._update_parent(state, live)
                self._close_unknown(state)
        except BaseException:
            self._attached = None  # A call that timed out may have taken effect, so look again.
            raise

    def _key(self, trial: TrialState) -> str:
        # A torn record can lose a trial, whose name is then drawn again with other values.
        if trial.name not in self._keys:
            self._keys[trial.name] = f"{trial.name}-{_digest(trial.point)[:8]}"
        return self._keys[trial.name]

    def _attach(self, state: SweepState) -> None:
        self.client = client = self.client or open_client(self._tracker)
        experiment = client.get_experiment_by_name(state.name)
        if experiment and experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        location = self._tracker.artifacts and f"{self._tracker.artifacts}/{_digest(state.name)[:8]}"
        self.experiment_id = experiment.experiment_id if experiment else client.create_experiment(state.name, location)
        self._runs, self._keys = {}, {}
        for sweep_id in (*state.retired, state.id):
            for found in self._search(sweep_id):
                info, tags = found.info, found.data.tags
                run = Run(info.run_id, info.artifact_uri, info.status, int(tags.get(_EPOCH, -1)), tags.get(_DIGEST, ""))
                run.params = set(found.data.params)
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

    def _run(self, state: SweepState, key: str, name: str, created: float) -> Run:
        if key not in self._runs:
            environment = state.environment
            tags = {
                SWEEP: state.id,
                KEY: key,
                **{f"version.{k}": v for k, v in environment.get("versions", {}).items()},
            }
            tags |= {"mlflow.source.git.commit": environment["git"]} if environment.get("git") else {}
            tags |= {} if key == _PARENT else {"mlflow.parentRunId": self.parent.id}
            info = self.client.create_run(self.experiment_id, int(created * 1000), tags, name).info
            self._runs[key] = Run(info.run_id, info.artifact_uri, info.status)
        return self._runs[key]

    def _write(
        self,
        run: Run,
        metrics: list[Metric],
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
        status: str,
        end: float,
    ) -> None:
        """Tags go last, so the marks among them never claim more than MLflow holds."""
        fresh = {safe_key(key): value for key, value in params.items() if safe_key(key) not in run.params}
        if status != run.status:
            if status == "RUNNING":
                self.client.update_run(run.id, status)
            else:
                self.client.set_terminated(run.id, status, int(end * 1000))
            run.status = status
        listed = [Param(key, safe_value(value)) for key, value in fresh.items()]
        marks = [RunTag(key, safe_value(value)) for key, value in tags.items()]
        while len(metrics) > 800 or len(listed) > 80:  # A batch holds 1,000 entries, 100 of them params.
            self.client.log_batch(run.id, metrics[:800], listed[:80], synchronous=True)
            metrics, listed = metrics[800:], listed[80:]
            self._progress()
        self.client.log_batch(run.id, metrics, listed, marks, synchronous=True)
        run.params |= fresh.keys()
        run.epoch, run.digest = int(tags.get(_EPOCH, -1)), tags[_DIGEST]
        self._progress()

    def _update_parent(self, state: SweepState, live: bool) -> None:
        run = self._run(state, _PARENT, state.name, state.created)
        status, verdict = "RUNNING" if live else _SWEEP_STATUS.get(state.status, "KILLED"), judge(state)
        digest = _digest([status, verdict.sentence, state.sweep, state.baselines, not live and len(state.trials)])
        if digest == run.digest and status == run.status:
            return
        artifacts.put_text(self.client, run, "sweep.json", json.dumps(state.sweep, indent=1, ensure_ascii=False))
        winner, metrics = verdict.winner, {}
        if winner and not live:
            metrics = {**(state.baselines or {}), f"best/{state.metric}": winner.best_value}
            metrics |= winner.test["metrics"] if winner.test else {}
        tags = {"mlflow.note.content": verdict.sentence, "winner": winner.name if winner else "", _DIGEST: digest}
        params = {key: state.sweep[key] for key in ("task", "metric", "mode") if key in state.sweep}
        # Extending a sweep adds a step, so that the latest figures are the ones shown.
        step, stamp = sum(len(trial.evaluations) for trial in state.trials.values()), int(state.created * 1000)
        self._write(
            run, [Metric(safe_key(k), v, stamp, step) for k, v in metrics.items()], params, tags, status, state.updated
        )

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
        digest, known = _digest([*facts, trial.parameters]), self._runs.get(self._key(trial))
        if known and known.digest == digest and known.status == status:
            return
        run = self._run(state, self._key(trial), trial.name, trial.created)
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
            _EPOCH: max(trial.epochs if trial.evaluations else -1, run.epoch),
            _DIGEST: digest,
        }
        self._write(run, list(_metrics(state, trial, run.epoch)), params, tags, status, trial.updated)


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


def _digest(facts: Any) -> str:
    return hashlib.blake2b(repr(facts).encode(errors="replace"), digest_size=12).hexdigest()
