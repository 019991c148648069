"""The header and the runs in CSV text, among the titles, comments and totals that people keep around them."""

import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latebloom.errors import InputError
from latebloom.scaling.cells import is_missing, normalize_name, possible_marks
from latebloom.scaling.csv_rows import Row, cells_up_to, read_rows
from latebloom.scaling.sheet import MAX_RUNS, SAMPLE_SIZE, Sheet, find_column, too_many_runs

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 100
_HEADER_WITHIN_CHARACTERS = 1_000_000
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean|median):?", re.IGNORECASE)
_SUMMARIES_NAMED = 20
_CELLS_PER_BLOCK = 10_000


class Reading(NamedTuple):
    """What is needed of a table. No other columns of a CSV file are kept."""

    wanted: Sequence[str]  # size, data, loss and any parameters; the header is the row that holds the most of them
    tested: Sequence[str]  # the columns that choose rows
    limit: int = MAX_RUNS
    spare: int = 0  # how many of the first columns to keep as well


class _Texts:
    """Many short texts, joined in blocks by NUL, which no CSV holds. Kept apart, each would cost 60 bytes more."""

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._latest: list[str] = []

    def append(self, text: str) -> None:
        self._latest.append(text)
        if len(self._latest) == _CELLS_PER_BLOCK:
            self._blocks.append("\0".join(self._latest))
            self._latest = []

    def __iter__(self) -> Iterator[str]:
        for block in self._blocks:
            yield from block.split("\0")
        yield from self._latest


def csv_sheet(source: str, text: str, reading: Reading) -> Sheet:
    wanted, tested, limit, spare = reading
    notes: list[str] = []
    lines = array("I")
    sample = _Texts()
    every_run_counts = len(wanted) >= 3 and not tested
    complete = 0
    with cells_up_to(len(text)):
        delimiter, header, body = _find_header(source, text, wanted)
        named = [find_column(source, header, name) for name in [*wanted, *tested]]
        columns = {n: _Texts() for n in [*named, *range(min(spare, len(header)))]}
        for line, cells in _runs(source, delimiter, header, body, notes):
            lines.append(line)
            for n, column in columns.items():
                column.append(cells[n] if n < len(cells) else "")
            if every_run_counts and not any(n >= len(cells) or is_missing(cells[n]) for n in named):
                complete += 1
                if complete > limit:
                    raise too_many_runs(source, limit)
            if len(lines) <= SAMPLE_SIZE:
                for cell in filter(None, cells):
                    sample.append(cell)
    return Sheet(
        source,
        header,
        length=len(lines),
        column=columns.__getitem__,
        place=lambda row: f"line {lines[row]}",
        sample=lambda: sample,
        points_are_decimal=delimiter != ";",
        notes=notes,
        kept=list(columns),
    )


def _runs(source: str, delimiter: str, header: list[str], body: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    """The rows that are runs. What the user should know of the rest is added to `notes`."""
    width = len(header)
    last_named_column = max(number for number, title in enumerate(header, 1) if title)
    short_lines = array("I")
    summaries = 0
    for line, cells in body:
        if "\n" in "".join(cells) and any("\n" in cell and cell.count(delimiter) >= width - 1 for cell in cells):
            raise InputError(f"{source}, line {line}: a quote runs on into the next rows. Close or remove it.")
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if is_comment or cells == header:
            continue
        label = cells[0] or next(filter(None, cells))
        if _SUMMARY.fullmatch(label):
            summaries += 1
            if summaries <= _SUMMARIES_NAMED:
                notes.append(f'line {line}, "{label}", is not a run and is left out.')
            continue
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{source}, line {line} has {len(cells)} cells, and the header {width}. "
                f"Put quotes around any value that holds {delimiter!r}."
            )
        if 1 < len(cells) < last_named_column:
            short_lines.append(line)
        yield line, cells
    if summaries > _SUMMARIES_NAMED:
        notes.append(f"{summaries - _SUMMARIES_NAMED:,} more rows of totals or averages are left out.")
    if short_lines:
        where = f"line {short_lines[0]}"
        if len(short_lines) > 1:
            where += f" and {len(short_lines) - 1} more"
        notes.append(f"the last cells count as empty where a row is shorter than the header: {where}.")


def _find_header(source: str, text: str, wanted: Sequence[str]) -> tuple[str, list[str], Iterator[Row]]:
    """The delimiter, the header and the rows below it.

    The header holds the most of `wanted`. Of equals it is the fullest, and then the first.
    """
    names = set(map(normalize_name, wanted))
    candidates = []
    for delimiter in _DELIMITERS:
        rows = read_rows(source, text[:_HEADER_WITHIN_CHARACTERS], delimiter)
        for index, (_, cells) in enumerate(itertools.islice(rows, _HEADER_WITHIN_ROWS)):
            matches = len(names.intersection(map(normalize_name, filter(None, cells))))
            if matches or _looks_like_header(cells):
                filled = sum(map(bool, cells))
                candidates.append(((matches, filled, -index), delimiter, index))
    if not candidates:
        raise InputError(f"{source} has no header. Put the names of the columns above the runs.")
    _, delimiter, index = max(candidates)
    rows = itertools.islice(read_rows(source, text, delimiter), index, None)
    _, header = next(rows)
    return delimiter, header, rows


def _looks_like_header(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and not any(map(possible_marks, filter(None, cells)))
