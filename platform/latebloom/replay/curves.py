"""Recorded learning curves, from a table of configurations or from a sweep's own `metrics.parquet`."""

import math
import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from latebloom.config.best import Best
from latebloom.errors import InputError, nearest
from latebloom.storage.parquet_table import ParquetTable

MAX_PARAMETER_VALUES = 10_000_000
_ID_COLUMNS = ("config_id", "trial")
_NOT_METRICS = (*_ID_COLUMNS, "epoch")
_TEST = re.compile(r"test[_/]", re.IGNORECASE)
_VALIDATION = re.compile(r"val(?:id|idation)?([_/].+)")


@dataclass(frozen=True)
class Curve:
    """One configuration's evaluations, in order of epoch. Lower is better, whatever the mode."""

    epochs: list[int]
    values: list[float]
    trains: list[float | None]
    params: dict[str, Any]
    seconds: list[float] | None = None  # on the way to each evaluation

    @property
    def best(self) -> float:
        best = Best()
        for epoch, value in zip(self.epochs, self.values, strict=True):
            best.update(value, epoch)
        return best.value

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.values[-1])


@dataclass(frozen=True)
class Curves:
    curves: list[Curve]
    horizon: int
    metric: str
    train_metric: str | None
    mode: str

    @property
    def cut_short(self) -> int:
        """How many stop before the horizon with nothing wrong, so that what they would have reached is unknown."""
        return sum(curve.epochs[-1] < self.horizon and not curve.diverged for curve in self.curves)

    @property
    def epoch_seconds(self) -> float | None:
        """The mean over all recorded epochs, if the table was read with its seconds."""
        seconds = sum(sum(curve.seconds or ()) for curve in self.curves)
        return seconds / sum(curve.epochs[-1] for curve in self.curves) if seconds else None


def read_curves(
    path: str | Path, metric: str, mode: str, train_metric: str | None = None, with_seconds: bool = False
) -> Curves:
    """Read a table, or the folder of a sweep. `train_metric` defaults to the metric's training counterpart.

    A `train_metric` of "none" asks for none.
    """
    if mode not in ("min", "max"):
        raise InputError(f'mode must be "min" or "max", got "{mode}".')
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "metrics.parquet"
    with _opened(path) as table:
        return _curves(path, table, metric, mode, train_metric, with_seconds)


def _curves(
    path: Path, table: ParquetTable, metric: str, mode: str, train_metric: str | None, with_seconds: bool
) -> Curves:
    columns = table.names
    name = next((name for name in _ID_COLUMNS if name in columns), None)
    if name is None or "epoch" not in columns:
        raise InputError(
            f"{path} needs the columns config_id (or trial) and epoch, with a row per evaluation. "
            f"It has {', '.join(columns) or 'no columns':.1000}."
        )
    if not table.length:
        raise InputError(f"{path} has no rows.")
    sign = 1 if mode == "min" else -1
    values = _signed_values(path, table, metric, sign)
    if train_metric is None:
        train_metric = _training_counterpart(metric, columns)
    elif train_metric == "none" and "none" not in columns:
        train_metric = None
    trains = _signed_values(path, table, train_metric, sign) if train_metric else [None] * table.length

    seconds = _seconds_column(path, table) if with_seconds else None
    epoch_of_row = _epochs(path, table)
    rows = _rows_by_run(path, table, name)
    params: dict[Any, dict[str, Any]] = {}
    reruns: set[Any] = set()
    if name == "trial":
        params, reruns = _sweep_trials(path)
    if param_columns := [column for column in columns if column.startswith("hp_")]:
        first_rows = [numbers[0] for numbers in rows.values()]
        params = dict(zip(rows, _parameters(path, table, param_columns, first_rows), strict=True))

    curves = []
    horizon = 0
    for key in sorted(rows.keys() - reruns):
        by_epoch: dict[int, int] = {}
        for row in rows[key]:
            if by_epoch.setdefault(epoch := epoch_of_row[row], row) != row:
                raise InputError(f"{path}: {name} {key} has two rows for epoch {epoch}. Give each run its own {name}.")
        # Epoch 0 measures the initial weights, which no budget pays for.
        trained = sorted(epoch for epoch in by_epoch if epoch > 0)
        epochs = [epoch for epoch in trained if values[by_epoch[epoch]] is not None] or trained[:1]
        if not epochs:
            continue
        horizon = max(horizon, epochs[-1])
        found = [_nan_if_none(values[by_epoch[epoch]]) for epoch in epochs]
        # A live trial ends when it diverges, so the rows after that cost nothing.
        while len(found) > 1 and not math.isfinite(found[-1]) and not math.isfinite(found[-2]):
            found.pop()
            epochs.pop()
        paid = [(epoch, by_epoch[epoch]) for epoch in trained if epoch <= epochs[-1]]
        times = _times(f"{path}: {name} {key}", seconds, paid, epochs) if seconds else None
        curves.append(Curve(epochs, found, [trains[by_epoch[epoch]] for epoch in epochs], params.get(key, {}), times))
    if not any(math.isfinite(curve.best) for curve in curves):
        raise InputError(f'{path} has no finite value of "{metric}" after epoch 0.')
    return Curves(curves, horizon, metric, train_metric, mode)


def _seconds_column(path: Path, table: ParquetTable) -> list[Any]:
    seconds = list(table.column("seconds")) if "seconds" in table.names else []
    if all(each is None or (isinstance(each, float) and math.isnan(each)) for each in seconds):
        problem = "is empty" if seconds else "is missing"
        raise InputError(f'{path}: the column "seconds" {problem}, so there is no time to count. Use --cost epochs.')
    if not _is_numeric(table.schema.field("seconds").type):
        raise InputError(f'{path}: "seconds" must be a column of numbers: the time since the previous evaluation.')
    return seconds


def _times(run: str, seconds: list[Any], rows: list[tuple[int, int]], epochs: list[int]) -> list[float]:
    """For each of `epochs`. Of the `rows`, as (epoch, row), one without the metric adds its time to the next."""
    times = [0.0] * len(epochs)
    for epoch, row in rows:
        if seconds[row] is None or not 0 < float(seconds[row]) < math.inf:
            found = "empty" if seconds[row] is None else seconds[row]
            raise InputError(
                f"{run}, epoch {epoch}: seconds must be a number above 0, and is {found}. "
                "Mend or drop that configuration, or use --cost epochs."
            )
        times[bisect_left(epochs, epoch)] += float(seconds[row])
    return times


def _rows_by_run(path: Path, table: ParquetTable, id_column: str) -> dict[Any, "array[int]"]:
    rows: dict[Any, array[int]] = defaultdict(lambda: array("I"))
    for row, key in enumerate(table.column(id_column)):
        if key is None:
            raise InputError(f"{path}: row {row + 1} has no {id_column}.")
        rows[key].append(row)
    return rows


def _parameters(path: Path, table: ParquetTable, names: Sequence[str], rows: Sequence[int]) -> list[dict[str, Any]]:
    if len(names) * len(rows) > MAX_PARAMETER_VALUES:
        raise InputError(
            f"{path} has {len(names):,} parameters for each of {len(rows):,} configurations, and the limit is "
            f"{MAX_PARAMETER_VALUES:,} values in all. Keep only the parameters that vary."
        )
    return table.records(names, rows)


def _nan_if_none(value: float | None) -> float:
    return math.nan if value is None else value


@contextmanager
def _opened(path: Path) -> Iterator[ParquetTable]:
    if not path.is_file():
        raise InputError(f"there is no file {path}. Give a Parquet table of curves, or the folder of a sweep.")
    try:
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise InputError(
                    f"{path} is not a Parquet file. Convert a CSV file with "
                    "pyarrow.parquet.write_table(pyarrow.csv.read_csv(CSV), PARQUET)."
                )
            yield ParquetTable(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _signed_values(path: Path, table: ParquetTable, name: str, sign: int) -> list[float | None]:
    if _TEST.match(name):
        raise InputError(f'"{name}" is measured on the test split, which a search must never see. Use a val metric.')
    known = [
        field.name
        for field in table.schema
        if _is_numeric(field.type) and field.name not in _NOT_METRICS and not _TEST.match(field.name)
    ]
    if name in table.names and name not in known:
        raise InputError(f'{path}: "{name}" is not a metric: it must be a column of numbers, measured each epoch.')
    if name not in known:
        metrics = [column for column in known if not column.startswith("hp_")]
        raise InputError(f'{path} has no metric "{name}". {nearest(name, metrics):.1000}')
    return [None if value is None else sign * float(value) for value in table.column(name)]


def _training_counterpart(metric: str, columns: list[str]) -> str | None:
    match = _VALIDATION.fullmatch(metric)
    if match is None:
        return None
    candidates = [split + match[1] for split in ("full_train", "train")]
    return next((candidate for candidate in candidates if candidate in columns), None)


def _epochs(path: Path, table: ParquetTable) -> list[int]:
    epochs = []
    for row, epoch in enumerate(table.column("epoch")):
        if not isinstance(epoch, int | float) or not 0 <= epoch < math.inf or epoch != int(epoch):
            raise InputError(f"{path}: row {row + 1}: epoch must be a whole number from 0 up, got {epoch!r}.")
        epochs.append(int(epoch))
    return epochs


def _sweep_trials(metrics: Path) -> tuple[dict[Any, dict[str, Any]], set[Any]]:
    """Each trial's parameters, and the trials that only rerun a finalist on another seed."""
    path = metrics.with_name("trials.parquet")
    if not path.is_file():
        return {}, set()
    with _opened(path) as table:
        if "trial" not in table.names:
            return {}, set()
        names = [
            name for name in table.names if name in ("trial", "confirms", "member_of") or name.startswith("params/")
        ]
        trials = _parameters(path, table, names, range(table.length))
    params = {row["trial"]: {key: row[key] for key in row if key.startswith("params/")} for row in trials}
    return params, {row["trial"] for row in trials if row.get("confirms") or row.get("member_of")}
