"""CSV text as rows of any length that know their line, one row at a time."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager

from latebloom.errors import InputError

MAX_COLUMNS = 65_536

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@contextmanager
def cells_up_to(characters: int) -> Iterator[None]:
    """The csv module has one limit for the whole process, which a long note or an unclosed quote would exceed."""
    previous = csv.field_size_limit(max(characters, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def read_rows(source: str, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without the spaces around their cells."""
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")  # StringIO would take four bytes a character.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if len(cells) > MAX_COLUMNS:
            raise InputError(f"{source} has over {MAX_COLUMNS:,} cells in a row. Keep only the columns needed.")
        stripped = list(map(str.strip, cells))
        if any(stripped):
            yield line, stripped
        line = reader.line_num + 1
