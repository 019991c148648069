"""The environment, warning filters and exception hook, which any library may change. Imports no torch."""

import os
import sys
import warnings
from typing import Any, Self


class PythonState:
    """As they are when this is built. Leaving its `with` restores them."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._filters = list(warnings.filters)
        self._exception_hook = sys.excepthook

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        sys.excepthook = self._exception_hook
        present = dict(os.environ)
        for name in present.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - present.items())
        if warnings.filters != self._filters:
            warnings.resetwarnings()
            filters: Any = warnings.filters
            filters.extend(self._filters)
