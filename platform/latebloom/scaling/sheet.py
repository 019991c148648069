"""A table's cells as they were given, with its columns found by name and read as numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

from latebloom.errors import InputError, nearest
from latebloom.scaling.cells import certain_marks, is_missing, normalize_name, parse_number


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
        if not found:
            found = [n for n, title in enumerate(self.header) if normalize_name(title) == normalize_name(name)]
        if not found:
            raise InputError(f'{self.source} has no column "{name}". {nearest(name, filter(None, self.header))}')
        if len(found) > 1:
            which = " and ".join(str(n + 1) for n in found)
            raise InputError(f'{self.source}: columns {which} could each be "{name}". Rename all but one.')
        return found[0]

    def numbers(self, column: int, rows: Sequence[int]) -> list[float]:
        """A missing value is NaN."""
        cells = [self.rows[row][column] for row in rows]
        texts = {
            row: cell for row, cell in zip(rows, cells, strict=True) if isinstance(cell, str) and not is_missing(cell)
        }
        mark = self._decimal_mark(column, texts)
        values = []
        for row, cell in zip(rows, cells, strict=True):
            if is_missing(cell):
                values.append(math.nan)
                continue
            value = parse_number(cell, mark) if isinstance(cell, str) else cell
            if not isinstance(value, Real | Decimal) or isinstance(value, bool):
                raise InputError(
                    f'{self.source}, {self.places[row]}: {self.header[column]} is "{cell!s:.40}". '
                    f"Write a number such as 1234{mark}5, or leave the cell empty."
                )
            values.append(float(value))
        return values

    def _decimal_mark(self, column: int, texts: Mapping[int, str]) -> str:
        """`texts` are the column's, by row."""
        if self.decimal:
            return self.decimal
        if marks := certain_marks(texts.values()):
            return max(marks, key=marks.count)
        if len(self._marks_anywhere) == 1:
            return next(iter(self._marks_anywhere))
        unclear = [row for row, text in texts.items() if parse_number(text, ".") != parse_number(text, ",")]
        if not unclear or (self.points_are_decimal and not any("," in texts[row] for row in unclear)):
            return "."
        text = texts[unclear[0]]
        raise InputError(
            f'{self.source}, {self.places[unclear[0]]}: {self.header[column]} is "{text}", which could be '
            f"{parse_number(text, '.'):g} or {parse_number(text, ','):g}. "
            "Name the decimal mark with --decimal . or --decimal ,"
        )

    @cached_property
    def _marks_anywhere(self) -> set[str]:
        return set(certain_marks(cell for row in self.rows[:1000] for cell in row if isinstance(cell, str)))
