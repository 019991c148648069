"""The runs that a scaling law is fitted to: from a table or a sweep, through the user's conditions."""

import math
import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latebloom.errors import InputError, nearest
from latebloom.scaling.cells import caseless
from latebloom.scaling.sheet import Sheet
from latebloom.scaling.table_file import parquet_records, read_sheet
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import read_state, sweep_names
from latebloom.storage.status import FAILURES
from latebloom.storage.store import Store, is_uri

MAX_RUNS = 2000
_SWEEP_COLUMNS = ("parameters", "samples", "best_value")
_CONDITION = re.compile(r"\s*([^<>=!]*[^<>=!\s])\s*(<=|>=|!=|==|=|<|>)\s*([^<>=\s].*?)\s*")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Runs:
    columns: tuple[str, ...]  # the names of size, data and loss
    kept: np.ndarray  # (runs, 3), sorted, so that the order of a table's rows changes nothing
    larger: np.ndarray  # those left out only for being larger in size or data than any that is kept
    notes: list[str]


class _Condition(NamedTuple):
    column: str
    sign: str
    value: str


def read_runs(table: Any, columns: Sequence[str | None], where: Sequence[str], dir: str, decimal: str | None) -> Runs:
    if decimal not in (None, ".", ","):
        raise InputError(f'--decimal takes "." or ",", got "{decimal}".')
    conditions = [_condition(text) for text in where]
    if (folder := _sweep_folder(table, dir)) is not None:
        names = [given or usual for given, usual in zip(columns, _SWEEP_COLUMNS, strict=True)]
        sheet = _sweep_sheet(folder, names[2])
    else:
        names = [name for name in columns if name]
        sheet = read_sheet(Path(table).expanduser(), names) if _is_path(table) else _in_memory(table)
        if len(names) < 3:
            raise InputError(
                "name the columns of model size, amount of data and loss with --size, --data and --loss. "
                f"{sheet.source} has {', '.join(filter(None, sheet.header)):.1000}."
            )
    sheet.decimal = decimal
    used = [sheet.find(name) for name in names]
    if len(set(used)) < 3:
        raise InputError(f"--size, --data and --loss need three different columns, got {', '.join(names)}.")

    # Conditions on size and data come last, because the larger runs that only they leave out can test the law.
    on_scale = []
    alike = list(range(len(sheet.rows)))
    for condition in conditions:
        if sheet.find(condition.column) in used[:2]:
            on_scale.append(condition)
        else:
            alike = _matching(sheet, alike, condition)
    rows = alike
    for condition in on_scale:
        rows = _matching(sheet, rows, condition)
    values = dict(zip(alike, np.array([sheet.numbers(column, alike) for column in used]).T, strict=True))
    kept = _sorted([values[row] for row in _complete(sheet, rows, values, names)])
    if len(kept) > MAX_RUNS:
        raise InputError(f"there are {len(kept):,} runs, and the limit is {MAX_RUNS:,}. Choose some with --where.")
    largest = kept[:, :2].max(axis=0, initial=0)
    larger = [run for run in values.values() if ((run > 0) & (run < math.inf)).all() and (run[:2] > largest).any()]
    return Runs(tuple(names), kept, _sorted(larger), sheet.notes)


def _sorted(runs: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(sorted(map(tuple, runs))).reshape(-1, 3)


def _complete(sheet: Sheet, rows: list[int], values: Mapping[int, np.ndarray], names: Sequence[str]) -> list[int]:
    if lacking := [sheet.places[row] for row in rows if not np.isfinite(values[row]).all()]:
        listed = ", ".join(lacking[:5])
        if len(lacking) > 5:
            listed += f" and {len(lacking) - 5} more"
        sheet.notes.append(f"left out for lack of a finite {names[0]}, {names[1]} or {names[2]}: {listed}.")
    complete = [row for row in rows if np.isfinite(values[row]).all()]
    for row in complete:
        for name, value in zip(names, values[row], strict=True):
            if not 1e-30 < value < 1e30:
                raise InputError(
                    f"{sheet.source}, {sheet.places[row]}: {name} is {value:g}, and a power law needs values above 0 "
                    f"(from 1e-30 to 1e30). Correct it, or leave it out with --where '{name}>0'."
                )
    return complete


def _condition(text: str) -> _Condition:
    if not (found := _CONDITION.fullmatch(text)):
        raise InputError(
            f'--where "{text}" is not a column, one of = != < <= > >=, and a value. '
            "Try --where 'params<1e9', and repeat the option for each condition."
        )
    return _Condition(found[1], found[2].replace("==", "="), found[3].strip("'\""))


def _matching(sheet: Sheet, rows: list[int], condition: _Condition) -> list[int]:
    name, sign, value = condition
    column = sheet.find(name)
    option = f"--where '{name}{sign}{value}'"
    cells = [sheet.rows[row][column] for row in rows]
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    equality = sign in ("=", "!=")
    try:
        number = float(value)
    except ValueError:
        if not equality:
            raise InputError(f'{option}: {sign} needs a number such as 1e9 or 0.5, got "{value}".') from None
        number = math.nan
    holds = [caseless(text) == caseless(value) for text in texts]
    if not math.isnan(number):
        compare = operator.eq if equality else _COMPARE[sign]
        try:
            holds = [compare(cell, number) for cell in sheet.numbers(column, rows)]
        except InputError:
            if not equality or not any(holds):  # A column of labels may hold one that looks like a number.
                raise
    elif near := [
        t for t, held in zip(texts, holds, strict=True) if not held and _alphanumeric(t) == _alphanumeric(value)
    ]:
        sheet.notes.append(f"{option} takes {near[0]!r} for another value. If it is the same, correct the table.")
    if sign == "!=":
        holds = [not held for held in holds]
    matching = [row for row, held in zip(rows, holds, strict=True) if held]
    if not matching:
        known = list(dict.fromkeys(filter(None, texts)))
        hint = nearest(value, known[:30]) if sign == "=" else "Loosen it."
        raise InputError(f"{option} leaves no rows of {sheet.source}. {hint}")
    return matching


def _alphanumeric(text: str) -> str:
    return re.sub(r"[\W_]", "", caseless(text))


def _is_path(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def _in_memory(table: Any) -> Sheet:
    import pyarrow as pa

    try:
        records = table if isinstance(table, list) else pa.table(table).to_pylist()
        return Sheet.of_records("the table", records)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"cannot read a {type(table).__name__} as a table ({error}). Give a path, a sweep's name, a DataFrame, "
            "a dict of columns of one length, or a list of dicts."
        ) from None


def _sweep_folder(table: Any, dir: str) -> Store | None:
    if not _is_path(table):
        return None
    given = os.fspath(table)
    if is_uri(given):
        return Store(given.removesuffix("/trials.parquet"))
    path = Path(given).expanduser()
    if path.exists() and not path.is_dir():
        if path.name != "trials.parquet":
            return None
        import pyarrow.parquet as pq

        try:
            ours = {"trial", "best_epoch", "confirms"} <= set(pq.read_schema(path).names)
        except (OSError, ValueError):
            ours = False
        return Store(path.parent) if ours else None
    if (path / "trials.parquet").exists() or (path / FOLDER).is_dir():
        return Store(path)
    known = sweep_names(Store(dir))
    if given in known:
        return Store(dir) / given
    hint = nearest(given, known) if known else "Give a CSV or Parquet file, or --dir for a sweep."
    raise InputError(f'"{given}" is not a file, a sweep\'s folder or a sweep in {Store(dir)}. {hint}')


def _sweep_table(folder: Store, name: str) -> list[dict[str, Any]]:
    try:
        return parquet_records(folder.read(name), f"{folder}/{name}")
    except OSError as error:
        raise InputError(
            f"cannot read {folder}/{name}: {error.strerror or error}. A sweep needs both its trials.parquet and its "
            "metrics.parquet; `latebloom sync` writes them."
        ) from None


def _sweep_sheet(folder: Store, loss: str) -> Sheet:
    """A row for each trial, joined with its best evaluation, so that a loss has the samples seen when it was taken."""
    if loss == "best_value" and folder.names(FOLDER):
        root, _, name = folder.location.rpartition("/")
        if (state := read_state(Store(root or "/"), name)).sign < 0:
            raise InputError(f"{name} maximises {state.metric}, which is no loss. Name one, such as --loss val/loss.")
    trials = [trial for trial in _sweep_table(folder, "trials.parquet") if trial["confirms"] is None]
    evaluations = {(row["trial"], row["epoch"]): row for row in _sweep_table(folder, "metrics.parquet")}
    usable = [t for t in trials if t["reason"] not in FAILURES and t["best_epoch"]]
    rows = [evaluations.get((t["trial"], t["best_epoch"]), {"samples": None}) for t in usable]
    if not rows:
        raise InputError(f"the sweep in {folder} has no trial with a result. Run it first.")
    sheet = Sheet.of_records(str(folder), [trial | row for trial, row in zip(usable, rows, strict=True)])
    sheet.places = [f"trial {trial['trial']}" for trial in usable]
    if len(usable) < len(trials):
        sheet.notes.append(
            f"left out {len(trials) - len(usable)} of {len(trials)} trials: failed, or without a result."
        )
    if unfinished := sum(t["state"] != "ended" or t["reason"] in ("pruned", "interrupted") for t in usable):
        sheet.notes.append(
            f"{unfinished} of the sweep's trials stopped partway through their schedule, which overstates the loss "
            "for their data. Run a ladder with scheduler: none, or choose with --where reason=max_epochs."
        )
    return sheet
