"""The runs of one sweep that searches its settings at several sizes."""

import math
from collections.abc import Sequence

import numpy as np

from latebloom.config.space_changes import is_number
from latebloom.errors import InputError
from latebloom.scaling.levels import rows_by_cell
from latebloom.scaling.sources import find_columns
from latebloom.scaling.sweep_sheet import SWEEP_COLUMNS
from latebloom.scaling.trial_rows import (
    Source,
    TrialRow,
    check_counted,
    column_of,
    is_maximised,
    left_out_notes,
    searched_columns,
    sheet_of,
    trial_rows,
)
from latebloom.scaling.trial_scale import Amounts, deciding_keys, filled, has_whole_schedule
from latebloom.storage.record_files import FOLDER, RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store


def sweep_source(folder: Store, columns: Sequence[str | None]) -> Source:
    state = fold(RecordReader(folder))
    if not state.id:
        raise InputError(
            f"{folder} lacks a sweep's record, the folder {FOLDER}, which tells each trial's schedule and the keys "
            "that were searched. Give the whole folder of a sweep that has run."
        )
    rows = trial_rows(state)
    if not any(row.is_finished for row in rows):
        raise InputError(f"no trial of {state.name} has finished its schedule. Run the sweep to its end first.")
    whole = sheet_of(state.name, rows)
    check_counted(whole, columns[0], columns[1])
    names = [given or usual for given, usual in zip(columns, SWEEP_COLUMNS, strict=True)]
    size, data, loss = (whole.header[column] for column in find_columns(whole, names))

    scale_keys = []
    for title in (size, data):
        amounts = _amounts(rows, title, is_data=title == data)
        scale_keys += deciding_keys(state.searched_trials, amounts)
        for row, amount in zip(rows, amounts, strict=True):
            if amount is not None:
                row.cells[title] = amount
    behind = _behind([row for row in rows if row.is_finished or row.was_held_back], size, data)
    kept = []
    others = []
    for row in rows:
        if row.has_diverged or row.trial.name in behind:
            row.cells[loss] = math.nan
        if row.has_diverged or row.trial.name in behind or row.is_finished:
            kept.append(row)
        elif not row.was_held_back:
            others.append(row)
    sheet = sheet_of(state.name, kept, whole.header)
    sheet.notes += left_out_notes(state.name, others)
    if held_back := sum(row.was_held_back for row in rows):
        sheet.notes.append(
            f"the scheduler paused or pruned {held_back} trials while sizes competed with one another. The "
            f"{len(behind)} that were behind a finished trial of their own size and data count as poor, and the other "
            f"{held_back - len(behind)} are left out, so a size may lack its best run. Run the sweep with "
            "search.scheduler: none, or as a ladder."
        )
    return Source(
        sheet=sheet,
        columns=(names[0], names[1], names[2]),
        is_maximised=is_maximised(state, loss),
        metric=state.metric,
        searched=searched_columns([state]),
        scale_keys=frozenset(map(column_of, scale_keys)),
    )


def _amounts(rows: Sequence[TrialRow], title: str, is_data: bool) -> Amounts:
    trials = [row.trial for row in rows]
    if not any(title in trial.evaluations[-1].metrics for trial in trials if trial.evaluations):
        return [value if is_number(value := row.cells.get(title)) else None for row in rows]
    # A metric, such as the tokens so far, may grow until the schedule ends.
    amounts: Amounts = []
    for row in rows:
        is_known = row.trial.evaluations and (not is_data or has_whole_schedule(row.state, row.trial))
        value = row.trial.evaluations[-1].metrics.get(title) if is_known else None
        amounts.append(value if is_number(value) else None)
        row.cells[title] = None
    return filled(trials, amounts, is_data)


def _behind(rows: Sequence[TrialRow], size: str, data: str) -> set[str]:
    """The trials that were held back while a finished one of their cell did better. Others lost to other sizes."""
    placed = [row for row in rows if all(is_number(row.cells.get(key)) and row.cells[key] > 0 for key in (size, data))]
    scale = np.array([[row.cells[size], row.cells[data]] for row in placed], float).reshape(-1, 2)
    behind = set()
    for cell in rows_by_cell(scale[:, 0], scale[:, 1]):
        finished = [placed[n] for n in cell if placed[n].is_finished]
        held_back = [placed[n] for n in cell if placed[n].was_held_back]
        leading = {
            epoch: min((_best_by(row, epoch) for row in finished), default=math.inf)
            for epoch in {row.trial.epochs for row in held_back}
        }
        behind |= {row.trial.name for row in held_back if _best_by(row, row.trial.epochs) > leading[row.trial.epochs]}
    return behind


def _best_by(row: TrialRow, epoch: int) -> float:
    """Signed, so that lower is better."""
    values = (each.metrics[row.state.metric] for each in row.trial.improvements if each.epoch <= epoch)
    return min((row.state.sign * value for value in values), default=math.inf)
