"""The events that a callback can act on, and their delivery."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from latebloom.errors import InputError, nearest
from latebloom.training.events import Ending, Evaluation, Pass, Saved, Start, Step, Update


class Stop(Exception):
    """Raise this in a callback, on any rank, to end the trial with your own reason."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        # As text, because a checkpoint and the record hold them.
        text = "" if detail is None else str(detail)
        self.ending = Ending(str(reason), text or f"a callback stopped the trial: {reason}.")


class Callback:
    """Override the events you need; the others cost nothing. Callbacks run on every rank."""

    def on_fit_start(self, start: Start) -> None: ...

    def on_fit_end(self, ending: Ending | None) -> None:
        """`ending` is None at a pause."""

    def on_epoch_start(self, epoch: int) -> None: ...

    def on_epoch_end(self, epoch: int) -> None: ...

    def on_train_start(self, epoch: int) -> None: ...

    def on_train_end(self, done: Pass) -> None: ...

    def on_eval_start(self, phase: str) -> None: ...

    def on_eval_end(self, done: Pass) -> None: ...

    def on_batch_start(self, phase: str) -> None: ...

    def on_batch_end(self, step: Step) -> None: ...

    def before_update(self, update: Update) -> None: ...

    def on_evaluation(self, evaluation: Evaluation) -> None: ...

    def after_checkpoint(self, saved: Saved) -> None:
        """On rank 0 alone, once the checkpoint is whole on storage."""

    def wants(self, event: str) -> bool:
        """Whether to deliver the event of this name; asked once. By default, if its method is overridden."""
        return getattr(type(self), event) is not getattr(Callback, event)

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text and tensors to keep in checkpoints. Rank 0's are kept, and every rank loads them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


_EVENTS = [name for name in vars(Callback) if name.startswith(("on_", "before_", "after_"))]


def _only_observes(callback: object) -> bool:
    """True of latebloom's own callbacks, but not of a user's subclass of one."""
    return type(callback).__module__.startswith("latebloom.")


class CallbackList:
    """A trial's callbacks by event. `stop` holds the first request to end the trial."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.stop: Ending | None = None
        self._named: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise InputError(f"{callback!r} is not a callback. Pass an instance of a subclass of lb.Callback.")
            name = type(callback).__name__
            for method in dir(type(callback)):
                if method.startswith("on_") and method not in _EVENTS:
                    raise InputError(f"{name}.{method} is no event and would never run. {nearest(method, _EVENTS)}")
            self._named[f"{name}#{seen[name]}"] = callback
            seen[name] += 1
        self._by_event = {
            event: [getattr(callback, event) for callback in callbacks if callback.wants(event)] for event in _EVENTS
        }
        self._observers = {name for name, callback in self._named.items() if _only_observes(callback)}
        self.may_change_model = len(self._observers) < len(self._named)

    @contextmanager
    def without_observers(self) -> Iterator[None]:
        """For a replay, whose steps the callbacks that ship with latebloom have recorded already."""
        everyone = self._by_event
        self._by_event = {
            event: [method for method in methods if not _only_observes(getattr(method, "__self__", None))]
            for event, methods in everyone.items()
        }
        try:
            yield
        finally:
            self._by_event = everyone

    def wants(self, event: str) -> bool:
        return bool(self._by_event[event])

    def may_change_model_in(self, *events: str) -> bool:
        methods = [method for event in events for method in self._by_event[event]]
        return any(not _only_observes(getattr(method, "__self__", None)) for method in methods)

    def call(self, event: str, value: Any) -> None:
        for method in self._by_event[event]:
            try:
                method(value)
            except Stop as stop:
                self.stop = self.stop or stop.ending

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, callback in self._named.items() if (state := callback.state_dict())}

    def load_state_dict(self, state: dict[str, Any], observers_only: bool = False) -> None:
        for name in state.keys() & (self._observers if observers_only else self._named.keys()):
            self._named[name].load_state_dict(state[name])
