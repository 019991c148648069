"""A sweep's trials as the rows of a sheet, read from its record, so that it need not have ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.direction import known_mode
from latebloom.config.space import Distribution
from latebloom.config.space_changes import space_of
from latebloom.errors import InputError
from latebloom.scaling.sheet import Sheet
from latebloom.scaling.trial_scale import filled, has_whole_schedule, scheduled_samples
from latebloom.storage.ladder import LadderRecord
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState


@dataclass
class TrialRow:
    state: SweepState
    trial: TrialState
    cells: dict[str, Any]  # by column

    @property
    def is_finished(self) -> bool:
        """Whether it trained for as long as it would have alone."""
        trial = self.trial
        has_own_end = trial.status is TrialStatus.STOPPED and not trial.was_stopped_by_user
        return trial.usable and (has_own_end or has_whole_schedule(self.state, trial))

    @property
    def has_diverged(self) -> bool:
        trial = self.trial
        never_finite = trial.status is TrialStatus.COMPLETED and trial.best is None and not trial.is_infeasible
        return trial.status is TrialStatus.DIVERGED or never_finite

    @property
    def was_held_back(self) -> bool:
        """By the scheduler."""
        return self.trial.usable and self.trial.status in (TrialStatus.PAUSED, TrialStatus.PRUNED)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Runs of several settings at each size and amount of data. A run without a loss diverged or fell behind."""

    sheet: Sheet
    columns: tuple[str, str, str]  # the names of size, data and loss
    is_maximised: bool
    # The rest is known of sweeps and ladders only.
    metric: str | None = None  # what `best_value` is of
    searched: dict[str, list[Distribution]] | None = None  # by column, in each sweep that searches it
    scale_keys: frozenset[str] = frozenset()  # the searched columns that set the size or the data
    winners: list[int] = field(default_factory=list)  # the rows that won a ladder's steps
    ladder: LadderRecord | None = None
    root: Store | None = None  # the folder of the ladder's sweeps


def column_of(key: str) -> str:
    """`params/lr` for `params.lr`, as in a sweep's tables."""
    return key.replace(".", "/", 1)


def trial_rows(state: SweepState) -> list[TrialRow]:
    """One for each configuration, so neither a rerun nor a member of an averaged trial."""
    trials = state.searched_trials
    sizes = filled(trials, [trial.parameters or None for trial in trials], is_data=False)
    amounts = filled(trials, scheduled_samples(state, trials), is_data=True)
    searched = [dimension.key for dimension in space_of(state.sweep).dimensions]
    rows = []
    for trial, size, data in zip(trials, sizes, amounts, strict=True):
        facts = {
            "trial": trial.name,
            "state": trial.status.state,
            "reason": trial.reason,
            "best_epoch": trial.best_epoch,
            "parameters": size,
            "samples": data,
        }
        loop = {**trial.loop, "epochs": state.sweep["loop"]["epochs"]}
        cells = flattened(trial.params, "params/") | flattened(loop, "loop/")
        # A task's default may stand in for a key whose `when` does not hold, and it had no effect.
        cells |= {column_of(key): trial.point.get(key) for key in [*searched, *trial.point]}
        cells |= trial.all_metrics(trial.best) if trial.best else {}
        cells |= {title: value for title, value in facts.items() if value is not None}
        rows.append(TrialRow(state, trial, cells | {"best_value": trial.best_value}))
    return rows


def sheet_of(source: str, rows: Sequence[TrialRow], header: Sequence[str] | None = None) -> Sheet:
    """A setting answers to `params/lr`, `params.lr` and `lr`."""
    titles = list(header or dict.fromkeys(title for row in rows for title in row.cells))
    aliases = {}
    for section in ("loop", "params"):
        for title in titles:
            if title.startswith(f"{section}/"):
                aliases[title.replace("/", ".", 1)] = aliases[title.removeprefix(f"{section}/")] = title
    return Sheet(
        source,
        titles,
        len(rows),
        lambda column: (row.cells.get(titles[column]) for row in rows),
        place=lambda row: f"trial {rows[row].trial.name} of {rows[row].state.name}",
        aliases={name: title for name, title in aliases.items() if name not in titles},
    )


def searched_columns(states: Sequence[SweepState]) -> dict[str, list[Distribution]]:
    """A key that only an earlier run of a sweep searched has no distribution."""
    searched: dict[str, list[Distribution]] = {}
    for state in states:
        for dimension in space_of(state.sweep).dimensions:
            searched.setdefault(column_of(dimension.key), []).append(dimension.distribution)
        for trial in state.searched_trials:
            for key in trial.point:
                searched.setdefault(column_of(key), [])
    return searched


def is_maximised(state: SweepState, loss: str) -> bool:
    if loss in ("best_value", state.metric):
        return state.sign < 0
    return known_mode(loss) == "max"


def left_out_notes(source: str, rows: Sequence[TrialRow]) -> list[str]:
    """On the trials that say nothing of their settings."""
    names: dict[str, list[str]] = {}
    for row in rows:
        if row.trial.status is TrialStatus.ERROR or row.trial.has_open_error:
            why = "ended in an error"
        elif row.trial.status is TrialStatus.RULED_OUT or row.trial.is_infeasible:
            why = "were skipped, or broke a constraint"
        else:
            why = "have not finished"
        names.setdefault(why, []).append(row.trial.name)
    return [
        f"left out {len(found)} of the trials of {source}, which {why}: {', '.join(found[:5])}"
        + (" and more." if len(found) > 5 else ".")
        for why, found in names.items()
    ]


def check_counted(sheet: Sheet, size: str | None, data: str | None) -> None:
    """A function or a script trains out of latebloom's sight, so its size and data must be named."""
    settings = [title.partition("/")[2] for title in sheet.header if title.startswith("params/")]
    lacking = []
    if size is None and "parameters" not in {*sheet.header, *sheet.aliases}:
        lacking.append("Name the setting or the metric that gives a model's size with --size.")
    if data is None and "samples" not in {*sheet.header, *sheet.aliases}:
        lacking.append(
            "Name the one that gives the amount of data with --data; if all train on the same, --data loop/epochs."
        )
    if lacking:
        raise InputError(
            f"{sheet.source} has no count of its parameters or samples, as with any function or script. "
            f"{' '.join(lacking)} Its settings are: {', '.join(settings) or '(none)':.1000}."
        )
