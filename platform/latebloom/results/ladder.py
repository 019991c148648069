"""A ladder's outcome, from its own record and those of its sweeps."""

from dataclasses import dataclass
from functools import cached_property

from latebloom.results.formatting import format_value
from latebloom.results.selection import Selection, select_winner
from latebloom.results.warnings import warnings_but_edges
from latebloom.storage.ladder import LadderRecord, Stage, read_ladder
from latebloom.storage.lease import is_held
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState, fold
from latebloom.storage.status import TrialStatus
from latebloom.storage.store import Store
from latebloom.storage.trial_state import TrialState

WAITING = "waiting"


@dataclass(frozen=True)
class StageResult:
    stage: Stage
    state: SweepState | None  # None before it is its turn

    @classmethod
    def read(cls, root: Store, stage: Stage) -> "StageResult":
        state = fold(RecordReader(root / stage.sweep))
        if state.id and state.status == "running" and not is_held(state.folder):
            state.mark_driver_dead()
        return cls(stage, state if state.id else None)

    @cached_property
    def selection(self) -> Selection | None:
        return select_winner(self.state) if self.state else None

    @property
    def status(self) -> str:
        return self.state.status if self.state else WAITING

    @property
    def winner(self) -> TrialState | None:
        return self.selection.winner if self.selection else None

    @property
    def best_value(self) -> float | None:
        return self.winner.best_value if self.winner else None

    @property
    def has_begun(self) -> bool:
        """Whether it has anything to lose."""
        trials = self.state.trials.values() if self.state else ()
        return any(trial.evaluations or trial.checkpoints for trial in trials)

    @property
    def worker_seconds(self) -> float:
        """Training and evaluating, on all ranks, with the finalists' reruns."""
        if self.state is None:
            return 0.0
        reruns = [run for run in self.state.trials.values() if run.rerun_of]
        seconds = sum(evaluation.seconds for run in reruns for evaluation in run.evaluations)
        return self.state.worker_seconds + seconds * self.state.sweep["resources"]["workers"]


@dataclass(frozen=True)
class LadderState:
    folder: Store
    record: LadderRecord
    steps: list[StageResult]
    target: StageResult | None
    is_running: bool

    @classmethod
    def read(cls, folder: Store, is_ours: bool = False) -> "LadderState | None":
        """None if the folder holds no ladder. `is_ours` is for the holder of its lease, once its work is over."""
        record = read_ladder(folder)
        if record is None:
            return None
        steps = [StageResult.read(folder.parent, stage) for stage in record.steps]
        target = StageResult.read(folder.parent, record.target) if record.target else None
        return cls(folder, record, steps, target, not is_ours and is_held(folder))

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def stages(self) -> list[StageResult]:
        return [*self.steps, self.target] if self.target else self.steps

    @property
    def states(self) -> list[SweepState]:
        return [each.state for each in self.stages if each.state]

    @property
    def metric(self) -> str:
        return self.states[0].metric if self.states else "the metric"

    @property
    def status(self) -> str:
        statuses = {each.status for each in self.stages}
        if self.is_running:
            return "running"
        if "failed" in statuses:
            return "failed"
        return "finished" if statuses == {"finished"} else "interrupted"

    def title(self, stage: StageResult) -> str:
        return "target" if stage is self.target else f"step {self.record.steps.index(stage.stage) + 1}"

    @property
    def verdict(self) -> str:
        unfinished = next((each for each in self.stages if each.status != "finished"), None)
        if unfinished is None:
            return self._outcome(self.target) if self.target else self._without_target()
        where = "the target" if unfinished is self.target else self.title(unfinished)
        if unfinished.state and unfinished.status == "failed":
            return f"The ladder failed at {where}: {unfinished.state.detail}"
        now = f"The ladder is at {where}."
        if not self.is_running:
            now = f"The ladder stopped at {where}. The same command resumes it."
        forecast = self.target.stage.forecast if self.target else None
        if forecast is None:
            return now
        return (
            f"{now} The forecast of {self.metric} is {forecast.value:.5g} ({forecast.low:.4g} to {forecast.high:.4g})."
        )

    def _without_target(self) -> str:
        return (
            f"The largest step reached {self.metric} {format_value(self.steps[-1].best_value)}. "
            "Add ladder.target to train a larger model with the predicted settings."
        )

    def _outcome(self, target: StageResult) -> str:
        value = target.best_value
        if value is None:
            return f"The target has no usable {self.metric}."
        reached = f"The target reached {self.metric} {value:.5g}"
        forecast = target.stage.forecast
        if forecast is None:
            return f"{reached}."
        against = f"{reached}, against a forecast of {forecast.value:.5g} ({forecast.low:.4g} to {forecast.high:.4g})"
        miss = value - forecast.value
        by = f"{abs(miss / forecast.value):.1%}" if forecast.value * value > 0 else f"{abs(miss):.3g}"
        better = "better" if miss * self.states[0].sign < 0 else "worse"
        inside = "within" if forecast.low <= value <= forecast.high else "outside"
        return f"{against}: {by} {better}, and {inside} that range."

    @property
    def warnings(self) -> list[str]:
        """One that several sweeps share stands once."""
        titles: dict[str, list[str]] = {}
        for each in self.stages:
            for text in _sweep_warnings(each):
                titles.setdefault(text, []).append(self.title(each))
        of_sweeps = [f"In {', '.join(where)}: {text}" for text, where in titles.items()]
        of_target = self.target.stage.warnings if self.target else []
        return [*self.record.warnings, *of_target, *self._no_gain(), *of_sweeps]

    def _no_gain(self) -> list[str]:
        target = self.target
        if target is None or target.status != "finished" or target.best_value is None:
            return []
        sign = self.states[0].sign
        compute = (target.stage.size or 1) * (target.stage.data or 1)
        ahead = [
            step
            for step in self.steps
            if step.best_value is not None
            and sign * step.best_value < sign * target.best_value
            and (step.stage.size or 0) * (step.stage.data or 0) < compute
        ]
        if not ahead:
            return []
        return [
            f"The target is worse than {self.title(ahead[-1])}, which reached {ahead[-1].best_value:.5g}. Either its "
            "settings did not carry over, or a larger model does not help on this data. Look at its curves."
        ]


def _sweep_warnings(stage: StageResult) -> list[str]:
    """Those of edges are the transfer law's to give, as a range is widened for the whole ladder."""
    if stage.state is None or stage.winner is None:
        return []
    warnings = warnings_but_edges(stage.state, stage.winner)
    is_cut_short = stage.winner.status in (TrialStatus.PAUSED, TrialStatus.PRUNED) or stage.winner.was_stopped_by_user
    if stage.status == "finished" and is_cut_short:
        warnings.append(
            "The best trial did not train to the end, which misleads the prediction and the forecast. "
            "Raise search.budget if it is spent."
        )
    return warnings


def ladder_with_target(state: SweepState) -> LadderState | None:
    """The ladder, if this sweep is the target of one."""
    name = state.name.rpartition("-target")[0]
    record = read_ladder(state.folder.parent / name) if name else None
    if record is None or record.target is None or record.target.sweep != state.name:
        return None
    steps = [StageResult.read(state.folder.parent, stage) for stage in record.steps]
    return LadderState(state.folder.parent / name, record, steps, StageResult(record.target, state), is_running=True)
