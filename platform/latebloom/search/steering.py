"""Carries out what `latebloom add` and `latebloom stop` ask. A request is answered once the record has its effect."""

from collections.abc import Callable
from functools import partial

from latebloom.config.added_point import completed, read_values
from latebloom.config.space import Point
from latebloom.config.sweep import Sweep
from latebloom.config.values import likeness
from latebloom.errors import InputError, nearest
from latebloom.results.formatting import format_value
from latebloom.search.controller import SearchController
from latebloom.search.display import Display
from latebloom.search.planner import Planner
from latebloom.storage.journal import Journal
from latebloom.storage.requests import Answer, Inbox, Request
from latebloom.storage.state import SweepState
from latebloom.storage.status import STOPPED_BY_USER
from latebloom.storage.trial_state import TrialState
from latebloom.training.events import Ending

STOPPED = Ending("stopped", STOPPED_BY_USER)


def trial_at(state: SweepState, point: Point) -> TrialState | None:
    wanted = likeness(point)
    return next((trial for trial in state.searched_trials if likeness(trial.point) == wanted), None)


def stoppable_trial(state: SweepState, name: str) -> TrialState:
    searched = {trial.name: trial for trial in state.searched_trials}
    if name in searched:
        return searched[name]
    if name in state.trials or any(rerun.name == name for rerun in state.reruns):
        raise InputError(
            f"{name} is one of the runs that {name.partition('-')[0]} is judged by, and cutting it short would bias "
            "that. Name a trial that `latebloom status` lists, or stop the whole sweep."
        )
    raise InputError(f'{state.name} has no trial "{name:.80}". {nearest(name, searched)}')


def how_it_ended(state: SweepState, trial: TrialState) -> str:
    best = f"best {state.metric} {format_value(trial.best_value)}" if trial.best else "no result"
    how = "is stopped" if trial.was_stopped_by_user else f"had ended ({trial.status_label})"
    return f"{trial.name} {how} at epoch {trial.epochs}, with {best}."


class Steering:
    def __init__(
        self,
        sweep: Sweep,
        journal: Journal,
        planner: Planner,
        controller: SearchController,
        display: Display,
        *,
        inbox: Inbox,
        interrupt: Callable[[], None],
    ) -> None:
        """`interrupt` does what a first Ctrl-C does."""
        self._sweep = sweep
        self._journal = journal
        self._state = journal.state
        self._planner = planner
        self._controller = controller
        self._display = display
        self._inbox = inbox
        self._interrupt = interrupt
        self._being_stopped: dict[str, str] = {}  # the trial, by request

    def serve(self) -> None:
        for name, request in self._inbox.take():
            try:
                self._carry_out(name, request)
            except InputError as refusal:
                self._inbox.answer(name, Answer(str(refusal), is_refusal=True))
        self.answer_for_stopped_trials()

    def answer_for_stopped_trials(self) -> None:
        for name, trial in list(self._being_stopped.items()):
            if all(run.status.is_finished for run in self._state.whole(trial).runs):
                del self._being_stopped[name]
                self._answer_once_stored(name, how_it_ended(self._state, stoppable_trial(self._state, trial)))

    def _carry_out(self, name: str, request: Request) -> None:
        if request.action == "add":
            self._answer_once_stored(name, self._add(request.values))
        elif request.action != "stop":
            raise InputError(f'the sweep runs a version of latebloom that cannot "{request.action:.80}".')
        elif request.trial is None:
            self._interrupt()
            self._inbox.answer(name, Answer("It is saving."))
        else:
            trial = stoppable_trial(self._state, request.trial)
            for run in trial.runs:
                self._controller.end_run(run.name, STOPPED)
            self._being_stopped[name] = trial.name

    def _add(self, words: list[str]) -> str:
        space = self._sweep.space
        point = completed(space, read_values(space, words), leader={})
        if tried := trial_at(self._state, point):
            return f"{tried.name} has these values already ({tried.status_label}), so nothing is added."
        if self._controller.is_stopping:
            raise InputError(f"{self._state.name} is stopping.")
        name = self._planner.add(point)
        self._controller.pool.out_of_jobs = False  # Idle workers may have been let go.
        self._display.note(f"{name} is added by `latebloom add`.")
        return f"{name} is added, and goes to the next free worker."

    def _answer_once_stored(self, name: str, text: str) -> None:
        self._journal.after_storing(partial(self._inbox.answer, name, Answer(text)))
