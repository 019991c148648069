"""Decides which of a trainer's states become checkpoints, and loads them again."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from latebloom.storage.blobs import Blob
from latebloom.storage.store import Store
from latebloom.training.base_model import base_fingerprint, note_overwritten
from latebloom.training.checkpoint_loading import SHARDED, fetch, fetch_together, load_first_sound
from latebloom.training.checkpoint_writer import CheckpointWriter, Snapshot, Written, as_blob
from latebloom.training.evaluation import capture_activations
from latebloom.training.evaluation_schedule import is_power_of_two
from latebloom.training.events import Evaluation, Saved
from latebloom.training.frozen_weights import frozen_in, with_frozen, without_frozen
from latebloom.training.held_tensors import HeldTensor
from latebloom.training.lagging_copies import allowing_lag
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer

_BASE = "base"  # in a manifest: the fingerprint of the frozen weights that the task built
_WEIGHTS = ("model", "changed_model")  # the keys of a state that may hold a state dict


class Checkpointer:
    """Use it alike on every rank; those that hold state write. `on_written` is called from the writing thread."""

    def __init__(
        self,
        trainer: Trainer,
        folder: Store,
        facts: Mapping[str, Any],
        on_written: Callable[[Written], None],
        frozen_folder: Store | None = None,
    ) -> None:
        self.held: list[HeldTensor] = []  # the frozen weights that were last saved or loaded
        self._trainer = trainer
        self._folder = folder
        self._base = None if trainer.learner.settings.save_frozen else base_fingerprint(trainer.learner)
        if self._base is not None:
            facts = {**facts, _BASE: self._base}
        context = trainer.learner.context
        on_collected = partial(_tell_callbacks, trainer, folder)
        self._writer: CheckpointWriter
        if context.is_sharded:
            from latebloom.training.sharded_checkpoints import ShardedWriter  # It is slow to import.

            self._writer = ShardedWriter(folder, facts, on_written, on_collected, context)
        else:
            self._writer = CheckpointWriter(folder, facts, on_written, on_collected, frozen_folder)
        self._saved_at: tuple[int, int] | None = None

    @property
    def best(self) -> str | None:
        return self._writer.best

    @property
    def last(self) -> str | None:
        return self._writer.last

    def restore(self, candidates: Sequence[str]) -> list[str]:
        """Load the first of these checkpoints that is sound. Returns the names of the damaged ones before it."""
        return load_first_sound(self._folder, candidates, self._load, self._trainer.learner.warn)

    def _load(self, name: str) -> None:
        learner = self._trainer.learner
        manifest, state = load_checkpoint(self._folder / name, context=learner.context, model=learner.model)
        self.held = _held_in(state)
        if self._base not in (None, manifest.get(_BASE, self._base)):
            learner.warn(
                "base_model",
                f"{learner.name}.model now builds other frozen weights than it did for {self._folder / name}. Such a "
                "trial goes on with those that it had, and new trials get the new ones. If the base model has changed, "
                "start another sweep to compare like with like.",
            )
        note_overwritten(learner, state.get("changed_model", state["model"]))
        self._trainer.load_state_dict(state)
        self._writer.best = manifest["best"]
        self._writer.last = name
        self._saved_at = self._progress()

    def _progress(self) -> tuple[int, int]:
        return self._trainer.state.step, self._trainer.state.evaluated_epoch

    def _diverged(self) -> bool:
        return self._trainer.ending is not None and self._trainer.ending.reason == "diverged"

    def after(self, event: Evaluation | None) -> None:
        """Call this with everything that the trainer yields."""
        if event is None:
            self.save()
        elif (is_power_of_two(event.epoch) or self._trainer.ending) and not self._diverged():
            self.save(is_best=event.is_best)
        elif event.is_best and (snapshot := self._snapshot()):
            self._writer.hold_best(snapshot)
        self._writer.collect()

    def save(self, is_best: bool = False) -> None:
        """Make the present state the trial's last checkpoint, unless it has diverged."""
        if self._saved_at == self._progress() or self._diverged():
            return
        self._saved_at = self._progress()
        if snapshot := self._snapshot():
            self._writer.write_last(snapshot, is_best)

    def flush(self) -> None:
        self._writer.flush()

    def salvage(self) -> None:
        """After an error on this rank: store what can be stored without the others."""
        self._writer.salvage()

    def _snapshot(self) -> Snapshot | None:
        with allowing_lag() as copies:
            saved = self._trainer.state_dict()
        if saved is None:
            return None
        self.held = _held_in(saved)
        frozen = {held.content.digest: held.raw.data for held in self.held}
        saved |= {key: without_frozen(saved[key]) for key in _WEIGHTS if key in saved}
        files = {"model.pt": saved.pop("model"), "state.pt": saved}
        state = self._trainer.state
        evaluated = not state.epoch_steps and state.evaluated_epoch == state.epoch
        name = f"step_{state.step}" if evaluated else f"step_{state.step}_partial"
        if evaluated and is_power_of_two(state.epoch) and not state.cut_short:
            name = f"epoch_{state.epoch}"
            with self._trainer.evaluated_weights():
                if activations := capture_activations(self._trainer.learner):
                    files["activations.pt"] = activations
        return Snapshot(name, state.epoch, state.step, files, frozen, copies)


def _held_in(state: Mapping[str, Any]) -> list[HeldTensor]:
    return [frozen.held for key in _WEIGHTS for frozen in frozen_in(state.get(key, {})).values()]


def _tell_callbacks(trainer: Trainer, folder: Store, written: Written) -> None:
    if trainer.learner.context.rank == 0:
        trainer.callback_list.call("after_checkpoint", Saved(written.epoch, written.step, str(folder / written.name)))


def deserialize(content: bytes | Blob) -> Any:
    with as_blob(content).open() as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def load_checkpoint(
    folder: Store, weights_only: bool = False, context: DistributedContext | None = None, model: nn.Module | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest, and the state as `Trainer.load_state_dict` takes it. Raises DamagedCheckpoint or StorageFailed.

    Workers give their `context`, on every rank: the ranks then agree, and wait for a mount that lags.
    Those of a sharded model get their own rows of it. Frozen weights that a new `model` has already are not read.
    """
    names = ["model.pt"] if weights_only else ["state.pt", "model.pt"]
    fetched = fetch_together(context, folder, names) if context else fetch(folder, names)
    if fetched.manifest.get(SHARDED):
        from latebloom.training.sharded_checkpoints import with_shards  # It is slow to import.

        stored = deserialize(fetched.files["state.pt"])
        wanted = {"model": stored["model"]} if weights_only else stored
        return fetched.manifest, with_shards(wanted, folder, fetched.manifest, context)
    state = {} if weights_only else deserialize(fetched.files.pop("state.pt"))
    state["model"] = deserialize(fetched.files.pop("model.pt"))
    state |= {
        key: with_frozen(state[key], folder, fetched.manifest, context, model) for key in _WEIGHTS if key in state
    }
    return fetched.manifest, state
