"""A hash of a class that has no file, and of all that it uses. Any process gives the same for the same code."""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from latebloom.worker.sources import users_file

_PLAIN = (type(None), bool, int, float, complex, str, type(Ellipsis))
_LAYOUT_ONLY = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_MOST_LEVELS = 100


class ClassFingerprint:
    """`digest` covers the code and the values that it names. `modules` are the importable ones that it uses."""

    def __init__(self, cls: type) -> None:
        self.modules: set[str] = set()
        self._known: dict[int, tuple[object, str]] = {}  # by id; holding the object keeps its id from being reused
        self.digest = self._hash(cls, 0)

    def _hash(self, value: Any, level: int) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = (value, "itself")
            hashed = hashlib.sha256(type(value).__qualname__.encode())
            # What cannot be looked into, such as a lock or an open file, counts by its type.
            with suppress(Exception):
                for part in self._parts(value, level) if level < _MOST_LEVELS else ():
                    hashed.update(part if type(part) is bytes else f"{self._hash(part, level + 1)},".encode())
            self._known[id(value)] = (value, hashed.hexdigest())
        return self._known[id(value)][1]

    def _parts(self, value: Any, level: int) -> Iterator[Any]:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            yield value.__name__
        elif isinstance(value, type):
            yield from self._class_parts(value)
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, CodeType):
            yield from self._code_parts(value)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, MappingProxyType):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(self._hash(member, level + 1) for member in value)
        else:
            yield from _data_parts(value)

    def _class_parts(self, cls: type) -> Iterator[Any]:
        yield cls.__qualname__
        if _is_importable(cls.__module__, cls.__qualname__):
            self.modules.add(cls.__module__)
            return
        yield cls.__bases__
        for name, member in sorted(vars(cls).items()):
            # Python and libraries keep caches under such names.
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, member
        if issubclass(cls, BaseModel):
            for name, field in cls.model_fields.items():
                yield name, field.annotation, field.default, field.default_factory

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        module = str(function.__globals__.get("__name__"))
        yield function.__defaults__, function.__kwdefaults__
        if _is_importable(module, ""):
            self.modules.add(module)
        if _is_importable(module, code.co_qualname):
            yield code.co_qualname
        elif not _is_library(module):
            yield code
            for name in sorted(_global_names(code) & function.__globals__.keys()):
                yield name, function.__globals__[name]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield (cell.cell_contents,)

    def _code_parts(self, code: CodeType) -> Iterator[Any]:
        """The instructions, without what lines, docstrings or the rest of a notebook's cell do to them."""
        yield code.co_argcount, code.co_kwonlyargcount, code.co_varnames
        steps = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT_ONLY]
        for step in steps:
            yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            if step.opcode in dis.hasjrel:
                yield sum(other.offset < step.argval for other in steps)
            elif step.opcode in dis.hasconst:
                yield (code.co_consts[step.arg or 0],)
            else:
                yield step.argval
            if step.opname == "IMPORT_NAME":
                self.modules.add(step.argval)


def _data_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, bytes):
        yield bytes(value)
    elif isinstance(value, torch.Tensor):
        yield str(value.dtype), tuple(value.shape)
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield str(value.dtype), value.shape
        yield value.tolist() if value.dtype.hasobject else value.tobytes()
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        yield value.__wrapped__
    else:
        yield type(value)
        reduced = value.__reduce_ex__(4)
        for part in [reduced] if isinstance(reduced, str) else reduced:
            yield list(part) if isinstance(part, Iterator) else part


def _is_importable(module: str, qualname: str) -> bool:
    if module in sys.stdlib_module_names:
        return "<" not in qualname
    return module != "__main__" and "<" not in qualname and bool(getattr(sys.modules.get(module), "__file__", None))


def _is_library(module: str) -> bool:
    return _is_importable(module, "") and users_file(sys.modules.get(module)) is None


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _global_names(constant)
    return names
