"""Imports a task's modules from their recorded text, whatever their files hold by now. Imports no torch."""

import linecache
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self
from weakref import WeakKeyDictionary

from latebloom.worker.sources import is_file_name, is_users_path, read_source, users_file

_loaded_text: WeakKeyDictionary[ModuleType, tuple[object, str | None]] = WeakKeyDictionary()  # with the module's spec


def loaded_text(module: ModuleType, path: Path) -> str | None:
    """What a module was made from. Python does not keep that, so it is what its file held when this was first asked."""
    spec = getattr(module, "__spec__", None)  # A reload makes a new one.
    if isinstance(spec, ModuleSpec) and isinstance(spec.loader, _TextLoader):
        return spec.loader.text
    if module not in _loaded_text or _loaded_text[module][0] is not spec:
        _loaded_text[module] = (spec, read_source(path))
    return _loaded_text[module][1]


def users_modules(names: Iterable[str]) -> dict[str, Path]:
    """The files of those loaded modules that are the user's."""
    return {name: path for name in list(names) if (path := users_file(sys.modules.get(name)))}


class _TextLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str) -> CodeType:
        # Tracebacks and `inspect` then show these lines, and not the file's.
        linecache.cache[self.path] = (len(self.text), None, self.text.splitlines(keepends=True), self.path)
        return compile(self.text, self.path, "exec", dont_inherit=True)


class RecordedCode:
    """An import finder, at work inside its `with`. A module keeps its `__file__`, so it finds the data beside it.

    Loaded modules of another version are set aside meanwhile. It can be entered again, and then has the same modules.
    """

    def __init__(self, root: str, sources: Mapping[str, str]) -> None:
        self._root = Path(os.path.abspath(root))
        files = {key: text for key, text in sources.items() if is_file_name(key)}
        self._texts = {Path(os.path.normpath(self._root / key)): text for key, text in files.items()}
        self._paths = {module_name(key): self._root / key for key in files if not key.startswith("..")}
        self._last_names = {module_name(key).rpartition(".")[2] for key in files}
        self._own: dict[str, ModuleType] = {}
        self._before: dict[str, ModuleType] = {}
        self._is_apart = False

    def __enter__(self) -> Self:
        loaded = self._loaded()
        self._before = {name: sys.modules[name] for name in [*loaded, *self._namespaces()]}
        self._is_apart = bool(self._own) or not all(self._is_recorded(name, path) for name, path in loaded.items())
        if self._is_apart:
            for name in self._before:
                del sys.modules[name]
            sys.modules.update(self._own)
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        outdated = any(read_source(path) not in (None, text) for path, text in self._texts.items())
        if self._is_apart or outdated:  # Otherwise they are what any import would give.
            self._own = {name: sys.modules.pop(name) for name in [*self._loaded(), *self._namespaces()]}
            sys.modules.update(self._before)
        for path in self._texts:
            linecache.cache.pop(str(path), None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        if name.rpartition(".")[2] not in self._last_names and not self._is_namespace(name):
            return None
        found = PathFinder.find_spec(name, path)
        if found and found.origin and not is_users_path(found.origin):
            return None
        if found and found.origin and (spec := self.file_spec(name, Path(os.path.abspath(found.origin)))):
            return spec
        if name in self._paths:
            return self.file_spec(name, self._paths[name])
        if found is None and self._is_namespace(name):
            return ModuleSpec(name, None, is_package=True)
        return None

    def file_spec(self, name: str, path: Path) -> ModuleSpec | None:
        if path not in self._texts:
            return None
        return spec_from_file_location(name, path, loader=_TextLoader(name, str(path), self._texts[path]))

    def _is_namespace(self, name: str) -> bool:
        """Whether it is a package without an __init__.py."""
        return name not in self._paths and any(known.startswith(f"{name}.") for known in self._paths)

    def _namespaces(self) -> list[str]:
        """They hold their modules as attributes, so they go aside with them."""
        names = {name.rsplit(".", cut)[0] for name in self._paths for cut in range(1, name.count(".") + 1)}
        loaded = (names - self._paths.keys()) & sys.modules.keys()
        return [name for name in loaded if not getattr(sys.modules[name], "__file__", None)]

    def _loaded(self) -> dict[str, Path]:
        """The loaded modules that have the name or the file of a recorded one."""
        # A task's file takes a name with underscores added if its own is in use.
        stems = {name.rstrip("_") for name in self._last_names}
        alike = users_modules(name for name in list(sys.modules) if name.rpartition(".")[2].rstrip("_") in stems)
        return {name: path for name, path in alike.items() if name in self._paths or path in self._texts}

    def _is_recorded(self, name: str, path: Path) -> bool:
        return path in self._texts and loaded_text(sys.modules[name], path) == self._texts[path]


def recorded_spec(name: str, path: Path) -> ModuleSpec | None:
    """For a file that is imported by its path: the recorded module, if some `RecordedCode` is at work and has it."""
    finders = (finder for finder in sys.meta_path if isinstance(finder, RecordedCode))
    return next(filter(None, (finder.file_spec(name, path) for finder in finders)), None)


def module_name(key: str) -> str:
    return key.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
