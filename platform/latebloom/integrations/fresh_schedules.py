"""Carries a resumed trial over to the learning-rate schedules that its code has built for a new horizon."""

import copy
from collections.abc import Iterable

from latebloom.worker.own_code.loop_state import schedulers_among, step_again


class FreshSchedules:
    """Make it before the framework loads a checkpoint, which gives the schedulers their old horizon again."""

    def __init__(self, schedulers: Iterable[object]) -> None:
        self._schedulers = schedulers_among({str(index): each for index, each in enumerate(schedulers)})
        self._states = {name: copy.deepcopy(each.state_dict()) for name, each in self._schedulers.items()}
        self._groups = [copy.copy(group) for each in self._schedulers.values() for group in each.optimizer.param_groups]

    def catch_up(self) -> None:
        """Take them from their start to the step at which the loaded ones are."""
        loaded = {name: each.state_dict() for name, each in self._schedulers.items()}
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(self._states[name])
        if self._schedulers:
            step_again(self._schedulers, loaded, self._groups)
