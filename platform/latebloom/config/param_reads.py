"""Finds out which parameters a task reads.

The hooks sit on the class of `hp` only while some searched parameter is still unread. That is usually until the first
trial is built, so training pays nothing for them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

# Whoever takes one of these has all the values: `vars(hp)`, `hp.items()`, `hp.model_dump()`, a copy.
_WHOLE = frozenset({"__dict__", "items", "values", "copy", "__reduce__", "__reduce_ex__"})
_watchers: WeakSet["ReadWatcher"] = WeakSet()
_names: set[str] = set()  # read since the oldest of the watchers began
_hooked: dict[type, list[str]] = {}


class ReadWatcher:
    def __init__(self, hp_class: type, keys: Iterable[str]) -> None:
        """`keys` are dotted, as in `params.optimizer.momentum`."""
        self._keys = list(keys)
        self._nested = issubclass(hp_class, dict)  # Within typed parameters, only the first level is seen.
        self._read: set[str] = set()
        if not self._keys:
            return
        if not _watchers:
            _names.clear()
        _watchers.add(self)
        _hook(hp_class)

    def read(self) -> list[str]:
        """The keys that have been read so far. Once that is all of them, the watching ends."""
        if self in _watchers:
            self._read.update(key for key in self._keys if self._was_read(key))
            if len(self._read) == len(self._keys):
                self.close()
        return [key for key in self._keys if key in self._read]

    def unread(self) -> list[str]:
        read = self.read()
        return [key for key in self._keys if key not in read]

    def close(self) -> None:
        _watchers.discard(self)
        if _watchers:
            return
        while _hooked:
            hp_class, methods = _hooked.popitem()
            for method in methods:
                delattr(hp_class, method)

    def _was_read(self, key: str) -> bool:
        path = key.removeprefix("params.")
        if path in _names:  # A name may itself hold a dot.
            return True
        parts = path.split(".") if self._nested else path.split(".")[:1]
        for part in parts:
            if part.isdecimal():  # The rest lies in a list.
                break
            if part not in _names:
                return False
        return True


@contextmanager
def unwatched() -> Iterator[None]:
    """For latebloom's own handling of `hp`, which is no use of a parameter."""
    before = set(_names)
    try:
        yield
    finally:
        _names.intersection_update(before)


def _note_all(values: dict[Any, Any]) -> None:
    for name, value in dict.items(values):
        _names.update(str(name).split("."))
        if isinstance(value, dict):
            _note_all(value)


def _noting_getattribute(hp_class: Any) -> Callable[[Any, str], Any]:
    def getattribute(self: Any, name: str) -> Any:
        _names.add(name)
        # In these two forms, as torch.compile cannot trace `object.__getattribute__`.
        if issubclass(hp_class, dict) and dict.__contains__(self, name):
            return dict.__getitem__(self, name)
        if name in _WHOLE:
            _note_all(super(hp_class, self).__getattribute__("__dict__"))
        return super(hp_class, self).__getattribute__(name)

    return getattribute


def _getitem(self: Any, name: Any) -> Any:
    _names.update(str(name).split("."))
    return dict.__getitem__(self, name)


def _pop(self: Any, name: Any, *default: Any) -> Any:
    _names.update(str(name).split("."))
    return dict.pop(self, name, *default)


def _iter(self: Any) -> Iterator[Any]:
    _note_all(self)
    return dict.__iter__(self)


def _hook(hp_class: type) -> None:
    if hp_class in _hooked:
        return
    hooks: dict[str, Any] = {"__getattribute__": _noting_getattribute(hp_class)}
    if issubclass(hp_class, dict):
        hooks |= {"__getitem__": _getitem, "pop": _pop, "__iter__": _iter}
    _hooked[hp_class] = [method for method in hooks if method not in vars(hp_class)]
    for method in _hooked[hp_class]:
        setattr(hp_class, method, hooks[method])
