"""From a source's sheet to the runs that compete within each size and amount of data."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from latebloom.config.direction import known_mode
from latebloom.config.space_changes import is_number
from latebloom.errors import InputError
from latebloom.scaling.cells import is_missing, possible_marks
from latebloom.scaling.conditions import Condition, choose_rows
from latebloom.scaling.csv_sheet import Reading
from latebloom.scaling.ladder_source import ladder_source, units_of
from latebloom.scaling.levels import rows_by_cell
from latebloom.scaling.parameter_scales import Scale, choose_scale
from latebloom.scaling.runs import check_range
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.sheet import SAMPLE_SIZE, Sheet, too_many_runs
from latebloom.scaling.sources import check_decimal, find_columns, sweep_folder, table_sheet
from latebloom.scaling.sweep_source import sweep_source
from latebloom.scaling.trial_rows import Source
from latebloom.storage.ladder import read_ladder

_MAX_RUNS = 20_000  # A transfer law takes no more, so reading stops there.
_SPARE_COLUMNS = 60  # of a CSV file, in which to look for settings that were not named
_FEW = 0.5  # as a share of the runs


@dataclass(frozen=True)
class Rows:
    """Some of a sheet's rows, as numbers."""

    numbers: np.ndarray  # their places in the sheet
    values: np.ndarray  # (rows, columns): size, data, loss and then each parameter; the loss is NaN if not finite

    def where(self, mask: np.ndarray) -> "Rows":
        return Rows(self.numbers[mask], self.values[mask])


def open_source(
    table: Any,
    columns: Sequence[str | None],
    params: Sequence[str],
    conditions: Sequence[Condition],
    dir: str,
    decimal: str | None,
    mode: str | None = None,
) -> Source:
    check_decimal(decimal)
    if mode not in (None, "min", "max"):
        raise InputError(f"--mode should be min or max, got {mode!r:.40}.")
    if (folder := sweep_folder(table, dir)) is not None:
        if ladder := read_ladder(folder):
            source = ladder_source(folder.parent, ladder.steps, columns, units_of(ladder))
            source = replace(source, ladder=ladder, root=folder.parent)
        else:
            source = sweep_source(folder, columns)
        return replace(source, is_maximised=mode == "max") if mode else source
    names = [name for name in columns if name]
    wanted = [*names, *params] if len(names) == 3 else names
    tested = [condition.column for condition in conditions]
    sheet = table_sheet(table, Reading(wanted, tested, _MAX_RUNS, _SPARE_COLUMNS if params else 0))
    sheet.decimal = decimal
    implied = known_mode(names[2])
    is_maximised = (mode or implied) == "max"
    if params and not mode and implied != "min":
        how = "more" if is_maximised else "less"
        sheet.notes.append(f"{how} {names[2]} is taken to be better. --mode min or --mode max says which is.")
    elif is_maximised and not mode:
        sheet.notes.append(f"by its name, more {names[2]} is better. If less is, call the column loss.")
    return Source(sheet=sheet, columns=(names[0], names[1], names[2]), is_maximised=is_maximised)


def read_rows(source: Source, params: Sequence[int], conditions: Sequence[Condition]) -> tuple[Rows, Rows]:
    """The chosen runs, and the larger ones that only a condition on size or data leaves out."""
    sheet = source.sheet
    used = find_columns(sheet, source.columns)
    alike, chosen = choose_rows(sheet, conditions, used[:2])
    columns: list[Iterable[float]] = [sheet.numbers(column, alike) for column in used]
    columns += [_settings(source, column, alike) for column in params]
    kept, others, lacking = array("I"), array("I"), array("I")
    kept_values, other_values = array("d"), array("d")
    for row, (size, data, loss, *settings) in zip(np.flatnonzero(alike).data, zip(*columns, strict=True), strict=True):
        is_complete = all(map(math.isfinite, (size, data, *settings)))
        run = (size, data, loss if math.isfinite(loss) else math.nan, *settings)
        if not chosen[row]:
            if is_complete and size > 0 and data > 0:
                others.append(row)
                other_values.extend(run)
        elif not is_complete:
            lacking.append(row)
        else:
            check_range(sheet, row, source.columns[:2], (size, data))
            kept.append(row)
            kept_values.extend(run)
            if len(kept) > _MAX_RUNS:
                raise too_many_runs(sheet.source, _MAX_RUNS)
    *first, last = [*source.columns[:2], *(sheet.header[column] for column in params)]
    needed = f"{', '.join(first)} or {last}"
    if not kept:
        raise InputError(f"every run of {sheet.source} lacks a number for {needed}. Check the columns.")
    if lacking:
        sheet.notes.append(f"left out for lack of a number for {needed}: {sheet.places(lacking)}.")
    rows = Rows(np.asarray(kept), np.asarray(kept_values).reshape(len(kept), -1))
    rest = Rows(np.asarray(others), np.asarray(other_values).reshape(-1, rows.values.shape[1]))
    larger = rest.where((rest.values[:, :2] > rows.values[:, :2].max(axis=0)).any(axis=1))
    if len(larger.numbers) > _MAX_RUNS:
        raise too_many_runs(f"what --where holds out of {sheet.source}", _MAX_RUNS)
    sheet.notes += _placeholder_notes(source, rows)
    return rows, larger


def choose_scales(source: Source, params: dict[str, int], rows: Rows) -> dict[str, Scale]:
    searched = source.searched or {}
    return {
        name: choose_scale(name, values, searched.get(source.sheet.header[column], ()))
        for (name, column), values in zip(params.items(), rows.values[:, 3:].T, strict=True)
    }


def searched_runs(source: Source, scales: dict[str, Scale], rows: Rows) -> SearchedRuns:
    """Runs with a 0 on a log scale are left out."""
    is_linear = np.array([scale.kind == "linear" for scale in scales.values()], bool)
    is_log = np.array([scale.kind == "log" for scale in scales.values()], bool)
    size, data, loss, *settings = rows.values[(rows.values[:, 3:][:, is_log] > 0).all(axis=1)].T
    notes = list(source.sheet.notes)
    for index, name in enumerate(scales):
        if is_log[index] and (zeros := int((rows.values[:, 3 + index] <= 0).sum())):
            won, cells = cells_won_by_zero(source, rows, index)
            notes.append(
                f"{name} is on a log scale, which has no place for 0, so the {zeros} runs with 0 are left out. "
                f"One of them was the best in {won} of {cells} cells."
            )
    return SearchedRuns(
        columns=source.columns,
        size=size,
        data=data,
        loss=loss,
        params=dict(zip(scales, settings, strict=True)),
        linear=frozenset(name for name, linear in zip(scales, is_linear, strict=True) if linear),
        is_maximised=source.is_maximised,
        notes=notes,
    )


def best_rows(source: Source, rows: Rows) -> Rows:
    """Of each cell in which a run has a loss. In a ladder, a step's confirmed winner goes before a luckier trial."""
    rows = rows.where(np.isfinite(rows.values[:, 2]))
    losses = -rows.values[:, 2] if source.is_maximised else rows.values[:, 2]
    has_lost = ~np.isin(rows.numbers, source.winners)
    cells = rows_by_cell(rows.values[:, 0], rows.values[:, 1])
    return rows.where(np.array([cell[np.lexsort([losses[cell], has_lost[cell]])[0]] for cell in cells], int))


def cells_won_by_zero(source: Source, rows: Rows, index: int) -> tuple[int, int]:
    """How many, and out of how many. `index` is the parameter's."""
    best = best_rows(source, rows).values[:, 3 + index]
    return int((best <= 0).sum()), len(best)


def _settings(source: Source, column: int, rows: np.ndarray) -> Iterable[float]:
    sheet = source.sheet
    if source.searched is None:
        texts = list(islice((text for text in sheet.texts(column, rows) if not is_missing(text)), SAMPLE_SIZE))
        if texts and not any(map(possible_marks, texts)) and texts[0][0].isalpha():
            raise _no_number(sheet, column, texts[0])
        return sheet.numbers(column, rows)
    # A choice may mix numbers with words, such as "auto", and those trials are left out.
    cells = [cell for _, cell in sheet.cells(column, rows)]
    if not any(map(is_number, cells)) and (first := next(filter(None, sheet.texts(column, rows)), "")):
        raise _no_number(sheet, column, first)
    return [cell if is_number(cell) else math.nan for cell in cells]


def _no_number(sheet: Sheet, column: int, example: str) -> InputError:
    title = sheet.header[column]
    return InputError(
        f'{title} has values such as "{example:.40}", and only a number can follow a law. '
        f"Fit each of its values apart, as with --where '{title}={example:.40}'."
    )


def _placeholder_notes(source: Source, rows: Rows) -> list[str]:
    """People write 0 or -1 for a run that failed, and it would then be the best."""
    losses = rows.values[:, 2]
    is_odd = (losses == 0) | (losses == -1)
    is_alone = is_odd.sum() == (losses <= 0).sum() and is_odd.sum() <= max(1, _FEW * len(losses))
    if source.searched is not None or source.is_maximised or not is_odd.any() or not is_alone:
        return []
    places = source.sheet.places(rows.numbers[is_odd].tolist())
    return [
        f"{source.columns[2]} is 0 or -1, and counts as the best, in {places}. "
        "If that marks a run that failed, leave the cell empty."
    ]
