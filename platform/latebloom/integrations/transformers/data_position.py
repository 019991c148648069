"""Brings a resumed Trainer's data to the very batches that it would have had next.

Transformers skips batches without loading them, so whatever is random in a sampler, a collator or a loader's
workers would come out differently.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from latebloom.integrations.framework_trial import FrameworkTrial
from latebloom.training import rng

_BATCHES_PER_SIGN_OF_LIFE = 100


class DataPosition:
    """Notes the random streams at each step's fetch of batches, and calls `before_fetch` first."""

    def __init__(self, trainer: Any, trial: FrameworkTrial, before_fetch: Callable[[], None]) -> None:
        self._trial = trial
        self._args = trainer.args
        self._first: rng.Snapshot | None = None  # of this epoch, when the sampler and the workers draw their seeds
        self._latest: rng.Snapshot | None = None  # when accelerate loaded one batch ahead
        fetch = trainer.get_batch_samples

        def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
            before_fetch()
            self._latest = rng.Snapshot.take(self._args.device)
            self._first = self._first or self._latest
            return fetch(*args, **kwargs)

        trainer.get_batch_samples = get_batch_samples
        if trial.state.get("fetches"):
            trainer.get_resumed_dataloader = lambda loader, done: _Resumed(loader, partial(self._skip, loader, done))

    def start_epoch(self) -> None:
        self._first = None

    def state_dict(self) -> dict[str, Any]:
        if not (self._first and self._latest):
            return {}
        return {"first": self._first.state_dict(), "latest": self._latest.state_dict()}

    def _skip(self, loader: Any, done: int) -> Iterator[Any]:
        trial = self._trial
        fetches = trial.state["fetches"]
        device = self._args.device
        batches = iter(loader)
        trial.restore_random(fetches["first"], device)
        self._first = rng.Snapshot.take(device)
        for index in range(done):
            if index == done - self._args.gradient_accumulation_steps:
                trial.restore_random(fetches["latest"], device)
            if index % _BATCHES_PER_SIGN_OF_LIFE == 0:
                trial.channel.report({})
            next(batches, None)
        trial.restore_random(trial.state["random"], device)
        return batches


class _Resumed:
    """A loader that is iterated by another function. The Trainer still sets its epoch."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
