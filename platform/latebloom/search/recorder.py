"""Turns what a worker reports in the course of a job into events, and tells the planner and the user."""

from latebloom.config.sweep import Sweep
from latebloom.search.advice import pausing_note
from latebloom.search.disk_bound import DiskBound
from latebloom.search.display import Display
from latebloom.search.planner import Planner
from latebloom.search.resume import note_found_sources
from latebloom.search.retraining import as_retrained, unrepeatable_warning
from latebloom.search.trial_output import TrialOutput
from latebloom.search.worker_state import WorkerState
from latebloom.storage.events import (
    BaselinesScored,
    CheckpointSaved,
    Evaluated,
    ModelBuilt,
    ModelExported,
    ParamsRead,
    PausingFound,
    SourcesFound,
    TaskLogged,
    WarningRaised,
    WinnerTested,
)
from latebloom.storage.journal import Journal
from latebloom.worker.protocol import CheckpointsDamaged, Message, Printed


class Recorder:
    def __init__(
        self, sweep: Sweep, journal: Journal, planner: Planner, display: Display, disk: DiskBound, output: TrialOutput
    ) -> None:
        self._sweep = sweep
        self._journal = journal
        self._state = journal.state
        self._planner = planner
        self._display = display
        self._disk = disk
        self._output = output

    def record(self, worker: WorkerState, message: Message) -> None:
        match message:
            case Evaluated():
                self._on_evaluated(worker, message)
            case CheckpointSaved():
                self._disk.on_saved(message)
            case ModelBuilt() | BaselinesScored() | TaskLogged() | ParamsRead():
                self._journal.append(message)
            case WarningRaised():
                self.warn(message)
            case Printed():
                self._output.add(message)
            case PausingFound():
                self._on_pausing_found(message)
            case SourcesFound():
                if edits := note_found_sources(self._journal, message):
                    self.warn(edits)
            case CheckpointsDamaged():
                self._display.say(
                    f"{message.trial}: the checkpoint {message.names[0]} is damaged; going on from an earlier state."
                )
                self._journal.remove_checkpoints(message.trial, message.names)
            case ModelExported():
                self._journal.append(message)
                if message.problem:
                    self._display.say(f"Warning: the winner is not exported to MLflow: {message.problem}")
            case WinnerTested():
                self._journal.append(message)
                self._planner.end(message.trial)
                worker.release(message.trial)

    def _on_evaluated(self, worker: WorkerState, evaluation: Evaluated) -> None:
        opening = worker.opening
        assert opening is not None
        if self._state.trials[evaluation.trial].is_new(evaluation):
            self._planner.observe(self._journal.append(evaluation))
        else:
            retrained = self._journal.append(as_retrained(self._state, evaluation, opening.epoch))
            if warning := unrepeatable_warning(self._state, retrained):
                self.warn(warning)
        opening.epoch = evaluation.epoch
        if worker.has_job_for(evaluation.trial) and evaluation.epoch:
            worker.has_evaluated = True

    def _on_pausing_found(self, found: PausingFound) -> None:
        if found.pausing != self._state.pausing:
            self._journal.append(found)
            self._planner.note_pausing()
        self._display.note_once(pausing_note(self._sweep, found.pausing))

    def warn(self, warning: WarningRaised) -> None:
        if warning.topic not in self._state.warnings:
            self._journal.append(warning)
        self._display.warn(warning.topic, warning.text)
