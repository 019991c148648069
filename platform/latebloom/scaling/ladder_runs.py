"""What a ladder's finished steps say of its settings, read as `scale transfer` reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from latebloom.config.values import likeness
from latebloom.errors import InputError
from latebloom.scaling.cell_runs import choose_scales, read_rows, searched_runs
from latebloom.scaling.ladder_source import ladder_source
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.trial_rows import Source, column_of
from latebloom.storage.ladder import Stage
from latebloom.storage.store import Store


def ladder_runs(
    root: Store,
    steps: Sequence[Stage],
    keys: Sequence[str],
    alike: Mapping[str, Any] | None = None,
    units: tuple[str, str] = ("size", "data"),
) -> SearchedRuns:
    """A cell for each step that has results. `keys` are dotted, as `params.lr`, and name the runs' `params`.

    `alike` leaves out the trials that have another value of one of its keys, such as another optimizer.
    `units` name the size and the data in messages. Raises `InputError` if no step has a result, or no trial has
    a number for each key.
    """
    source = only_alike(
        ladder_source(root, steps, units=units), {column_of(key): value for key, value in (alike or {}).items()}
    )
    if unknown := [key for key in keys if column_of(key) not in source.sheet.header]:
        raise InputError(f"no trial of the ladder's steps has a value of {', '.join(unknown)}.")
    params = {key: source.sheet.find(column_of(key)) for key in keys}
    rows, _ = read_rows(source, list(params.values()), [])
    runs = searched_runs(source, choose_scales(source, params, rows), rows)
    return replace(runs, columns=(*runs.columns[:2], source.metric or runs.columns[2]))


def only_alike(source: Source, values: Mapping[str, Any]) -> Source:
    """Without the rows that have another value in one of these columns."""
    sheet = source.sheet
    is_kept = [True] * sheet.length
    for title, value in values.items():
        for row, cell in enumerate(sheet.column(sheet.find(title)) if title in sheet.header else ()):
            if cell is not None and likeness(cell) != likeness(value):
                is_kept[row] = False
    rows = list(compress(range(sheet.length), is_kept))
    fewer = replace(
        sheet,
        length=len(rows),
        column=lambda column: compress(sheet.column(column), is_kept),
        place=lambda row: sheet.place(rows[row]),
    )
    return replace(source, sheet=fewer, winners=[rows.index(row) for row in source.winners if is_kept[row]])
