"""A table's cells as they were given, with its columns found by name and read as numbers, one cell at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from itertools import compress, islice
from numbers import Real
from typing import Any

import numpy as np

from latebloom.errors import InputError, nearest
from latebloom.scaling.cells import certain_marks, has_mark, is_missing, normalize_name, parse_number

MAX_RUNS = 2000
SAMPLE_SIZE = 1000  # the rows, or the cells of one column, that settle the decimal mark
_PLACES_NAMED = 5


def too_many_runs(source: str, limit: int = MAX_RUNS) -> InputError:
    return InputError(f"{source} has too many runs: the limit is {limit:,}. Choose some with --where.")


def find_column(source: str, header: Sequence[str], name: str) -> int:
    """The column of that name, or else the one that differs from it only in case and spacing."""
    found = [n for n, title in enumerate(header) if title == name]
    if not found:
        found = [n for n, title in enumerate(header) if normalize_name(title) == normalize_name(name)]
    if not found:
        raise InputError(f'{source} has no column "{name}". {nearest(name, filter(None, header)):.1000}')
    if len(found) > 1:
        which = " and ".join(str(n + 1) for n in found[:5])
        raise InputError(f'{source}: columns {which} could each be "{name}". Rename all but one.')
    return found[0]


def row_place(row: int) -> str:
    return f"row {row + 1}"


@dataclass
class Sheet:
    """Its methods take `rows` as a mask, which says of each row whether it is meant."""

    source: str
    header: list[str]
    length: int
    column: Callable[[int], Iterable[Any]]  # every cell of one column
    place: Callable[[int], str] = row_place  # of a row, for messages
    sample: Callable[[], Iterable[Any]] | None = None  # the cells of the first rows, if `column` cannot give them all
    decimal: str | None = None  # the user's word on the decimal mark
    points_are_decimal: bool = True  # unless the cells show otherwise
    notes: list[str] = field(default_factory=list)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for the titles in `header`
    kept: Sequence[int] | None = None  # the columns that `column` gives, if not all

    @classmethod
    def of_records(cls, source: str, records: Sequence[Mapping[str, Any]]) -> "Sheet":
        keys = list(dict.fromkeys(key for record in records for key, _ in record.items()))
        return cls(source, list(map(str, keys)), len(records), lambda n: (record.get(keys[n]) for record in records))

    def find(self, name: str) -> int:
        return find_column(self.source, self.header, self.aliases.get(name, name))

    def places(self, rows: Sequence[int]) -> str:
        listed = ", ".join(map(self.place, rows[:_PLACES_NAMED]))
        return f"{listed} and {len(rows) - _PLACES_NAMED} more" if len(rows) > _PLACES_NAMED else listed

    def cells(self, column: int, rows: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Each with the number of its row."""
        return compress(enumerate(self.column(column)), rows.data)

    def texts(self, column: int, rows: np.ndarray) -> Iterator[str]:
        return ("" if cell is None else str(cell).strip() for _, cell in self.cells(column, rows))

    def numbers(self, column: int, rows: np.ndarray) -> Iterator[float]:
        """A missing value is NaN."""
        mark = self.decimal
        for row, cell in self.cells(column, rows):
            if is_missing(cell):
                yield math.nan
                continue
            value = cell
            if isinstance(cell, str):
                if mark is None and has_mark(cell):
                    mark = self._decimal_mark(column, rows)
                value = parse_number(cell, mark or ".")
            if not isinstance(value, float | Real | Decimal) or isinstance(value, bool):
                raise InputError(
                    f'{self.source}, {self.place(row)}: {self.header[column]} is "{cell!s:.40}". '
                    f"Write a number such as 1234{mark or '.'}5, or leave the cell empty."
                )
            yield float(value)

    def _marked_texts(self, column: int, rows: np.ndarray) -> Iterator[tuple[int, str]]:
        return ((row, cell) for row, cell in self.cells(column, rows) if isinstance(cell, str) and has_mark(cell))

    def _decimal_mark(self, column: int, rows: np.ndarray) -> str:
        # Where a column has both marks, its cells with the other one are refused later, whichever is chosen here.
        marks = Counter(islice(certain_marks(text for _, text in self._marked_texts(column, rows)), SAMPLE_SIZE))
        if marks:
            return marks.most_common(1)[0][0]
        if len(self._marks_anywhere) == 1:
            return next(iter(self._marks_anywhere))
        if self.points_are_decimal and not any("," in text for _, text in self._unclear(column, rows)):
            return "."
        unclear = next(self._unclear(column, rows), None)
        if unclear is None:
            return "."
        row, text = unclear
        raise InputError(
            f'{self.source}, {self.place(row)}: {self.header[column]} is "{text}", which could be '
            f"{parse_number(text, '.'):g} or {parse_number(text, ','):g}. "
            "Name the decimal mark with --decimal . or --decimal ,"
        )

    def _unclear(self, column: int, rows: np.ndarray) -> Iterator[tuple[int, str]]:
        for row, text in self._marked_texts(column, rows):
            if parse_number(text, ".") != parse_number(text, ","):
                yield row, text

    @cached_property
    def _marks_anywhere(self) -> set[str]:
        if self.sample:
            cells = self.sample()
        else:
            cells = (cell for n in range(len(self.header)) for cell in islice(self.column(n), SAMPLE_SIZE))
        return set(certain_marks(cell for cell in cells if isinstance(cell, str) and has_mark(cell)))
