"""A user's Optuna sampler, asked and told through a study in memory."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna import samplers
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from latebloom.config.own_objects import OwnObject
from latebloom.config.space import Dimension, Point, Space
from latebloom.config.values import identity
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.optuna_parameters import OptunaParameter

_REDRAWS = 10  # of a configuration that was tried already
_MOST_REPEATED_BY_TPE = 100
_LISTING = (samplers.GridSampler, samplers.BruteForceSampler)
_KNOW_CONSTRAINTS = (samplers.TPESampler, samplers.GPSampler, samplers.BaseGASampler)
# These stop modelling a parameter for good once one finished trial lacks it.
_NEED_WHOLE_POINTS = (samplers.GPSampler, samplers.CmaEsSampler, samplers.QMCSampler, samplers.BaseGASampler)


class _Storage(InMemoryStorage):
    """A paused trial's result can still improve, so finished trials are changed in place, and no best is cached."""

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return BaseStorage.get_best_trial(self, study_id)


class OptunaSampler:
    """A trial is told as complete from its first result on, with its best value so far. `modes` has each objective's.

    Samplers keep a random stream, a generation or a place in a sequence, which only being asked moves on. So a resume
    asks again for each earlier trial, and puts the recorded values in place of the answer.
    """

    def __init__(self, own: OwnObject, space: Space, modes: Sequence[str], has_constraints: bool = False) -> None:
        self.space = space
        self._sampler = own.fresh_copy()
        self.is_listing = isinstance(self._sampler, _LISTING)  # It goes through its points, each once.
        self._signs = [1 if mode == "min" else -1 for mode in modes]
        self._has_constraints = has_constraints
        self._parameters = {dimension.key: OptunaParameter(dimension) for dimension in space.dimensions}
        self._storage = _Storage()
        with _quiet():
            directions = [StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in self._signs]
            self._study = optuna.create_study(storage=self._storage, sampler=self._sampler, directions=directions)
        self._study.stop = self._stop  # type: ignore[method-assign]  # Optuna's raises outside `optimize`.
        self._has_stopped = False
        self._has_begun = False
        self._numbers: list[int] = []  # in the study, of each trial of the history
        self._told: dict[int, tuple[list[float], float]] = {}  # values and violation, by number
        self._by_point: dict[str, int] = {}
        self._offer: tuple[str, int] | None = None  # the last point that was proposed, and its number

    @property
    def has_no_more(self) -> bool:
        """Whether the search ends once `proposals` has, where otherwise it would go on with random points."""
        return self.is_listing or self._has_stopped

    def proposals(self, fixed: Point, history: Sequence[TrialHistory]) -> Iterator[Point]:
        """Take the next only if the last was tried before."""
        with _quiet():
            self._catch_up(history)
        if self.space.middle(fixed).keys() <= fixed.keys():
            yield self.space.middle(fixed)
            return
        for _ in range(_REDRAWS + (len(history) if self.is_listing else 0)):
            with _quiet():
                self._withdraw_offer()
                if self._has_stopped:
                    return
                point, number = self._ask(fixed)
                self._set_point(number, point)
            self._offer = identity(point), number
            yield point

    def _stop(self) -> None:
        self._has_stopped = True

    def _ask(self, fixed: Point) -> tuple[Point, int]:
        trial = self._study.ask()

        def suggest(dimension: Dimension) -> Any:
            return self._parameters[dimension.key].suggest(trial)

        return self.space.point(suggest, fixed), trial.number

    def _catch_up(self, history: Sequence[TrialHistory]) -> None:
        asks_again = not self._has_begun and self._gains_from_asking_again(len(history))
        self._has_begun = True
        for place, trial in enumerate(history):
            if place == len(self._numbers):
                self._numbers.append(self._enter(trial.point, asks_again))
            if trial.failed or trial.best.at is not None or (trial.violation and trial.values):
                self._tell(self._numbers[place], self._values(trial), trial.violation)

    def _gains_from_asking_again(self, trials: int) -> bool:
        """A grid would strike off other cells than were tried. GP and TPE keep nothing, and take long to ask."""
        if self.is_listing or isinstance(self._sampler, samplers.GPSampler):
            return False
        return trials <= _MOST_REPEATED_BY_TPE or not isinstance(self._sampler, samplers.TPESampler)

    def _enter(self, point: Point, asks: bool) -> int:
        """Returns the number in the study of a trial that is new in the history."""
        if self._offer and self._offer[0] == identity(point):
            number = self._offer[1]
            self._offer = None
        elif asks:
            number = self._ask_again()
        else:
            number = len(self._study.get_trials(deepcopy=False))
            self._study.add_trial(create_trial(state=TrialState.RUNNING))
        self._by_point[identity(point)] = number
        if not self._set_point(number, point) and isinstance(self._sampler, _NEED_WHOLE_POINTS):
            self._study.tell(number, state=TrialState.FAIL)
        return number

    def _ask_again(self) -> int:
        """As `proposals` was, until it gave a new point."""
        for _ in range(_REDRAWS - 1):
            point, number = self._ask({})
            if identity(point) not in self._by_point:
                return number
            self._set_point(number, point)
            self._offer = identity(point), number
            self._withdraw_offer()
        return self._ask({})[1]

    def _set_point(self, number: int, point: Point) -> bool:
        """Leaves out values outside the space, and returns whether there were none."""
        held = [
            parameter for key, parameter in self._parameters.items() if key in point and parameter.holds(point[key])
        ]
        trial = self._storage.get_trial(number)
        trial.params = {parameter.name: parameter.shown(point[parameter.key]) for parameter in held}
        trial.distributions = {parameter.name: parameter.distribution for parameter in held}
        return len(held) == len(point)

    def _withdraw_offer(self) -> None:
        """It was tried before, so the sampler is told that trial's result again."""
        if self._offer is None:
            return
        point, number = self._offer
        self._offer = None
        if result := self._told.get(self._by_point.get(point, -1)):
            self._tell(number, *result)
        else:
            self._study.tell(number, state=TrialState.FAIL)

    def _values(self, trial: TrialHistory) -> list[float]:
        """A failure is the worst result, so that the sampler keeps away from it."""
        is_ruled_out = trial.failed or (trial.violation > 0 and not isinstance(self._sampler, _KNOW_CONSTRAINTS))
        known = [] if is_ruled_out else [trial.best.value, *trial.others]
        values = itertools.chain(known, itertools.repeat(math.inf))
        return [sign * (math.inf if math.isnan(value) else value) for sign, value in zip(self._signs, values)]  # noqa: B905

    def _tell(self, number: int, values: list[float], violation: float) -> None:
        if self._told.get(number) == (values, violation):
            return
        self._told[number] = values, violation
        trial = self._storage.get_trial(number)
        if self._has_constraints:
            trial.system_attrs |= create_trial(value=0, constraints={"violation": violation}).system_attrs
        if trial.state is TrialState.RUNNING:
            self._study.tell(number, values)
        elif trial.state is TrialState.COMPLETE:
            trial.values = values


@contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(level)
