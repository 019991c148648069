"""The two Parquet tables that are derived from the record: a row for each trial, and for each evaluation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from latebloom.config.differences import flattened
from latebloom.storage.events import Evaluated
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
        "state": trial.status.state,
        "reason": trial.reason,
        "detail": trial.detail,
        "epochs": trial.epochs,
        "best_epoch": trial.best_epoch,
        "best_value": trial.best_value,
        "checkpoint": state.checkpoint_path(trial, trial.best_checkpoint),
        "last_checkpoint": state.checkpoint_path(trial, trial.last_checkpoint),
        "confirms": trial.rerun_of,
        "seed": trial.loop.get("seed"),
        "parameters": trial.parameters,
        "samples": trial.evaluations[-1].samples if trial.evaluations else 0,
        "seconds": sum(evaluation.seconds for evaluation in trial.evaluations),
    }


def _params_and_test_scores(trial: TrialState) -> dict[str, Any]:
    searched = {key.replace(".", "/", 1): value for key, value in trial.point.items() if key.startswith("loop.")}
    return flattened(trial.params, "params/") | searched | trial.test_metrics


def write_tables(state: SweepState) -> None:
    trials = list(state.trials.values())
    _write(
        state, "trials", _TRIAL_COLUMNS, [trial_row(state, trial) | _params_and_test_scores(trial) for trial in trials]
    )
    rows = [_metric_row(evaluation) for trial in trials for evaluation in trial.evaluations]
    _write(state, "metrics", _METRIC_COLUMNS, rows)


def _metric_row(evaluation: Evaluated) -> dict[str, Any]:
    return {
        **evaluation.metrics,
        "trial": evaluation.trial,
        "epoch": evaluation.epoch,
        "step": evaluation.step,
        "samples": evaluation.samples,
        "seconds": evaluation.seconds,
    }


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
        if kinds == {int} and all(abs(value or 0) < 2**63 for value in values):
            return values
        return [None if value is None else float(value) for value in values]
    return [value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values]
