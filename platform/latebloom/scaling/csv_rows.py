"""CSV text as rows of any length that know their line, parsed by pyarrow."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
from pyarrow import csv

from latebloom.errors import InputError

MAX_COLUMNS = 65_536  # pyarrow needs kilobytes of memory for each.


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(source: str, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without the spaces around their cells."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    line = 1
    for cells in _parse_ragged(source, _without_spaces_before_quotes(text, delimiter), delimiter):
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield Row(line, stripped)
        line += 1 + "".join(cells).count("\n")


def _without_spaces_before_quotes(text: str, delimiter: str) -> str:
    """People type `a, "b"`, and pyarrow sees a quote only at the very start of a cell."""
    return re.sub(rf'(?m)(^|{re.escape(delimiter)}) *((?:"[^"]*"?)++)', r"\1\2", text)


def _parse_ragged(source: str, text: str, delimiter: str) -> Iterator[tuple[str, ...]]:
    """A pyarrow table has one width. So rows of any other are set aside, and parsed with those that match them."""
    single_cells, set_aside = _parse(text, delimiter, width=1)
    texts = defaultdict(list)
    for row in set_aside:
        if row.actual_columns > MAX_COLUMNS:
            raise InputError(f"{source} has over {MAX_COLUMNS:,} cells in a row. Keep only the columns needed.")
        texts[row.actual_columns].append(row.text)
    by_width = {width: iter(_parse("\n".join(rows), delimiter, width)[0]) for width, rows in texts.items()}
    by_width[1] = iter(single_cells)
    widths = {row.number: row.actual_columns for row in set_aside}
    for number in range(1, len(single_cells) + len(set_aside) + 1):
        yield next(by_width[widths.get(number, 1)])


def _parse(text: str, delimiter: str, width: int) -> tuple[list[tuple[str, ...]], list[csv.InvalidRow]]:
    """The rows that have `width` cells, and the others."""
    others = []

    def set_aside(row: csv.InvalidRow) -> str:
        others.append(row)
        return "skip"

    content = f"{text}\n".encode()
    table = csv.read_csv(
        pa.BufferReader(content),
        # With threads, pyarrow does not number the rows. A row must fit in a block.
        read_options=csv.ReadOptions(column_names=[""] * width, use_threads=False, block_size=len(content)),
        parse_options=csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        convert_options=csv.ConvertOptions(column_types={"": pa.string()}),
    )
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True)), others
