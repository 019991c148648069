"""The best run of each size and amount of data, for `scale fit --best` and for a ladder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.cell_runs import best_rows, open_source, read_rows
from latebloom.scaling.conditions import read_conditions
from latebloom.scaling.ladder_source import target_run
from latebloom.scaling.levels import rows_by_cell
from latebloom.scaling.runs import Runs, in_order
from latebloom.scaling.sheet import MAX_RUNS, too_many_runs


def read_best_runs(
    table: Any, columns: Sequence[str | None], where: str | Sequence[str], dir: str, decimal: str | None
) -> Runs:
    conditions = read_conditions(where)
    source = open_source(table, columns, (), conditions, dir, decimal)
    rows, larger = read_rows(source, (), conditions)
    kept = best_rows(source, rows).values
    size, data, loss = source.columns
    if not len(kept):
        raise InputError(f"no run of {source.sheet.source} has a finite {loss}. Check the column.")
    if len(kept) > MAX_RUNS:
        raise too_many_runs(source.sheet.source)
    notes = source.sheet.notes
    if empty := len(rows_by_cell(rows.values[:, 0], rows.values[:, 1])) - len(kept):
        notes.append(f"left out {empty} of the pairs of {size} and {data}, at which no run has a finite {loss}.")
    held_out = best_rows(source, larger).values
    is_target_alone = not len(held_out)
    if target := target_run(source):
        held_out = np.vstack([held_out, target])
    names = (size, data, source.metric if source.metric and columns[2] is None else loss)
    return Runs(
        names,
        in_order(kept),
        in_order(held_out),
        notes,
        source.is_maximised,
        has_target=is_target_alone and bool(target),
    )
