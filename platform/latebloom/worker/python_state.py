"""The environment and the warning filters, which any library may change for the whole process. Imports no torch."""

import os
import warnings
from typing import Any, Self


class PythonState:
    """Both as they are when this is built. Leaving its `with` restores them."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._filters = list(warnings.filters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        present = dict(os.environ)
        for name in present.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - present.items())
        if warnings.filters != self._filters:
            warnings.resetwarnings()
            filters: Any = warnings.filters
            filters.extend(self._filters)
