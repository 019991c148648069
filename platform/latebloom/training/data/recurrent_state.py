"""Recurrent state for the streams that this rank owns, cut and rejoined around micro-batches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from latebloom.errors import InputError
from latebloom.training import trees

StreamForward = Callable[[Any, Any], tuple[Any, Any]]


class RecurrentState:
    def __init__(self, forward: StreamForward, state: Any = None) -> None:
        self.state = state
        self._forward = forward
        self._next_states: dict[int, Any] = {}  # by each micro-batch's first row
        self._rows_done = 0

    def forward(self, batch: Any, first: int, rows: int) -> Any:
        """Run local streams `first` to `first + rows`. Doing so again before `advance` starts from the same state."""
        before = None
        if self.state is not None:
            before = trees.each(lambda tensor: tensor[first : first + rows], self.state)
        returned = self._forward(batch, before)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(f"a stream's forward call must return (output, state), but gave {returned!r:.80}.")
        output, after = returned
        if after is not None:
            self._next_states[first] = trees.each(lambda tensor: _detached(tensor, rows), after)
            self._rows_done = max(self._rows_done, first + rows)
        return output

    def advance(self) -> None:
        """The batch is done: its streams move on, and those that a short batch left out stay."""
        if not self._next_states:
            return
        states = list(self._next_states.values())
        if self.state is not None:
            states.append(trees.each(lambda tensor: tensor[self._rows_done :], self.state))
        self.state = trees.concatenated(states)
        self._next_states = {}
        self._rows_done = 0


def require_plain(state: Any) -> None:
    """Training's state goes into checkpoints, from which only plain containers come back as they went in."""
    if type(state) in (tuple, list, dict):
        parts = state.values() if isinstance(state, dict) else state
        for part in parts:
            require_plain(part)
    elif state is not None and not isinstance(state, Tensor | int | float):
        raise InputError(
            f"forward_stream returned a {type(state).__name__} as state. Use tensors in plain tuples, lists and dicts."
        )


def _detached(tensor: Any, rows: int) -> Any:
    if not tensor.ndim or len(tensor) != rows:
        raise InputError(
            f"forward_stream returned state of shape {tuple(tensor.shape)} for {rows} streams. "
            "Put the batch axis first: for an LSTM, h.transpose(0, 1)."
        )
    return tensor.detach()
