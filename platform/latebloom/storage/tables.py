"""The files derived from the record for people and their tools: two Parquet tables and a log for each trial."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from latebloom.config.differences import flattened
from latebloom.storage.state import SweepState, TrialState

FORMAT = 1
_TRIAL_COLUMNS = {
    "trial": "string",
    "state": "string",
    "reason": "string",
    "detail": "string",
    "epochs": "int64",
    "best_epoch": "int64",
    "best_value": "float64",
    "checkpoint": "string",
    "last_checkpoint": "string",
    "confirms": "string",
    "seed": "int64",
    "parameters": "int64",
    "samples": "int64",
    "seconds": "float64",
}
_METRIC_COLUMNS = {"trial": "string", "epoch": "int64", "step": "int64", "samples": "int64", "seconds": "float64"}


def trial_row(state: SweepState, trial: TrialState) -> dict[str, Any]:
    return {
        "trial": trial.name,
        "state": trial.state,
        "reason": trial.reason,
        "detail": trial.detail,
        "epochs": trial.epochs,
        "best_epoch": trial.best["epoch"] if trial.best else None,
        "best_value": trial.best_value,
        "checkpoint": state.checkpoint_path(trial, trial.best_checkpoint),
        "last_checkpoint": state.checkpoint_path(trial, trial.last_checkpoint),
        "confirms": trial.confirms,
        "seed": trial.loop.get("seed"),
        "parameters": trial.parameters,
        "samples": trial.evaluations[-1]["samples"] if trial.evaluations else 0,
        "seconds": sum(evaluation["seconds"] for evaluation in trial.evaluations),
    }


def _settings(trial: TrialState) -> dict[str, Any]:
    searched = {f"loop/{key[5:]}": value for key, value in trial.point.items() if key.startswith("loop.")}
    return flattened(trial.params, "params/") | searched | (trial.test["metrics"] if trial.test else {})


def write_tables(state: SweepState) -> None:
    trials = list(state.trials.values())
    _write(state, "trials", _TRIAL_COLUMNS, [trial_row(state, trial) | _settings(trial) for trial in trials])
    evaluations = [evaluation for trial in trials for evaluation in trial.evaluations]
    _write(
        state,
        "metrics",
        _METRIC_COLUMNS,
        [e["metrics"] | {key: e[key] for key in _METRIC_COLUMNS} for e in evaluations],
    )


def _write(state: SweepState, name: str, typed: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {}
    for key in dict.fromkeys([*typed, *(key for row in rows for key in row)]):
        values = [row.get(key) for row in rows]
        columns[key] = pa.array(values, typed[key]) if key in typed else pa.array(_uniform(values))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata={"latebloom.format": str(FORMAT)}), sink)
    state.folder.write(f"{name}.parquet", memoryview(sink.getvalue()))


def _uniform(values: list[Any]) -> list[Any]:
    """A column of one type: lists, mappings and mixtures become JSON text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({str}, {bool}, {float}, set()):
        return values
    if kinds <= {int, float}:
        exact = kinds == {int} and all(abs(value or 0) < 2**63 for value in values)
        return values if exact else [None if value is None else float(value) for value in values]
    return [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]


def write_logs(state: SweepState, trials: Iterable[TrialState]) -> None:
    for trial in trials:
        events = sorted([*trial.log, *trial.evaluations], key=lambda event: event["time"])
        lines = [line for event in events for line in _lines(state, event)]
        state.trial_folder(trial.name).write("log.txt", "".join(lines).encode(errors="replace"))


def _lines(state: SweepState, event: Mapping[str, Any]) -> Iterable[str]:
    said = []
    for phase, first, last, steps, reason in event.get("passes", ()):
        epochs = f"epoch {first}" if first == last else f"each of epochs {first} to {last}"
        said.append(f"{epochs}: {phase} pass of {steps} steps, {reason}")
    if event["kind"] == "evaluated":
        said.append(f"epoch {event['epoch']}: {state.metric} {event['metrics'].get(state.metric)}")
    elif event["kind"] == "started":
        said.append(f"training up to epoch {event['until']}")
    else:
        said.append(": ".join(event[key] for key in ("kind", "reason", "detail", "traceback") if event.get(key)))
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event["time"]))
    return (f"{stamp} {line}\n" for line in said)
