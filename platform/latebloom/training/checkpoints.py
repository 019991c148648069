"""Decides which states become checkpoints, and writes them while training goes on."""

import io
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from latebloom.storage.checkpoints import DamagedCheckpoint, MissingCheckpoint, write_checkpoint
from latebloom.storage.outages import TICK_SECONDS, StorageFailed, on_storage_wait, tell_watchers
from latebloom.storage.store import Store
from latebloom.training.checkpoint_loading import fetch, fetch_together
from latebloom.training.evaluation import capture_activations
from latebloom.training.evaluation_schedule import is_power_of_two
from latebloom.training.events import Evaluation, Saved
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer

_BACKLOG = 2  # states that may wait in memory for slow storage


@dataclass(frozen=True)
class Written:
    """A checkpoint that is whole on storage, and those that are the trial's best and last with it."""

    name: str
    epoch: int
    step: int
    bytes: int
    best: str | None
    last: str | None


@dataclass(frozen=True)
class _Snapshot:
    name: str
    epoch: int
    step: int
    files: dict[str, Any]


class Checkpointer:
    """Use it alike on every rank; rank 0 writes. `on_written` is called from the writing thread.

    A new best waits in memory for the next checkpoint. A crash resumes from before it and finds it again,
    so the many bests of an improving trial cost no storage traffic.
    """

    def __init__(
        self, trainer: Trainer, folder: Store, facts: Mapping[str, Any], on_written: Callable[[Written], None]
    ) -> None:
        self._trainer = trainer
        self._folder = folder
        self._facts = facts
        self._on_written = on_written
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: deque[Future[Written]] = deque()
        self._unwritten_best: _Snapshot | None = None
        self.best: str | None = None
        self._last: str | None = None
        self._saved_at: tuple[int, int] | None = None
        self._failure: StorageFailed | None = None
        self._abandoned = False

    def restore(self, candidates: Sequence[str]) -> list[str]:
        """Load the first of these checkpoints that is sound. Returns the names of the damaged ones before it.

        One that is not found is passed over with a warning. It may be sound, so it must not be deleted.
        """
        learner = self._trainer.learner
        damaged = []
        missing = []
        for name in candidates:
            try:
                manifest, state = load_checkpoint(self._folder / name, context=learner.context)
            except MissingCheckpoint:
                missing.append(name)
            except DamagedCheckpoint:
                damaged.append(name)
            else:
                self._trainer.load_state_dict(state)
                self.best = manifest["best"]
                self._last = name
                self._saved_at = self._progress()
                break
        if missing:
            learner.warn(
                "missing_checkpoint",
                f"{self._folder / missing[0]} was not found, so its trial trained again from an earlier state. "
                "Unless it was deleted, check that every machine sees the same storage.",
            )
        return damaged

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
        elif event.is_best:
            self._unwritten_best = self._snapshot() or self._unwritten_best
        self._collect(_BACKLOG)

    def save(self, is_best: bool = False) -> None:
        """Make the present state the trial's last checkpoint, unless it has diverged."""
        if self._saved_at == self._progress() or self._diverged():
            return
        self._saved_at = self._progress()
        snapshot = self._snapshot()
        if snapshot is None:
            return
        if is_best or (self._unwritten_best and self._unwritten_best.name == snapshot.name):
            self._unwritten_best = None
            self.best = snapshot.name
        self._write_best()
        self._last = snapshot.name
        self._write(snapshot)

    def flush(self) -> None:
        """Wait until all that was asked for, and the best, is on storage."""
        self._write_best()
        self._collect(0)

    def _snapshot(self) -> _Snapshot | None:
        saved = self._trainer.state_dict()
        if saved is None:
            return None
        files = {"model.pt": saved.pop("model"), "state.pt": saved}
        state = self._trainer.state
        evaluated = not state.epoch_steps and state.evaluated_epoch == state.epoch
        name = f"step_{state.step}" if evaluated else f"step_{state.step}_partial"
        if evaluated and is_power_of_two(state.epoch) and not state.cut_short:
            name = f"epoch_{state.epoch}"
            with self._trainer.evaluated_weights():
                if activations := capture_activations(self._trainer.learner):
                    files["activations.pt"] = activations
        return _Snapshot(name, state.epoch, state.step, files)

    def _write_best(self) -> None:
        best = self._unwritten_best
        if best:
            self._unwritten_best = None
            self.best = best.name
            self._write(best)

    def _write(self, snapshot: _Snapshot) -> None:
        self._writing.append(self._writer.submit(self._store, snapshot, self.best, self._last))

    def _store(self, snapshot: _Snapshot, best: str | None, last: str | None) -> Written:
        if self._failure:  # Each would wait as long again, and might name the lost one as the best.
            raise self._failure
        files = {name: serialize(content) for name, content in snapshot.files.items()}
        facts = {**self._facts, "epoch": snapshot.epoch, "step": snapshot.step, "best": best}
        try:
            with on_storage_wait(lambda: self._abandoned):
                size = write_checkpoint(self._folder / snapshot.name, files, facts)
                written = Written(snapshot.name, snapshot.epoch, snapshot.step, size, best, last)
                self._on_written(written)
        except OSError as error:
            self._failure = StorageFailed(f"cannot write {self._folder / snapshot.name}: {error.strerror or error}")
            raise self._failure from None
        return written

    def _collect(self, backlog: int) -> None:
        """Tell the callbacks of finished writes, waiting until at most `backlog` are left."""
        while len(self._writing) > backlog or (self._writing and self._writing[0].done()):
            written = self._wait_for(self._writing.popleft())
            saved = Saved(written.epoch, written.step, str(self._folder / written.name))
            self._trainer.callback_list.call("after_checkpoint", saved)

    def _wait_for(self, writing: Future[Written]) -> Written:
        try:
            while not wait([writing], TICK_SECONDS).done:
                tell_watchers()
        except KeyboardInterrupt:
            self._abandoned = True  # Python would not exit until the writing thread had sat out an outage.
            raise
        if self._abandoned and writing.exception():
            raise KeyboardInterrupt
        return writing.result()


def serialize(content: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def deserialize(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def load_checkpoint(
    folder: Store, weights_only: bool = False, context: DistributedContext | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest, and the state as `Trainer.load_state_dict` takes it. Raises DamagedCheckpoint or StorageFailed.

    Workers give their `context`, on every rank: the ranks then agree, and wait for a mount that lags.
    """
    names = ["model.pt"] if weights_only else ["state.pt", "model.pt"]
    fetched = fetch_together(context, folder, names) if context else fetch(folder, names)
    state = {} if weights_only else deserialize(fetched.files.pop("state.pt"))
    return fetched.manifest, {**state, "model": deserialize(fetched.files.pop("model.pt"))}
