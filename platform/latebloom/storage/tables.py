"""The two Parquet tables that are derived from the record: a row for each trial, and for each evaluation."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from latebloom.config.differences import flattened
from latebloom.storage.events import Evaluated
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT = 1
_GROUP_CELLS = 250_000  # The metrics are written in groups of rows of about this size, and never held whole.
_FEWEST_GROUP_ROWS = 200  # Each group costs a description of each column.
_SPOOL_BYTES = 2**22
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
        "seconds": sum(evaluation.seconds for run in trial.runs for evaluation in run.evaluations),
        **({"member_of": trial.member_of} if state.averaged else {}),
    }


def _params_and_test_scores(trial: TrialState) -> dict[str, Any]:
    searched = {key.replace(".", "/", 1): value for key, value in trial.point.items() if key.startswith("loop.")}
    return flattened(trial.params, "params/") | searched | trial.test_metrics


def write_tables(state: SweepState) -> None:
    _write(state, "trials", [_trials_table(state)])
    _write(state, "metrics", _metrics_groups(state))


def _trials_table(state: SweepState) -> "pa.Table":
    import pyarrow as pa

    rows = [trial_row(state, trial) | _params_and_test_scores(trial) for trial in state.trials_and_means]
    keys = dict.fromkeys([*_TRIAL_COLUMNS, *(key for row in rows for key in row)])
    columns = {}
    for key in keys:
        values = _uniform([row.get(key) for row in rows])
        columns[_encodable(key)] = pa.array(values)
        if key in _TRIAL_COLUMNS:
            with suppress(pa.ArrowException):  # A seed may be too large for its type.
                columns[key] = columns[key].cast(_TRIAL_COLUMNS[key])
    return pa.table(columns)


def _metrics_groups(state: SweepState) -> Iterator["pa.Table"]:
    """At least one table, and all with the same columns."""
    rows = [(trial, evaluation) for trial in state.trials_and_means for evaluation in trial.evaluations]
    reported = dict.fromkeys(name for _, evaluation in rows for name in evaluation.metrics)
    for trial in state.trials.values():
        for names in {id(norms.names): norms.names for norms in trial.weight_norms.values()}.values():
            reported |= dict.fromkeys(names)
    places = {name: place for place, name in enumerate(reported)}
    size = max(_GROUP_CELLS // (len(places) + len(_METRIC_COLUMNS)), _FEWEST_GROUP_ROWS)
    for start in range(0, max(len(rows), 1), size):
        yield _metrics_table(rows[start : start + size], places)


def _metrics_table(rows: Sequence[tuple[TrialState, Evaluated]], places: dict[str, int]) -> "pa.Table":
    import numpy as np
    import pyarrow as pa

    values = np.zeros((len(places), len(rows)))
    absent = np.ones(values.shape, bool)  # apart from the values, as NaN is one
    norm_names: tuple[str, ...] = ()
    norm_places = np.zeros(0, int)
    for row, (trial, evaluation) in enumerate(rows):
        for name, value in evaluation.metrics.items():
            values[places[name], row] = value
            absent[places[name], row] = False
        if norms := trial.weight_norms.get(evaluation.epoch):
            if norms.names is not norm_names:
                norm_names = norms.names
                norm_places = np.array([places[name] for name in norm_names])
            values[norm_places, row] = np.frombuffer(norms.values, "<f8")
            absent[norm_places, row] = False
    columns = {
        key: pa.array([getattr(evaluation, key) for _, evaluation in rows], kind)
        for key, kind in _METRIC_COLUMNS.items()
    }
    for name, place in places.items():
        columns.setdefault(_encodable(name), pa.array(values[place], mask=absent[place]))
    return pa.table(columns)


def _write(state: SweepState, name: str, groups: Iterable["pa.Table"]) -> None:
    import pyarrow.parquet as pq

    remaining = iter(groups)
    first = next(remaining)
    schema = first.schema.with_metadata({"latebloom.format": str(FORMAT)})
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as file:
        with pq.ParquetWriter(file, schema, use_dictionary=list(_METRIC_COLUMNS)) as writer:
            writer.write_table(first)
            for group in remaining:
                writer.write_table(group)
        state.folder.write(f"{name}.parquet", file)


def _uniform(values: list[Any]) -> list[Any]:
    """A column of one type: lists, mappings, mixtures and integers that no number type holds become JSON text."""
    present = [value for value in values if value is not None]
    kinds = {type(value) for value in present}
    if kinds in ({bool}, {float}, set()):
        return values
    if kinds == {int} and all(abs(value) < 2**63 for value in present):
        return values
    if kinds <= {int, float} and all(map(_fits_a_float, present)):
        return [None if value is None else float(value) for value in values]
    return [None if value is None else _encodable(_as_text(value)) for value in values]


def _fits_a_float(number: float) -> bool:
    return isinstance(number, float) or (abs(number) < 2**1023 and float(number) == number)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except TypeError:  # JSON has no form for some keys.
        return repr(value)


def _encodable(text: str) -> str:
    """The name of a file that is not in UTF-8 reaches Python with lone surrogates, which Parquet cannot hold."""
    return text.encode(errors="backslashreplace").decode()
