"""What the TABLE of a command is: a file, a table in memory, a sweep or a ladder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from latebloom.errors import InputError, nearest
from latebloom.scaling.csv_sheet import Reading
from latebloom.scaling.sheet import Sheet
from latebloom.scaling.table_file import read_sheet
from latebloom.storage.ladder import FILE, is_ladder, ladder_names
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import sweep_names
from latebloom.storage.store import Store, is_uri


def table_sheet(table: Any, reading: Reading) -> Sheet:
    """Of a file, or a table in memory."""
    sheet = read_sheet(Path(table).expanduser(), reading) if _is_path(table) else _in_memory(table)
    if len(reading.wanted) < 3:
        raise InputError(
            "name the columns of model size, amount of data and loss with --size, --data and --loss. "
            f"{sheet.source} has {', '.join(filter(None, sheet.header)):.1000}."
        )
    return sheet


def find_columns(sheet: Sheet, names: Sequence[str]) -> list[int]:
    """Those of size, data and loss."""
    used = [sheet.find(name) for name in names]
    if len(set(used)) < 3:
        raise InputError(f"--size, --data and --loss need three different columns, got {', '.join(names)}.")
    return used


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f'--decimal takes "." or ",", got "{decimal}".')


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


def sweep_folder(table: Any, dir: str) -> Store | None:
    """Of a sweep or a ladder. None for any other table."""
    if not _is_path(table):
        return None
    given = os.fspath(table)
    if is_uri(given):
        return Store(given.removesuffix("/trials.parquet"))
    path = Path(given).expanduser()
    if path.exists() and not path.is_dir():
        if path.name == FILE:
            return Store(path.parent)
        if path.name != "trials.parquet":
            return None
        try:
            ours = {"trial", "best_epoch", "confirms"} <= set(pq.read_schema(path).names)
        except (OSError, ValueError):
            ours = False
        return Store(path.parent) if ours else None
    if (path / "trials.parquet").exists() or (path / FOLDER).is_dir() or (path.is_dir() and is_ladder(Store(path))):
        return Store(path)
    known = [*sweep_names(Store(dir)), *ladder_names(Store(dir))]
    if given in known:
        return Store(dir) / given
    hint = nearest(given, known) if known else "Give a CSV or Parquet file, or --dir for a sweep."
    raise InputError(f'"{given}" is not a file, a sweep\'s folder or a sweep in {Store(dir)}. {hint}')
