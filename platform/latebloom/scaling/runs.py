"""The runs that a scaling law is fitted to: from a table or a sweep, through the user's conditions."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.conditions import choose_rows, read_conditions
from latebloom.scaling.csv_sheet import Reading
from latebloom.scaling.sheet import MAX_RUNS, Sheet, too_many_runs
from latebloom.scaling.sources import check_decimal, find_columns, sweep_folder, table_sheet
from latebloom.scaling.sweep_sheet import SWEEP_COLUMNS, mixed_settings, sweep_sheet

MAX_HELD_OUT = 10_000


@dataclass(frozen=True)
class Runs:
    columns: tuple[str, ...]  # the names of size, data and loss
    kept: np.ndarray  # (runs, 3), sorted, so that the order of a table's rows changes nothing
    larger: np.ndarray  # those left out only for being larger in size or data than any that is kept
    notes: list[str]
    is_maximised: bool = False
    has_target: bool = False  # whether `larger` is a ladder's target, and nothing else


def read_runs(
    table: Any, columns: Sequence[str | None], where: str | Sequence[str], dir: str, decimal: str | None
) -> Runs:
    check_decimal(decimal)
    conditions = read_conditions(where)
    if (folder := sweep_folder(table, dir)) is not None:
        names = [given or usual for given, usual in zip(columns, SWEEP_COLUMNS, strict=True)]
        sheet = sweep_sheet(folder, names[2])
    else:
        names = [name for name in columns if name]
        sheet = table_sheet(table, Reading(names, [condition.column for condition in conditions]))
    sheet.decimal = decimal
    used = find_columns(sheet, names)
    alike, chosen = choose_rows(sheet, conditions, used[:2])
    kept, others = _split(sheet, used, names, alike, chosen)
    if folder is not None:
        sheet.notes += mixed_settings(sheet, used[0], used[1], chosen)
    return Runs(tuple(names), in_order(kept), _larger(sheet, kept, others), sheet.notes)


def _split(
    sheet: Sheet, used: Sequence[int], names: Sequence[str], alike: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values of the chosen rows that are complete, and those of the other rows that are alike."""
    kept = []
    others = array("d")
    lacking = array("I")
    values = zip(*(sheet.numbers(column, alike) for column in used), strict=True)
    for row, run in zip(np.flatnonzero(alike).data, values, strict=True):
        if not chosen[row]:
            others.extend(run)
        elif not all(map(math.isfinite, run)):
            lacking.append(row)
        else:
            check_range(sheet, row, names, run)
            kept.append(run)
            if len(kept) > MAX_RUNS:
                raise too_many_runs(sheet.source)
    if lacking:
        sheet.notes.append(
            f"left out for lack of a finite {names[0]}, {names[1]} or {names[2]}: {sheet.places(lacking)}."
        )
    return np.array(kept).reshape(-1, 3), np.asarray(others).reshape(-1, 3)


def check_range(sheet: Sheet, row: int, names: Sequence[str], run: Sequence[float]) -> None:
    for name, value in zip(names, run, strict=True):
        if not 1e-30 < value < 1e30:
            raise InputError(
                f"{sheet.source}, {sheet.place(row)}: {name} is {value:g}, and a power law needs values above 0 "
                f"(from 1e-30 to 1e30). Correct it, or leave it out with --where '{name}>0'."
            )


def _larger(sheet: Sheet, kept: np.ndarray, others: np.ndarray) -> np.ndarray:
    largest = kept[:, :2].max(axis=0, initial=0)
    is_sound = ((others > 0) & (others < math.inf)).all(axis=1)
    larger = in_order(others[is_sound & (others[:, :2] > largest).any(axis=1)])
    if len(larger) <= MAX_HELD_OUT:
        return larger
    sheet.notes.append(f"of {len(larger):,} larger runs, {MAX_HELD_OUT:,} spread evenly by size test the law.")
    return larger[np.linspace(0, len(larger) - 1, MAX_HELD_OUT).round().astype(int)]


def in_order(runs: np.ndarray) -> np.ndarray:
    return runs[np.lexsort(runs.T[::-1])]
