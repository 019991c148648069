"""The ordinary sweeps that a ladder stands for."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from latebloom.config.averaging import averaged_values
from latebloom.config.differences import flattened
from latebloom.config.ladder import TRAINING_SECTIONS, Entry, Ladder, section_of
from latebloom.config.space import Point
from latebloom.config.space_changes import is_under
from latebloom.config.space_notation import as_constant
from latebloom.config.sweep import Sweep
from latebloom.config.sweep_file import changed_sweep
from latebloom.errors import InputError, SettingError

_ONE_RUN = {
    "search.trials": 1,
    "search.budget": {},
    "search.sampler": "random",
    "search.scheduler": "none",
    "search.grace": None,
    "search.factor": None,
    "search.first": [],
    "search.learn_from": [],
    "search.confirm": None,
    "search.stack": 1,
}
_OF_A_SEARCH = [key for key in _ONE_RUN if key not in ("search.confirm", "search.stack")]


def ladder_of(base: Sweep) -> Ladder:
    assert base.ladder is not None
    return base.ladder


def step_changes(base: Sweep, entry: Entry, is_first: bool = True) -> dict[str, Any]:
    """All that sets a step's sweep apart from the ladder's, by dotted key."""
    changes: dict[str, Any] = {"tracking.experiment": base.tracking.experiment or base.name}
    if base.tracking.register_as:
        changes["tracking.register_as"] = None  # That name is for the target's model.
    if "sampler" not in base.search.model_fields_set:
        changes["search.sampler"] = "sobol"  # A step has few trials, and random ones leave gaps.
    if base.search.learn_from and not is_first:
        changes["search.learn_from"] = []
    for limit, amount in base.search.budget.model_dump(exclude_none=True).items():
        changes[f"search.budget.{limit}"] = amount / len(ladder_of(base).steps)
    return changes | entry.values


def target_changes(base: Sweep, entry: Entry, settings: Point) -> dict[str, Any]:
    """Likewise for the target, trained once with these values of what the steps searched."""
    changes: dict[str, Any] = {"tracking.experiment": base.tracking.experiment or base.name, **_ONE_RUN}
    if "loop.seed" in averaged_values(base.search.average_over):
        folds = {key: values for key, values in averaged_values(base.search.average_over).items() if key != "loop.seed"}
        changes["search.average_over"] = folds
    return changes | entry.values | {key: as_constant(value) for key, value in settings.items()}


def open_target(base: Sweep, entry: Entry) -> Sweep:
    """The target's sweep with the ranges still in it, for which the steps must find values."""
    return stage_sweep(base, entry, base.name, {"search.first": [], **entry.values})


def stage_sweep(base: Sweep, entry: Entry, name: str, changes: Mapping[str, Any]) -> Sweep:
    """An error in it points to the line of the step, where that is the cause."""
    written_at = {change.key: change.written_at for change in entry.changes}
    try:
        return changed_sweep(base, {"ladder": None, "name": name, **changes}, written_at)
    except InputError as error:
        raise InputError(f"{error} (in {entry.written_at})") from None


def check_ladder(base: Sweep) -> None:
    """Refuse now what would otherwise show only after the smaller steps have run."""
    ladder = ladder_of(base)
    try:
        _check_overrides(base._overrides, ladder)
        steps = [stage_sweep(base, entry, base.name, step_changes(base, entry)) for entry in ladder.step_entries]
        _check_entries(ladder)
        _check_spelling(base, ladder)
        if not any(step.space.dimensions for step in steps):
            raise SettingError("ladder", "searches nothing. Give a range under params, such as lr's.")
        if ladder.target_entry:
            _check_target(base, ladder.target_entry, steps)
    except SettingError as error:
        raise base.located(error) from None


def _check_overrides(overrides: Sequence[str], ladder: Ladder) -> None:
    for override in overrides:
        key = override.partition("=")[0].strip()
        if section_of(key) in TRAINING_SECTIONS and is_under(key, list(ladder.set_everywhere())):
            raise InputError(
                f"override {override:.200}: every step of the ladder sets {key}, so this would have no effect. "
                f"Change one, as with ladder.steps.0.{key.removeprefix('params.')}=..., or add ladder=null."
            )


def _check_entries(ladder: Ladder) -> None:
    for entry in ladder.step_entries:
        for change in entry.changes:
            if is_under(change.key, ["search.average_over"]):
                raise SettingError(change.written_at, "would make the steps' results incomparable. Set it for all.")


def _check_spelling(base: Sweep, ladder: Ladder) -> None:
    """A step with `widht` would train the first step's width, and pass for a larger model."""
    uses = Counter(key for entry in ladder.entries for key in entry.values)
    known = set(flattened({"params": base.params}))
    for entry in ladder.entries:
        lacking = {key.removeprefix("params.") for key in uses if key not in entry.values and uses[key] > 1}
        for change in entry.changes:
            name = change.key.removeprefix("params.")
            if name == change.key or uses[change.key] > 1 or any(is_under(key, [change.key]) for key in known):
                continue
            if close := difflib.get_close_matches(name[:100], sorted(lacking), n=1, cutoff=0.75):
                raise SettingError(
                    change.written_at,
                    f'is set nowhere else. Did you mean "{close[0]}"? If not, give it a value under params too.',
                )


def _check_target(base: Sweep, entry: Entry, steps: Sequence[Sweep]) -> None:
    opened = open_target(base, entry)
    for change in entry.changes:
        is_range = any(is_under(dimension.key, [change.key]) for dimension in opened.space.dimensions)
        if is_range or is_under(change.key, _OF_A_SEARCH):
            raise SettingError(change.written_at, "the target is trained once. To search at its size, make it a step.")
    searched = {dimension.key for step in steps for dimension in step.space.dimensions}
    for dimension in opened.space.dimensions:
        if dimension.key not in searched:
            name = dimension.key.removeprefix("params.")
            raise SettingError("ladder.target", f"needs a value of {name}, as no step searches it. Add one.")
    stage_sweep(base, entry, base.name, target_changes(base, entry, opened.space.middle()))
