"""The command with which a worker begins a job."""

from latebloom.config.space_changes import own_configuration
from latebloom.config.sweep import Sweep
from latebloom.search.closing import FinalTest
from latebloom.search.planner import Assignment
from latebloom.storage.state import MODEL, SweepState
from latebloom.worker.protocol import Open, RunTest


class OpeningCommands:
    def __init__(self, sweep: Sweep, state: SweepState, csv_log: bool) -> None:
        self._sweep = sweep
        self._state = state
        self._csv_log = csv_log
        self._baselines_trial: str | None = None  # the trial whose worker was asked to score the baselines

    def command_for(self, job: Assignment) -> Open | RunTest:
        state = self._state
        trial = state.trials[job.trial]
        configuration = own_configuration(trial, self._sweep.configuration(trial.point))
        params = configuration["params"]
        loop = configuration["loop"]
        if isinstance(job, FinalTest):
            best = str(state.checkpoint_path(trial, trial.best_checkpoint))
            export_to = str(state.folder / MODEL) if self._sweep.tracking.model else None
            export_to = export_to if trial is state.whole(trial.name).model_run else None
            return RunTest(trial=trial.name, params=params, loop=loop, checkpoint=best, export_to=export_to)

        scores_baselines = state.baselines is None and self._baselines_trial in (None, trial.name)
        if scores_baselines:
            self._baselines_trial = trial.name
        searched = [key for key in trial.sampled_point if key.startswith("params.")]
        last = trial.evaluations[-1] if trial.evaluations else None
        own_past = trial.evaluations if state.pausing else []
        return Open(
            trial=trial.name,
            params=params,
            loop=loop,
            goal=self._sweep.goal,
            folder=str(state.trial_folder(trial.name)),
            resume=tuple(trial.resumable_from()),
            baselines=scores_baselines,
            csv_log=self._csv_log,
            watch=tuple(key for key in searched if not state.params_read.get(key)),
            last_recorded=(last.step, last.epoch) if last else None,
            curve=tuple((each.epoch, each.metrics[state.metric]) for each in own_past),
            excluded_epochs=frozenset(trial.excluded_epochs),
            parameters=trial.parameters,
            seconds_trained=sum(each.seconds for each in own_past),
            timeout=self._sweep.search.timeout,
            has_raised_horizon=state.has_raised_horizon(trial),
        )

    def on_trial_ended(self, trial: str) -> None:
        """If it was to score the baselines and has not, the next trial does."""
        if self._baselines_trial == trial:
            self._baselines_trial = None
