"""Notices the user's modules that a trial imports by a computed name. Imports no torch."""

import os
import sys
from pathlib import Path

from latebloom.worker.recorded_code import loaded_text, module_name, users_modules
from latebloom.worker.task_loading import TaskRef


class LateImports:
    def __init__(self, reference: TaskRef) -> None:
        self._root = Path(os.path.abspath(reference.root))
        self._recorded = reference.sources
        self._seen = set(sys.modules)
        self._count = len(sys.modules)

    def take(self) -> dict[str, str]:
        """The text of those since the last call, by path from the root."""
        if not self._recorded or len(sys.modules) == self._count:
            return {}
        self._count = len(sys.modules)
        new = set(sys.modules) - self._seen
        self._seen |= new
        found = {}
        for name, path in users_modules(new).items():
            key = Path(os.path.relpath(path, self._root)).as_posix()
            is_late = key not in self._recorded and module_name(key) == name
            if is_late and (text := loaded_text(sys.modules[name], path)) is not None:
                found[key] = text
        return found
