"""Brings a resumed Trainer's data to the very batches that it would have had next.

Transformers skips batches without loading them, so whatever is random in a sampler, a collator or a loader's
workers would come out differently.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from transformers.trainer_utils import has_length

from latebloom.integrations.framework_trial import FrameworkTrial
from latebloom.training import rng
from latebloom.worker.own_code.loop_state import GENERATORS

_BATCHES_PER_SIGN_OF_LIFE = 100


class DataPosition:
    """Notes the random streams that the batches come from, and calls `before_fetch` ahead of each step's."""

    def __init__(self, trainer: Any, trial: FrameworkTrial, before_fetch: Callable[[], None]) -> None:
        self._trial = trial
        self._trainer = trainer
        self._args = trainer.args
        self._saved = trial.state.get("position")  # until the first epoch has begun
        self._at_epoch: rng.Snapshot | None = None  # gives the sampler and the workers their seeds
        self._at_fetch: rng.Snapshot | None = None  # gives the batch that accelerate has loaded ahead
        self._has_short_epoch = False
        fetch = trainer.get_batch_samples

        def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
            before_fetch()
            self._at_fetch = rng.Snapshot.take(self._args.device)
            return fetch(*args, **kwargs)

        # These two are meant for subclasses. No event comes between an evaluation's effects and the next fetch,
        # and none lets a callback choose how batches are skipped.
        trainer.get_batch_samples = get_batch_samples
        if self._saved:
            trainer.get_resumed_dataloader = lambda loader, done: _Resumed(loader, partial(self._skip, loader, done))

    def end_epoch(self) -> None:
        """Call it when another epoch follows."""
        self._has_short_epoch |= self._is_within_epoch()

    def start_epoch(self) -> None:
        if self._saved:
            streams = self._saved["at_epoch"] if self._is_within_epoch() else self._trial.state["random"]
            self._trial.restore_random(streams, self._args.device)
            self._saved = None
        self._at_epoch = rng.Snapshot.take(self._args.device)

    def obstacle_to_resuming(self) -> tuple[str, str] | None:
        """What would give other batches to a trial that went on from here, and the remedy."""
        args = self._args
        if self._has_short_epoch:
            return "an epoch whose length is not known in advance", "Give the dataset its true length, or no end."
        if args.dataloader_persistent_workers:
            return "dataloader_persistent_workers", "Turn it off."
        if args.ignore_data_skip and self._is_within_epoch():
            return "ignore_data_skip", "Turn it off."
        if args.world_size > 1 and not args.accelerator_config.use_seedable_sampler:
            return "use_seedable_sampler=False", "Turn it on."
        for owner in (self._trainer.data_collator, self._trainer.train_dataset):
            if any(isinstance(value, GENERATORS) for value in getattr(owner, "__dict__", {}).values()):
                return f"a random generator in {type(owner).__name__}", "Give it no seed or generator of its own."
        return None

    def state_dict(self) -> dict[str, Any]:
        assert self._at_epoch is not None and self._at_fetch is not None
        return {"at_epoch": self._at_epoch.state_dict(), "at_fetch": self._at_fetch.state_dict()}

    def _is_within_epoch(self) -> bool:
        """As a resuming Trainer works it out, from the number of steps alone."""
        loader = self._trainer.callback_handler.train_dataloader
        if not has_length(loader):
            return True
        steps_per_epoch = max(math.ceil(len(loader) / self._args.gradient_accumulation_steps), 1)
        return bool(self._trainer.state.global_step % steps_per_epoch)

    def _skip(self, loader: Any, done: int) -> Iterator[Any]:
        trial = self._trial
        device = self._args.device
        batches = iter(loader)
        for index in range(done):
            if index == done - self._args.gradient_accumulation_steps:
                trial.restore_random(trial.state["position"]["at_fetch"], device)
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
