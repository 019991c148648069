"""`lb.fit_transfer_law`: the transfer law of a table, a sweep or a ladder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latebloom.config.space_changes import is_number
from latebloom.errors import InputError
from latebloom.scaling.bounded_law import BoundedLaw, with_complements
from latebloom.scaling.cell_runs import Rows, cells_won_by_zero, choose_scales, open_source, read_rows, searched_runs
from latebloom.scaling.conditions import Condition, read_conditions
from latebloom.scaling.ladder_runs import only_alike
from latebloom.scaling.ladder_source import target_scale
from latebloom.scaling.levels import rows_by_cell
from latebloom.scaling.sources import find_columns
from latebloom.scaling.transfer import fit_transfer
from latebloom.scaling.trial_rows import Source
from latebloom.scaling.unnamed_settings import is_repeat, unnamed_warnings

_FEWEST_AMOUNTS = 3  # A ladder takes fewer numbers for a choice of kinds.


def fit_transfer_law(
    table: Any,
    size: str | None = None,
    data: str | None = None,
    loss: str | None = None,
    params: str | Sequence[str] = (),
    *,
    where: str | Sequence[str] = (),
    dir: str | os.PathLike[str] = "runs",
    decimal: str | None = None,
    mode: str | None = None,
) -> BoundedLaw:
    """Fit how the best value of each of `params` moves with size and data. The law's `predict` gives it for a target.

    `table` is a CSV or Parquet file, a sweep or a ladder (its name in `dir`, or its folder), a DataFrame, a dict of
    columns or a list of dicts. The other arguments name its columns, and a sweep or a ladder needs none of them. A run
    without a finite loss counts as diverged. `where` holds conditions such as "params<1e9", and the larger runs that
    they leave out test the law. `mode` is "min" or "max", where the loss's name does not tell which is better.
    """
    names = [params] if isinstance(params, str) else list(params or ())
    conditions = read_conditions(where)
    source = open_source(table, (size, data, loss), names, conditions, os.fspath(dir), decimal, mode)
    if source.ladder:
        source = _like_last_winner(source, names, conditions)
    columns = _find_params(source, names or _searched_numbers(source))
    rows, larger = read_rows(source, list(columns.values()), conditions)
    _refuse_scale_keys(source, columns, rows)
    source.sheet.notes += unnamed_warnings(
        source, [*find_columns(source.sheet, source.columns), *columns.values()], rows
    )

    both = Rows(np.concatenate([rows.numbers, larger.numbers]), np.vstack([rows.values, larger.values]))
    scales = choose_scales(source, columns, both)
    withheld = {}
    for index, (name, scale) in enumerate(scales.items()):
        won, cells = cells_won_by_zero(source, rows, index)
        if scale.kind == "log" and won and won >= cells / 2:
            withheld[name] = f"a {name} of 0 was the best in {won} of {cells} cells, and no power law gives 0. Use 0."
        if scale.kind == "complement" and source.ladder:
            scales[name] = replace(scale, kind="linear" if both.values[:, 3 + index].min() <= 0 else "log")
    runs = with_complements(searched_runs(source, scales, rows), scales)
    held_out = with_complements(searched_runs(source, scales, larger), scales) if len(larger.numbers) else None
    if source.metric and loss is None:
        runs = replace(runs, columns=(*runs.columns[:2], source.metric))
    return BoundedLaw(fit_transfer(runs, held_out), scales, withheld, target_scale(source))


def _like_last_winner(source: Source, params: Sequence[str], conditions: Sequence[Condition]) -> Source:
    """As the ladder does when it predicts, since the best rate for SGD says little about Adam's."""
    sheet = source.sheet
    named = {*_find_params(source, params).values(), *(sheet.find(condition.column) for condition in conditions)}
    alike = {}
    for column, title in enumerate(sheet.header):
        if title not in (source.searched or {}) or title in source.scale_keys or column in named or is_repeat(title):
            continue
        cells = list(sheet.column(column))
        present = [cell for cell in cells if cell is not None]
        is_amount = all(map(is_number, present)) and len(set(present)) >= _FEWEST_AMOUNTS
        if not is_amount and cells[source.winners[-1]] is not None:
            alike[title] = cells[source.winners[-1]]
    fewer = only_alike(source, alike)
    if fewer.sheet.length < sheet.length:
        listed = ", ".join(f"{title}={value}" for title, value in alike.items())
        sheet.notes.append(f"only trials with {listed:.300} count, like the last step's winner. --where takes others.")
    return fewer


def _find_params(source: Source, names: Sequence[str]) -> dict[str, int]:
    sheet = source.sheet
    taken = dict(zip(find_columns(sheet, source.columns), ("--size", "--data", "--loss"), strict=True))
    columns = {}
    for name in dict.fromkeys(names):
        is_setting = source.searched is not None and f"params/{name}" in sheet.header
        column = sheet.find(f"params/{name}" if is_setting else name)
        if column in taken:
            raise InputError(f"--param {name} is the same column as {taken[column]}. Name each column once.")
        taken[column] = f"--param {name}"
        columns[name] = column
    return columns


def _searched_numbers(source: Source) -> list[str]:
    """The searched keys of which every trial has a number, but for those that set the size or the data."""
    sheet = source.sheet
    if source.searched is None:
        raise InputError("name a column to predict with --param, such as --param lr. Repeat it for each one.")
    used = find_columns(sheet, source.columns)
    names = []
    for column, title in enumerate(sheet.header):
        if title in source.searched and title not in source.scale_keys and column not in used and not is_repeat(title):
            values = list(sheet.column(column))
            if all(map(is_number, values)) and len(set(values)) > 1:
                short = title.removeprefix("params/")
                names.append(title if short in source.searched else short)
    if not names:
        raise InputError(
            f"{sheet.source} searches no number that every trial has, other than those that set the size or the data "
            f"({', '.join(sorted(source.scale_keys)) or 'none'}). Search one, such as lr, or name one with --param."
        )
    return names


def _refuse_scale_keys(source: Source, columns: dict[str, int], rows: Rows) -> None:
    cells = rows_by_cell(rows.values[:, 0], rows.values[:, 1])
    for (name, column), values in zip(columns.items(), rows.values[:, 3:].T, strict=True):
        if source.sheet.header[column] in source.scale_keys and not any(np.ptp(values[cell]) for cell in cells):
            size, data, _ = source.columns
            raise InputError(
                f"{name} sets {size} or {data} in {source.sheet.source}, so its values never compete. Leave it out, or "
                "compare runs by another column, such as --data loop/steps_per_epoch for a batch size."
            )
