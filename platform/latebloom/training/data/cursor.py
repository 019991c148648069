"""Training's place in its data: the batch that comes next, across passes and pauses."""

from collections.abc import Iterator
from typing import Any

from latebloom.training.data.source import BatchSource, LocalBatch
from latebloom.training.state import TrainerState


class Cursor:
    """The pass and the offset are kept in the trainer's state, and the rest in the source."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self._batches: Iterator[LocalBatch] | None = None

    def next(self, state: TrainerState) -> LocalBatch:
        if self._batches is not None:
            return next(self._batches)
        self._batches = self._source.batches(state.data_pass, state.data_offset, shuffle=True)
        if (local_batch := next(self._batches, None)) is None:  # A stream has shrunk during a pause.
            self._next_pass(state)
            return self.next(state)
        return local_batch

    def advance(self, state: TrainerState, samples: int) -> bool:
        """A batch has been trained on. Returns whether it was the last of its pass."""
        state.data_offset += samples
        if not self._source.ends_at(state.data_offset):
            return False
        self._next_pass(state)
        return True

    def batches_left(self, state: TrainerState) -> int:
        """In the pass under way. 1 if its length is unknown."""
        source = self._source
        if source.length is None:
            return 1
        return (
            source.length - state.data_offset + (0 if source.drop_last else source.batch_size - 1)
        ) // source.batch_size

    def _next_pass(self, state: TrainerState) -> None:
        state.data_pass += 1
        state.data_offset = 0
        self._batches = None

    def state_dict(self, state: TrainerState) -> dict[str, Any]:
        """To add to this rank's part of a checkpoint."""
        position = self._source.position() if state.data_offset else None
        return {} if position is None else {"data": position}

    def load_state_dict(self, rank_states: list[dict[str, Any]], state: TrainerState) -> None:
        self._batches = None
        if not state.data_offset:
            return
        self._source.resume(state.data_pass, [rank_state.get("data") for rank_state in rank_states])
        if self._source.ends_at(state.data_offset):  # The data has shrunk, as a searched fraction of it can.
            self._next_pass(state)

    def close(self) -> None:
        self._batches = None
