"""The runs that a scaling law is fitted to: from a table or a sweep, through the user's conditions."""

import math
import operator
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latebloom.errors import InputError, nearest
from latebloom.scaling.cells import caseless
from latebloom.scaling.sheet import MAX_RUNS, Sheet, too_many_runs
from latebloom.scaling.sweep_sheet import sweep_sheet
from latebloom.scaling.table_file import read_sheet
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import sweep_names
from latebloom.storage.store import Store, is_uri

MAX_HELD_OUT = 10_000
_LABELS_OFFERED = 30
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
        sheet = sweep_sheet(folder, names[2])
    else:
        names = [name for name in columns if name]
        tested = [condition.column for condition in conditions]
        sheet = read_sheet(Path(table).expanduser(), names, tested) if _is_path(table) else _in_memory(table)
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
    alike = np.ones(sheet.length, bool)
    for condition in conditions:
        if sheet.find(condition.column) in used[:2]:
            on_scale.append(condition)
        else:
            alike = _matching(sheet, alike, condition)
    rows = alike
    for condition in on_scale:
        rows = _matching(sheet, rows, condition)
    kept, others = _split(sheet, used, names, alike, rows)
    return Runs(tuple(names), _sorted(kept), _larger(sheet, kept, others), sheet.notes)


def _split(
    sheet: Sheet, used: Sequence[int], names: Sequence[str], alike: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values of the chosen rows that are complete, and those of the other rows that are alike."""
    kept = []
    others = array("d")
    lacking = array("I")
    values = zip(*(sheet.numbers(column, alike) for column in used), strict=True)
    for row, run in zip(np.flatnonzero(alike).data, values, strict=True):
        if not chosen[row]:
            others.extend(run)
        elif not all(map(math.isfinite, run)):
            lacking.append(row)
        else:
            _check_range(sheet, row, names, run)
            kept.append(run)
            if len(kept) > MAX_RUNS:
                raise too_many_runs(sheet.source)
    if lacking:
        listed = ", ".join(map(sheet.place, lacking[:5]))
        if len(lacking) > 5:
            listed += f" and {len(lacking) - 5} more"
        sheet.notes.append(f"left out for lack of a finite {names[0]}, {names[1]} or {names[2]}: {listed}.")
    return np.array(kept).reshape(-1, 3), np.asarray(others).reshape(-1, 3)


def _check_range(sheet: Sheet, row: int, names: Sequence[str], run: Sequence[float]) -> None:
    for name, value in zip(names, run, strict=True):
        if not 1e-30 < value < 1e30:
            raise InputError(
                f"{sheet.source}, {sheet.place(row)}: {name} is {value:g}, and a power law needs values above 0 "
                f"(from 1e-30 to 1e30). Correct it, or leave it out with --where '{name}>0'."
            )


def _larger(sheet: Sheet, kept: np.ndarray, others: np.ndarray) -> np.ndarray:
    largest = kept[:, :2].max(axis=0, initial=0)
    is_sound = ((others > 0) & (others < math.inf)).all(axis=1)
    larger = _sorted(others[is_sound & (others[:, :2] > largest).any(axis=1)])
    if len(larger) <= MAX_HELD_OUT:
        return larger
    sheet.notes.append(f"of {len(larger):,} larger runs, {MAX_HELD_OUT:,} spread evenly by size test the law.")
    return larger[np.linspace(0, len(larger) - 1, MAX_HELD_OUT).round().astype(int)]


def _sorted(runs: np.ndarray) -> np.ndarray:
    return runs[np.lexsort(runs.T[::-1])]


def _condition(text: str) -> _Condition:
    if not (found := _CONDITION.fullmatch(text)):
        raise InputError(
            f'--where "{text}" is not a column, one of = != < <= > >=, and a value. '
            "Try --where 'params<1e9', and repeat the option for each condition."
        )
    return _Condition(found[1], found[2].replace("==", "="), found[3].strip("'\""))


def _matching(sheet: Sheet, rows: np.ndarray, condition: _Condition) -> np.ndarray:
    name, sign, value = condition
    column = sheet.find(name)
    option = f"--where '{name}{sign}{value}'"
    equality = sign in ("=", "!=")
    try:
        number = float(value)
    except ValueError:
        if not equality:
            raise InputError(f'{option}: {sign} needs a number such as 1e9 or 0.5, got "{value}".') from None
        number = math.nan

    def spelled_alike() -> np.ndarray:
        wanted = caseless(value)
        return np.fromiter((caseless(text) == wanted for text in _texts(sheet, column, rows)), bool)

    if math.isnan(number):
        holds = spelled_alike()
        letters = _alphanumeric(value)
        others = zip(_texts(sheet, column, rows), holds.data, strict=True)
        near = next((text for text, held in others if not held and _alphanumeric(text) == letters), None)
        if near is not None:
            sheet.notes.append(f"{option} takes {near!r} for another value. If it is the same, correct the table.")
    else:
        compare = operator.eq if equality else _COMPARE[sign]
        try:
            holds = compare(np.fromiter(sheet.numbers(column, rows), float), number)
        except InputError:
            # A column of labels may hold one that looks like a number.
            if not equality or not (holds := spelled_alike()).any():
                raise
    matching = rows.copy()
    matching[rows] = ~holds if sign == "!=" else holds
    if not matching.any():
        hint = nearest(value, _first_labels(_texts(sheet, column, rows))) if sign == "=" else "Loosen it."
        raise InputError(f"{option} leaves no rows of {sheet.source}. {hint}")
    return matching


def _texts(sheet: Sheet, column: int, rows: np.ndarray) -> Iterator[str]:
    return ("" if cell is None else str(cell).strip() for _, cell in sheet.cells(column, rows))


def _first_labels(texts: Iterator[str]) -> set[str]:
    labels = set()
    for text in filter(None, texts):
        labels.add(text)
        if len(labels) == _LABELS_OFFERED:
            break
    return labels


@lru_cache(maxsize=256)  # A column of labels repeats a few.
def _alphanumeric(text: str) -> str:
    return re.sub(r"[\W_]", "", caseless(text))


def _is_path(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def _in_memory(table: Any) -> Sheet:
    try:
        if isinstance(table, list):
            return Sheet.of_records("the table", table)
        arrow = pa.table(table)
        return Sheet("the table", arrow.column_names, arrow.num_rows, lambda n: arrow.column(n).to_pylist())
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
