"""Acting on a library as soon as the user's code imports it. Needs the standard library alone."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A library that we take over must not call home while it loads.
_QUIETING = {"mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"}}


def after_import(name: str, action: Callable[[Any], object]) -> Callable[[], None]:
    """Acts at once on a module that is loaded. Returns the function that ends the watching."""
    if module := sys.modules.get(name):
        action(module)
    watcher = _ImportWatcher(name, action)
    sys.meta_path.insert(0, watcher)
    return lambda: sys.meta_path.remove(watcher)


class _ImportWatcher:
    """An import finder. It acts when the module has loaded, before the importer takes names from it."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name = name
        self._action = action
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            for variable, value in _QUIETING.get(name, {}).items():
                os.environ.setdefault(variable, value)
            execute(module)
            self._action(module)

        loader.exec_module = execute_and_act
        return spec
