"""One run of a ladder: each step's search from the smallest up, and then the target."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from latebloom.config.ladder_sweeps import open_target, stage_sweep, step_changes, target_changes
from latebloom.config.overrides import as_yaml
from latebloom.config.space import Space
from latebloom.config.space_changes import UNKNOWN, used_value, value_at
from latebloom.config.sweep import Sweep
from latebloom.config.values import likeness
from latebloom.errors import InputError, SearchError
from latebloom.ladder.openings import opening_points
from latebloom.ladder.plan import Plan, make_plan, survey
from latebloom.ladder.settings import forecast_result, predict_settings, trainable_value
from latebloom.results.formatting import count_of, format_value, make_console, short_key
from latebloom.results.ladder import LadderState, StageResult
from latebloom.results.ladder_summary import describe_setting, describe_values
from latebloom.search.resume import refuse_incomparable
from latebloom.search.run import RunOptions
from latebloom.search.signals import Signals
from latebloom.storage.deletion import refuse_half_deleted
from latebloom.storage.ladder import Setting, Stage, write_ladder
from latebloom.storage.lease import Lease
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store

RunSweep = Callable[[Sweep, RunOptions, dict[str, str]], object]
"""Runs an ordinary sweep on the given sources, and raises what a search raises."""


def run_ladder(base: Sweep, options: RunOptions, signals: Signals, run_sweep: RunSweep) -> LadderState:
    root = Store(options.dir)
    folder = root / base.name
    surveyed = survey(base)
    make_plan(base, surveyed, root)  # What it refuses leaves no folder behind.
    with Lease(folder):
        refuse_half_deleted(folder)
        run = _LadderRun(base, make_plan(base, surveyed, root), options, signals, run_sweep)
        run.refuse_incomparable()
        try:
            run.execute()
        except (InputError, SearchError, KeyboardInterrupt):
            run.write_report()
            raise
        return run.write_report()


class _LadderRun:
    def __init__(self, base: Sweep, plan: Plan, options: RunOptions, signals: Signals, run_sweep: RunSweep) -> None:
        self._base = base
        self._plan = plan
        self._record = plan.record
        self._options = replace(options, ladder_notes=set())
        self._signals = signals
        self._run_sweep = run_sweep
        self._root = Store(options.dir)
        self._console = make_console(stderr=True)

    def refuse_incomparable(self) -> None:
        """Before anything is changed or trained."""
        for stage in self._record.stages:
            found = StageResult.read(self._root, stage)
            if found.state and stage is not self._record.target:
                refuse_incomparable(found.state, self._step_sweep(stage)[0])
            elif found.state and found.has_begun:
                self._keep_settings(found)
                try:
                    refuse_incomparable(found.state, self._target_sweep(stage)[0])
                except InputError as error:
                    raise InputError(f"{error} To train the target anew: latebloom delete {stage.sweep}") from None

    def execute(self) -> None:
        record = self._record
        self._save()
        self._note(f"{record.name} is a ladder of {count_of(len(record.steps), 'step')}. {budget_note(self._base)}")
        self._note(self._options.how_to_watch(record.name))
        for warning in record.warnings:
            self._console.print(f"Warning: {warning}")
        done: list[StageResult] = []
        for place, stage in enumerate(record.steps, 1):
            done.append(self._run_step(f"Step {place} of {len(record.steps)}", stage, done))
        if record.target:
            self._run_target(record.target, done)
        else:
            largest = record.steps[-1]
            record.warnings += predict_settings(
                self._root, self._record, done, largest, self._space_of(largest)
            ).warnings
            self._save()

    def write_report(self, is_over: bool = True) -> LadderState:
        from latebloom.ladder.report import write_report

        ladder = LadderState.read(self._root / self._record.name, is_ours=is_over)
        if ladder is None:
            raise SearchError(f"the ladder's record in {self._root / self._record.name} is gone. Run it again.")
        if problem := write_report(ladder):
            self._console.print(f"Warning: {problem}")
        return ladder

    # The steps.

    def _run_step(self, title: str, stage: Stage, smaller: list[StageResult]) -> StageResult:
        found = StageResult.read(self._root, stage)
        space = self._space_of(stage)
        if not found.has_begun:
            predicted = predict_settings(self._root, self._record, smaller, stage, space).settings if smaller else {}
            stage.settings, stage.warnings = _trainable(predicted, space, may_leave_range=False)
            self._save()
        sweep, changes = self._step_sweep(stage)
        self._note(f"\n{title}: {describe_values(stage)}.")
        if not self._is_done(found, sweep):
            for key, setting in stage.settings.items():
                shown = setting if len(smaller) > 1 else replace(setting, reused="one step shows no trend")
                self._note(f"It starts from {describe_setting(key, shown)}.")
            self._warn(stage)
            self._run(title, sweep, changes)
            found = StageResult.read(self._root, stage)
        if found.winner and found.selection:
            values = ", ".join(f"{short_key(key)}={format_value(value)}" for key, value in found.winner.point.items())
            self._note(f"{found.selection.verdict} It has {values}.")
        return found

    def _space_of(self, stage: Stage) -> Space:
        entry = self._plan.entries[stage.sweep]
        return stage_sweep(self._base, entry, stage.sweep, step_changes(self._base, entry)).space

    def _step_sweep(self, stage: Stage) -> tuple[Sweep, dict[str, Any]]:
        entry = self._plan.entries[stage.sweep]
        place = self._record.steps.index(stage)
        changes = step_changes(self._base, entry, is_first=place == 0)
        sweep = stage_sweep(self._base, entry, stage.sweep, changes)
        growth = (stage.size or 1) / (self._record.steps[max(place - 1, 0)].size or 1)
        if openings := opening_points(sweep, stage.settings, growth):
            first = [openings[0], *sweep.search.first, *openings[1:]]
            sweep = stage_sweep(self._base, entry, stage.sweep, changes | {"search.first": first})
        return sweep, changes

    # The target.

    def _run_target(self, stage: Stage, steps: list[StageResult]) -> None:
        found = StageResult.read(self._root, stage)
        space = open_target(self._base, self._plan.entries[stage.sweep]).space
        predicted = predict_settings(self._root, self._record, steps, stage, space)
        settings, outside = _trainable(predicted.settings, space, may_leave_range=True)
        forecast, of_forecast = forecast_result(steps, stage)
        if found.has_begun:
            stage.forecast = stage.forecast or forecast
            self._record.warnings += _second_thoughts(stage, settings)
        else:
            stage.settings = settings
            stage.forecast = forecast
            stage.warnings = [*map(_of_prediction, predicted.warnings), *outside, *of_forecast]
        self._save()
        sweep, changes = self._target_sweep(stage)
        if self._is_done(found, sweep):
            return
        self._note(f"\nTarget: {describe_values(stage)}.")
        for key, setting in stage.settings.items():
            self._note(f"It trains with {describe_setting(key, setting)}.")
        if forecast := stage.forecast:
            self._note(f"Forecast: {sweep.metric} {forecast.value:.5g} ({forecast.low:.4g} to {forecast.high:.4g}).")
        self._warn(stage)
        try:
            self._run("The target", sweep, changes)
        except SearchError:
            state = StageResult.read(self._root, stage).state
            if state and any(trial.status is TrialStatus.DIVERGED for trial in state.trials.values()):
                raise SearchError(_divergence(stage)) from None
            raise

    def _target_sweep(self, stage: Stage) -> tuple[Sweep, dict[str, Any]]:
        entry = self._plan.entries[stage.sweep]
        changes = target_changes(self._base, entry, {key: setting.value for key, setting in stage.settings.items()})
        return stage_sweep(self._base, entry, stage.sweep, changes), changes

    def _keep_settings(self, target: StageResult) -> None:
        """A key that has come to be searched since the target began keeps the value that it had there."""
        assert target.state is not None
        trial = target.state.searched_trials[0]
        for dimension in open_target(self._base, self._plan.entries[target.stage.sweep]).space.dimensions:
            value = used_value(trial, dimension.key)
            if dimension.key not in target.stage.settings and value is not UNKNOWN:
                target.stage.settings[dimension.key] = Setting(value=value, reused="it was fixed when the target began")

    # Both.

    def _is_done(self, found: StageResult, sweep: Sweep) -> bool:
        """Then it is passed over, as even a run with nothing to train takes seconds."""
        state = found.state
        if state is None or state.status != "finished" or self._options.accept_edits or state.found_sources:
            return False
        if any(trial.status is TrialStatus.ERROR for trial in state.reruns):
            return False
        return state.task.sources == self._plan.sources and likeness(state.sweep) == likeness(sweep.recorded())

    def _run(self, title: str, sweep: Sweep, changes: dict[str, Any]) -> None:
        # With these, the commands that a sweep suggests for itself apply to that sweep alone.
        given = {"search": self._base.search.model_dump()}
        changes = {key: value for key, value in changes.items() if not _is_same(value_at(given, key), value)}
        overrides = [
            "ladder=null",
            *(f"{key}={as_yaml(value)}" for key, value in changes.items()),
            f"name={sweep.name}",
        ]
        arguments = [*self._options.arguments, *overrides] if self._options.arguments else []
        self.write_report(is_over=False)
        try:
            self._run_sweep(sweep, replace(self._options, arguments=arguments), self._plan.sources)
        except SearchError as error:
            raise SearchError(f"{title[0].lower()}{title[1:]} ({sweep.name}): {error}") from error
        self._signals.stop_deferring()

    def _save(self) -> None:
        folder = self._root / self._record.name
        try:
            write_ladder(folder, self._record)
        except OSError as error:
            raise InputError(
                f"cannot write in {folder}: {error.strerror or error}. Make room, and run again."
            ) from None

    def _note(self, text: str) -> None:
        if not self._options.quiet:
            self._console.print(text.rstrip())

    def _warn(self, stage: Stage) -> None:
        for warning in stage.warnings:
            self._console.print(f"Warning: {warning}")


def budget_note(base: Sweep) -> str:
    if not base.search.budget.model_dump(exclude_none=True):
        return ""
    return "The steps share search.budget equally, and it does not limit the target."


def _is_same(given: Any, value: Any) -> bool:
    return type(given) is type(value) and given == value


def _of_prediction(warning: str) -> str:
    return warning if warning[:1].isupper() else f"In the prediction, {warning}"


def _trainable(
    predicted: dict[str, Setting], space: Space, may_leave_range: bool
) -> tuple[dict[str, Setting], list[str]]:
    settings = {}
    warnings = []
    for dimension in space.dimensions:
        if setting := predicted.get(dimension.key):
            value, warning = trainable_value(dimension, setting.value, may_leave_range)
            settings[dimension.key] = replace(setting, value=value)
            warnings += [warning] if warning else []
    return settings, warnings


def _second_thoughts(target: Stage, now: dict[str, Setting]) -> list[str]:
    """The target is trained once, also if the steps have been searched further since."""
    changed = [
        f"{short_key(key)}={format_value(setting.value)}"
        for key, setting in now.items()
        if key not in target.settings or likeness(setting.value) != likeness(target.settings[key].value)
    ]
    if not changed:
        return []
    return [
        f"The steps now predict {', '.join(changed)}, but the target keeps the settings that it began with. "
        f"To train it anew, run `latebloom delete {target.sweep}`, and then the ladder."
    ]


def _divergence(target: Stage) -> str:
    values = ", ".join(f"{short_key(key)}={format_value(each.value)}" for key, each in target.settings.items())
    return (
        f"the target ({target.sweep}) diverged with {values or 'its settings'}. Every step is kept. Add a step nearer "
        "to its size, or set a lower rate in ladder.target, and run the ladder again."
    )
