"""A table as people keep one: Parquet, or CSV in whatever form a spreadsheet saved it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from latebloom.errors import InputError, nearest

MAX_BYTES = 50_000_000
# Tried in order, after the one that a byte-order mark names. cp1252 leaves five bytes undefined and palmos, its near
# twin, none, so no file gets as far as a statistical guess.
_ENCODINGS = ("utf-8", "cp1252", "palmos")
_HEADER_WITHIN = 100  # rows
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "infinity"}
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean|median):?", re.IGNORECASE)
_SPACES = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _folded(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", caseless(text)).strip()


def _parse(text: str, mark: str) -> float | None:
    """The number that this is when `mark` is the decimal mark, if any."""
    text = _SPACES.sub("", caseless(text).lstrip("'").replace("\N{MINUS SIGN}", "-"))
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.casefold() in _MISSING)


@dataclass
class Sheet:
    source: str
    header: list[str]
    rows: list[Sequence[Any]]
    places: list[str]  # of each row, for messages
    decimal: str | None = None  # the user's word on the decimal mark
    points_are_decimal: bool = True  # unless the cells show otherwise
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_records(cls, source: str, records: Sequence[Mapping[str, Any]]) -> "Sheet":
        keys = list(dict.fromkeys(key for record in records for key in record))
        rows: list[Sequence[Any]] = [[record.get(key) for key in keys] for record in records]
        return cls(source, list(map(str, keys)), rows, [f"row {n + 1}" for n in range(len(rows))])

    def find(self, name: str) -> int:
        """The column of that name, or else the one that differs from it only in case and spacing."""
        found = [n for n, title in enumerate(self.header) if title == name]
        found = found or [n for n, title in enumerate(self.header) if _folded(title) == _folded(name)]
        if not found:
            raise InputError(f'{self.source} has no column "{name}". {nearest(name, filter(None, self.header))}')
        if len(found) > 1:
            which = " and ".join(str(n + 1) for n in found)
            raise InputError(f'{self.source}: columns {which} could each be "{name}". Rename all but one.')
        return found[0]

    def numbers(self, column: int, rows: Sequence[int]) -> list[float]:
        """A missing value is NaN."""
        cells = [self.rows[row][column] for row in rows]
        texts = {row: c for row, c in zip(rows, cells, strict=True) if isinstance(c, str) and not _is_missing(c)}
        mark, values = self._mark(column, texts), []
        for row, cell in zip(rows, cells, strict=True):
            value = math.nan if _is_missing(cell) else _parse(cell, mark) if isinstance(cell, str) else cell
            if not isinstance(value, Real | Decimal) or isinstance(value, bool):
                form = "1234.5" if mark == "." else "1234,5"
                raise InputError(
                    f'{self.source}, {self.places[row]}: {self.header[column]} is "{cell!s:.40}". '
                    f"Write a number such as {form}, or leave the cell empty."
                )
            values.append(float(value))
        return values

    def _mark(self, column: int, texts: Mapping[int, str]) -> str:
        if self.decimal:
            return self.decimal
        readings = {row: (_parse(text, "."), _parse(text, ",")) for row, text in texts.items()}
        if shown := _marks_shown(list(texts.values())):
            return max(shown, key=shown.count)
        unclear = [row for row, (point, comma) in readings.items() if point != comma]
        if len(self._marks_anywhere) == 1:
            return next(iter(self._marks_anywhere))
        if not unclear or (self.points_are_decimal and not any("," in texts[row] for row in unclear)):
            return "."
        point, comma = readings[unclear[0]]
        raise InputError(
            f'{self.source}, {self.places[unclear[0]]}: {self.header[column]} is "{texts[unclear[0]]}", which could be '
            f"{point:g} or {comma:g}. Name the decimal mark with --decimal . or --decimal ,"
        )

    @cached_property
    def _marks_anywhere(self) -> set[str]:
        return set(_marks_shown([cell for row in self.rows[:1000] for cell in row if isinstance(cell, str)]))


def _marks_shown(texts: Sequence[str]) -> list[str]:
    """The decimal mark of each text that is a number with only one of them."""
    possible = ([mark for mark in ".," if _parse(text, mark) is not None] for text in texts)
    return [marks[0] for marks in possible if len(marks) == 1]


def parquet_records(content: bytes, source: str) -> list[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {source}: {error} Write the file again.") from None


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """The header of a CSV file is the row that holds the most of `wanted`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Keep one row per run, and only the columns needed.")
    if content.startswith(b"PAR1"):
        sheet = Sheet.of_records(str(path), parquet_records(content, str(path)))
    else:
        sheet = _read_csv(str(path), _decoded(content, path), wanted)
    if not sheet.rows:
        raise InputError(f"{path} has no rows. It needs a header, and a row for each run.")
    return sheet


def _decoded(content: bytes, path: Path) -> str:
    text = UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is neither CSV text nor Parquet. Save a workbook as CSV in UTF-8.")
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")


def _split(source: str, text: str, delimiter: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    reader, rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True), []
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((line, stripped))
            if len(rows) == limit:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}. Look for a quote that is never closed.") from None
    return rows


def _looks_like_header(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(_parse(cell, mark) is None for cell in cells for mark in ".,")


def _read_csv(source: str, text: str, wanted: Sequence[str]) -> Sheet:
    names = set(map(_folded, wanted))
    candidates = [
        (len(names & set(map(_folded, cells))), sum(map(bool, cells)), -place, delimiter)
        for delimiter in ",;\t|"
        for place, (_, cells) in enumerate(_split(source, text, delimiter, _HEADER_WITHIN))
        if names & set(map(_folded, cells)) or _looks_like_header(cells)
    ]
    if not candidates:
        raise InputError(f"{source} has no header. Put the names of the columns above the runs.")
    *_, place, delimiter = max(candidates)
    (_, header), *body = _split(source, text, delimiter)[-place:]
    sheet = Sheet(source, header, [], [], points_are_decimal=delimiter != ";")
    named, short = max(n + 1 for n, title in enumerate(header) if title), []
    for line, cells in body:
        if any("\n" in cell and cell.count(delimiter) >= len(header) - 1 for cell in cells):
            raise InputError(f"{source}, line {line}: a quote runs on into the next rows. Close or remove it.")
        if cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if _SUMMARY.fullmatch(label := next(filter(None, cells))):
            sheet.notes.append(f'line {line}, "{label}", is not a run and is left out.')
        elif any(cells[len(header) :]):
            raise InputError(
                f"{source}, line {line} has {len(cells)} cells, and the header {len(header)}. "
                f"Put quotes around any value that holds {delimiter!r}."
            )
        else:
            sheet.rows.append(cells + [""] * (len(header) - len(cells)))
            sheet.places.append(f"line {line}")
            short += [line] * (1 < len(cells) < named)
    if short:
        more = f" and {len(short) - 1} more" * (len(short) > 1)
        sheet.notes.append(
            f"the last cells count as empty where a row is shorter than the header: line {short[0]}{more}."
        )
    return sheet
