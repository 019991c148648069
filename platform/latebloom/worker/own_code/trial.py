"""`lb.Trial`: what a user's own loop takes from a search, and gives to it. Imports torch only when it is needed."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latebloom.config.params import Plain
from latebloom.errors import InputError
from latebloom.worker.own_code.link import Channel, LoopLeft, Setup, as_number
from latebloom.worker.own_code.loop_source import carried_numbers
from latebloom.worker.own_code.script_hooks import script_channel, seed_once

if TYPE_CHECKING:
    import torch

    from latebloom.worker.own_code.loop_state import LoopState

_running: list["Trial"] = []  # the trials of functions in this process, or the one of this script


class Trial:
    """One configuration, as a function or a script sees it. A search makes it, or else `lb.current_trial` does."""

    def __init__(self, setup: Setup, channel: Channel | None) -> None:
        self.name = setup.name
        self.params: Any = Plain(setup.params)
        self.seed = setup.seed
        self.horizon = setup.horizon
        self._setup = setup
        self._channel = channel
        self._has_looped = False
        self._state: LoopState | None = None  # while `epochs` runs
        self._has_reported = False  # the search's metric: in this epoch, or before any

    @cached_property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self._setup.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def folder(self) -> Path:
        """For the code's own files. Outside a search it is the working directory."""
        folder = Path(self._setup.folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def epochs(self, **state: Any) -> Iterator[int]:
        """Yields the epochs that remain, from 1. A search may pause the trial between two.

        `state` is all that changes from epoch to epoch: whatever has a `state_dict`, random generators, and dicts of
        your own counters. It is restored in place, and so are the global random streams.
        """
        channel = self._channel
        if channel is None:
            return iter(range(1, self.horizon + 1))
        if self._setup.has_one_result:
            raise InputError("trial.epochs needs the length of a trial. Set it in the sweep, as in loop: {epochs: 20}.")
        if self._has_looped:
            raise InputError(
                "trial.epochs was called a second time. Use one loop, and tell its stages apart by the epoch."
            )
        if self._has_reported:
            raise InputError(
                f"{self._setup.metric} was reported before trial.epochs, where it would count as epoch 1. "
                "Report it inside the loop only."
            )
        from latebloom.worker.own_code.loop_state import LoopState, spread
        from latebloom.worker.own_code.shared_weights import refuse_inherited
        from latebloom.worker.own_code.unsaved import counters_warning, unsaved_warning

        self._has_looped = True
        caller = sys._getframe(1)
        counters = carried_numbers(caller)
        state = spread(state)
        loop_state = LoopState(state, self.device)
        for module in loop_state.modules.values():
            refuse_inherited(module)
        if state and (text := unsaved_warning(caller.f_locals, state)):
            channel.warn("unsaved", text)
        if state and counters:
            channel.warn("counters", counters_warning(counters))
        return self._remaining_epochs(channel, loop_state)

    def report(self, metrics: Mapping[str, Any] | float) -> None:
        """Numbers by name, or the search's metric alone. Outside `epochs`, the n-th value of that is epoch n."""
        channel = self._channel
        if channel is None:
            return
        numbers = reported_numbers(metrics, self._setup.metric)
        channel.report(numbers)
        if self._setup.metric not in numbers:
            return
        self._has_reported = True
        if self._state:
            self._state.note_scored_weights()
        elif not self._has_looped:
            channel.end_epoch(None)

    def _remaining_epochs(self, channel: Channel, state: "LoopState") -> Iterator[int]:
        resume = channel.begin(state.parameters, can_save=bool(state.objects))
        if resume.files:
            state.load(resume, self.horizon)
        self._state = state
        try:
            for epoch in range(resume.epoch + 1, self.horizon + 1):
                state.forget_scored_weights()
                try:
                    yield epoch
                except GeneratorExit:
                    with suppress(Exception):  # An error may be what ends the loop, and may keep it from being saved.
                        channel.send(LoopLeft(epoch, state.files() if state.objects else {}))
                    raise
                if channel.end_epoch(epoch):
                    channel.save(state.files())
        finally:
            self._state = None

    def __repr__(self) -> str:
        return f"Trial({self.name}, {self._setup.params})"


def reported_numbers(metrics: Any, goal: str) -> dict[str, float]:
    named = metrics if isinstance(metrics, Mapping) else {goal: metrics}
    numbers = {}
    for name, value in named.items():
        number = as_number(value)
        if number is None:
            raise InputError(f"{name} must be a single number, and is {value!r:.80}. Report a mean, or leave it out.")
        numbers[str(name)] = number
    return numbers


@contextmanager
def as_current(trial: Trial) -> Iterator[None]:
    _running.append(trial)
    try:
        yield
    finally:
        _running.remove(trial)


def current_trial(epochs: int = 1, **defaults: Any) -> Trial:
    """The trial that this code runs as, with `defaults` for the parameters that the search does not set.

    Outside a search it holds just the defaults, has `epochs` as its horizon, and does nothing.
    """
    if not _running and (channel := script_channel()):
        seed_once(channel.setup.seed)
        _running.append(Trial(channel.setup, channel))
    if not _running:
        return Trial(Setup("trial", defaults, seed=0, horizon=epochs, metric="", device="", folder="."), None)
    trial = _running[-1]
    _add_defaults(trial.params, defaults)
    return trial


def current_channel() -> Channel | None:
    """For a framework's callback, which counts and saves the epochs itself. None outside a search."""
    return current_trial()._channel


def _add_defaults(params: Plain, defaults: Mapping[str, Any]) -> None:
    for name, default in dict.items(Plain(defaults)):
        value = dict.setdefault(params, name, default)
        if value is not default and isinstance(value, Plain) and isinstance(default, Plain):
            _add_defaults(value, default)
