"""The runs of a ladder, in which each step is one size and one amount of data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from latebloom.config.space_changes import is_number
from latebloom.errors import InputError
from latebloom.results.selection import select_winner
from latebloom.scaling.levels import MIN_LOG_GAP
from latebloom.scaling.sheet import Sheet
from latebloom.scaling.sweep_sheet import SWEEP_COLUMNS
from latebloom.scaling.trial_rows import (
    Source,
    TrialRow,
    column_of,
    is_maximised,
    left_out_notes,
    searched_columns,
    sheet_of,
    trial_rows,
)
from latebloom.storage.ladder import LadderRecord, Stage
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState, fold
from latebloom.storage.store import Store

_UNKNOWN_DATA = 1.0


@dataclass(frozen=True)
class _Step:
    stage: Stage
    state: SweepState
    results: list[TrialRow]  # the winner first
    poor: list[TrialRow]  # They diverged, or fell behind.


def ladder_source(
    root: Store,
    steps: Sequence[Stage],
    columns: Sequence[str | None] = (None, None, None),
    units: tuple[str, str] = ("size", "data"),
) -> Source:
    """`units` name the steps' own size and data, which stand unless `columns` names others."""
    notes: list[str] = []
    found = [step for stage in steps if (step := _read_step(root, stage, notes))]
    if not found:
        names = ", ".join(stage.sweep for stage in steps)
        raise InputError(f"no step of the ladder has a result yet ({names}). Run it first.")
    if len({(step.state.metric, step.state.sign) for step in found}) > 1:
        raise InputError("the ladder's steps are ranked by different metrics. Run it again, under another name.")
    whole = sheet_of("the ladder", [row for step in found for row in step.results + step.poor])
    size, data = (given or unit for given, unit in zip(columns[:2], units, strict=True))
    loss = columns[2] or SWEEP_COLUMNS[2]
    loss_title = whole.header[whole.find(loss)]
    sizes = _recorded(found, "size", notes) if size == units[0] else _of_winners(found, whole, size)
    amounts = _recorded(found, "data", notes) if data == units[1] else _of_winners(found, whole, data)
    size_title = size if size == units[0] else whole.header[whole.find(size)]
    data_title = data if data == units[1] else whole.header[whole.find(data)]

    rows: list[TrialRow] = []
    winners = []
    for step, step_size, step_data in zip(found, sizes, amounts, strict=True):
        if step_size is None or step_data is None:
            notes.append(f"left out {step.stage.sweep}, whose {size if step_size is None else data} is not known.")
            continue
        for row in step.poor:
            row.cells[loss_title] = math.nan
        winners.append(len(rows))
        for row in step.results + step.poor:
            row.cells |= {size_title: step_size, data_title: step_data}
            rows.append(row)
    if not rows:
        raise InputError(
            f"no step of the ladder has a known {size} and {data}. "
            "Name the settings that give them with --size and --data."
        )
    sheet = sheet_of("the ladder", rows, list(dict.fromkeys([*whole.header, size_title, data_title])))
    sheet.notes += notes
    return Source(
        sheet=sheet,
        columns=(size, data, loss),
        is_maximised=is_maximised(found[0].state, loss_title),
        searched=searched_columns([step.state for step in found]),
        scale_keys=frozenset(column_of(key) for step in found for key in step.stage.values),
        winners=winners,
        metric=found[0].state.metric,
    )


def units_of(ladder: LadderRecord) -> tuple[str, str]:
    """The names of its size and its data. What no step changes and nothing counts has no unit."""
    size = "size" if ladder.size_unit == "constant" else ladder.size_unit
    data = "data" if ladder.data_unit == "constant" else ladder.data_unit
    return size, data


def _read_step(root: Store, stage: Stage, notes: list[str]) -> _Step | None:
    state = fold(RecordReader(root / stage.sweep))
    if not state.id:
        return None
    rows = {row.trial.name: row for row in trial_rows(state)}
    ranking = [rows[trial.name] for trial in select_winner(state).ranking]
    results = [row for row in ranking if row.is_finished]
    if state.status == "finished" and ranking and ranking[0].was_held_back:
        # A paused trial can win, by its early best or because the budget ran out. Those that got as far are its peers.
        reached = ranking[0].trial.epochs
        furthest = max(row.trial.epochs for row in ranking if row.trial.usable)
        peers = [] if results else [row for row in ranking[1:] if row.was_held_back and row.trial.epochs == furthest]
        results = [ranking[0], *results, *peers]
        notes.append(f"the winner of {stage.sweep} was trained for only {reached} of its epochs.")
    if not results:
        notes.append(f"left out {stage.sweep}, in which no trial has finished with a result.")
        return None
    if state.status != "finished":
        notes.append(f"{stage.sweep} has not finished, so its best settings may still change.")
    counted = {row.trial.name for row in results}
    poor = [row for row in ranking if row.trial.name not in counted and (row.has_diverged or row.was_held_back)]
    counted |= {row.trial.name for row in poor}
    notes += left_out_notes(stage.sweep, [row for name, row in rows.items() if name not in counted])
    return _Step(stage, state, results, poor)


def _recorded(steps: Sequence[_Step], role: str, notes: list[str]) -> list[float | None]:
    """A step that has none recorded takes what its winner counted, if the others' are in that unit."""
    recorded = [getattr(step.stage, role) for step in steps]
    counted = [step.results[0].cells.get(SWEEP_COLUMNS[0 if role == "size" else 1]) for step in steps]
    pairs = list(zip(recorded, counted, strict=True))
    if role == "data" and not any(recorded) and not any(counted):
        notes.append("the steps' amounts of data are not known, and are taken to be the same. If not, give --data.")
        return [_UNKNOWN_DATA] * len(steps)
    if all(count and math.isclose(amount, count, rel_tol=MIN_LOG_GAP) for amount, count in pairs if amount):
        return [amount or count for amount, count in pairs]
    return recorded


def _of_winners(steps: Sequence[_Step], sheet: Sheet, name: str) -> list[float | None]:
    title = sheet.header[sheet.find(name)]
    return [_final_value(step.results[0], title) for step in steps]


def _final_value(row: TrialRow, title: str) -> float | None:
    """A metric, such as the tokens so far, is taken at the end of training."""
    value = row.trial.evaluations[-1].metrics.get(title, row.cells.get(title))
    return value if is_number(value) else None


def target_scale(source: Source) -> tuple[float, float] | None:
    """The size and data of a ladder's target, in the source's columns, if they are known."""
    if source.ladder is None or source.ladder.target is None:
        return None
    target = source.ladder.target
    settings = {column_of(key): value for key, value in target.values.items()}
    step = _read_step(source.root, target, []) if source.root else None
    scale = []
    units = units_of(source.ladder)
    for name, unit, recorded in zip(source.columns, units, (target.size, target.data), strict=False):
        column = source.sheet.find(name)
        title = source.sheet.header[column]
        value = recorded if name == unit else settings.get(title)
        if value is None and step:
            value = _final_value(step.results[0], title)
        of_steps = set(source.sheet.column(column))
        is_fixed = title.startswith(("params/", "loop/")) or of_steps == {_UNKNOWN_DATA}
        if value is None and is_fixed and len(of_steps) == 1:
            value = of_steps.pop()
        if not is_number(value) or value <= 0:
            return None
        scale.append(float(value))
    return scale[0], scale[1]


def target_run(source: Source) -> list[float] | None:
    """The size, data and loss of a ladder's target, if it has been trained."""
    scale = target_scale(source)
    if scale is None or source.ladder is None or source.ladder.target is None or source.root is None:
        return None
    step = _read_step(source.root, source.ladder.target, [])
    loss = step.results[0].cells.get(source.sheet.header[source.sheet.find(source.columns[2])]) if step else None
    return [*scale, loss] if is_number(loss) else None
