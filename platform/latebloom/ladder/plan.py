"""A ladder's steps in their order, each matched with the sweep that holds its results."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from latebloom.config.ladder import TRAINING_SECTIONS, Entry, section_of
from latebloom.config.ladder_sweeps import (
    check_ladder,
    ladder_of,
    open_target,
    stage_sweep,
    step_changes,
)
from latebloom.config.loop_settings import CHANGEABLE
from latebloom.config.space_changes import is_under
from latebloom.config.space_notation import holds_notation
from latebloom.config.sweep import Sweep
from latebloom.config.values import likeness
from latebloom.errors import InputError, SettingError
from latebloom.ladder.measuring import Measurements, Question, measure
from latebloom.ladder.scales import Scales, find_scales
from latebloom.storage.deletion import is_sweep
from latebloom.storage.ladder import LadderRecord, Stage, read_ladder
from latebloom.storage.store import Store
from latebloom.worker.task_validation import ValidationProcess


@dataclass(frozen=True)
class Plan:
    record: LadderRecord
    entries: dict[str, Entry]  # by the name of each one's sweep
    sources: dict[str, str]  # the user's code, which all the sweeps run as it was at this moment


@dataclass(frozen=True)
class Survey:
    """What follows from the sweep file and the task, without a look at any results."""

    scales: Scales
    sources: dict[str, str]


def survey(base: Sweep) -> Survey:
    """Raises InputError for a step or a target that could not run."""
    check_ladder(base)
    ladder = ladder_of(base)
    sweeps = [stage_sweep(base, entry, base.name, step_changes(base, entry)) for entry in ladder.step_entries]
    if ladder.target_entry:
        sweeps.append(open_target(base, ladder.target_entry))
    questions = [Question.of(entry.written_at, sweep) for entry, sweep in zip(ladder.entries, sweeps, strict=True)]
    measured: Measurements
    if base.script or not isinstance(base.task, str):  # Torch is not needed, or is loaded already.
        measured = measure(questions)
    else:
        with ValidationProcess(measure, questions) as process:
            measured = process.answer()
    return Survey(find_scales(sweeps, measured, has_target=bool(ladder.target_entry)), measured.sources)


def make_plan(base: Sweep, surveyed: Survey, root: Store) -> Plan:
    """What the ladder's last run predicted is kept for the steps that are still there."""
    folder = root / base.name
    if is_sweep(folder):
        raise InputError(
            f"{folder} holds a sweep that is no ladder. Use another name, as with name={base.name}-ladder."
        )
    ladder = ladder_of(base)
    scales = surveyed.scales
    before = read_ladder(folder)
    known = [*before.stages, *before.former] if before else []
    taken = {stage.sweep for stage in known}
    entries: dict[str, Entry] = {}

    def stage_for(index: int, kind: str, names: Iterable[str]) -> Stage:
        entry = ladder.entries[index]
        stage = next((each for each in known if _is(each, base.name, kind, entry)), None)
        if stage is None:
            stage = Stage(sweep=next(name for name in names if name not in taken), values={})
        if stage.sweep in entries:
            raise SettingError(entry.written_at, f"trains the same as {entries[stage.sweep].written_at}. Remove one.")
        size, data = scales.of(index)
        forecast = stage.forecast if (size, data) == (stage.size, stage.data) else None
        stage = replace(stage, values=entry.values, size=size, data=data, forecast=forecast)
        known.append(stage)
        taken.add(stage.sweep)
        entries[stage.sweep] = entry
        return stage

    order = list(range(len(ladder.steps)))
    if scales.size.amounts:
        order.sort(key=lambda index: (scales.size.amounts[index] * scales.data.amounts[index], scales.of(index)))
    steps = []
    for place, index in enumerate(order, 1):
        steps.append(stage_for(index, "step", (f"{base.name}-step{number}" for number in itertools.count(place))))
    target = None
    if ladder.target_entry:
        names = (f"{base.name}-target{number if number > 1 else ''}" for number in itertools.count(1))
        # Without its prediction, a run that is there already could not be told from another's.
        target = stage_for(len(order), "target", (name for name in names if not is_sweep(root / name)))
    record = LadderRecord(
        name=base.name,
        size_unit=scales.size.unit,
        data_unit=scales.data.unit,
        steps=steps,
        target=target,
        warnings=list(scales.warnings),
        former=[stage for stage in known if stage.sweep not in entries and is_sweep(root / stage.sweep)],
    )
    return Plan(record, entries, surveyed.sources)


def _is(stage: Stage, ladder_name: str, kind: str, entry: Entry) -> bool:
    return stage.sweep.startswith(f"{ladder_name}-{kind}") and _what_trains(stage.values) == _what_trains(entry.values)


def _what_trains(values: dict[str, Any]) -> str:
    """Without what may change when a sweep resumes: its ranges, its number of trials, its resources."""
    kept = {}
    for key, value in values.items():
        may_change = key != "loop.epochs" and is_under(key, CHANGEABLE)
        is_range = holds_notation(value) and "value" not in value
        if section_of(key) in TRAINING_SECTIONS and not may_change and not is_range:
            kept[key] = value
    return likeness(kept)
