"""The header and the runs in CSV text, among the titles, comments and totals that people keep around them."""

import itertools
import re
from collections.abc import Sequence

from latebloom.errors import InputError
from latebloom.scaling.cells import normalize_name, possible_marks
from latebloom.scaling.csv_rows import Row, read_rows
from latebloom.scaling.sheet import Sheet

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 100
_HEADER_WITHIN_CHARACTERS = 1_000_000
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean|median):?", re.IGNORECASE)


def csv_sheet(source: str, text: str, wanted: Sequence[str]) -> Sheet:
    delimiter, header, body = _find_header(source, text, wanted)
    sheet = Sheet(source, header, rows=[], places=[], points_are_decimal=delimiter != ";")
    last_named_column = max(number for number, title in enumerate(header, 1) if title)
    short_lines = []
    for line, cells in body:
        if any("\n" in cell and cell.count(delimiter) >= len(header) - 1 for cell in cells):
            raise InputError(f"{source}, line {line}: a quote runs on into the next rows. Close or remove it.")
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if is_comment or cells == header:
            continue
        label = next(cell for cell in cells if cell)
        if _SUMMARY.fullmatch(label):
            sheet.notes.append(f'line {line}, "{label}", is not a run and is left out.')
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{source}, line {line} has {len(cells)} cells, and the header {len(header)}. "
                f"Put quotes around any value that holds {delimiter!r}."
            )
        sheet.rows.append(cells + [""] * (len(header) - len(cells)))
        sheet.places.append(f"line {line}")
        if 1 < len(cells) < last_named_column:
            short_lines.append(line)
    if short_lines:
        where = f"line {short_lines[0]}"
        if len(short_lines) > 1:
            where += f" and {len(short_lines) - 1} more"
        sheet.notes.append(f"the last cells count as empty where a row is shorter than the header: {where}.")
    return sheet


def _find_header(source: str, text: str, wanted: Sequence[str]) -> tuple[str, list[str], list[Row]]:
    """The delimiter, the header and the rows below it.

    The header holds the most of `wanted`. Of equals it is the fullest, and then the first.
    """
    names = set(map(normalize_name, wanted))
    candidates = []
    for delimiter in _DELIMITERS:
        rows = read_rows(source, text[:_HEADER_WITHIN_CHARACTERS], delimiter)
        for index, row in enumerate(itertools.islice(rows, _HEADER_WITHIN_ROWS)):
            matches = len(names.intersection(map(normalize_name, row.cells)))
            if matches or _looks_like_header(row.cells):
                filled = sum(map(bool, row.cells))
                candidates.append(((matches, filled, -index), delimiter, index))
    if not candidates:
        raise InputError(f"{source} has no header. Put the names of the columns above the runs.")
    _, delimiter, index = max(candidates)
    header, *body = itertools.islice(read_rows(source, text, delimiter), index, None)
    return delimiter, header.cells, body


def _looks_like_header(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and not any(map(possible_marks, cells))
