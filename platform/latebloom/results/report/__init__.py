"""A sweep's report: one HTML file. Importing `page` loads matplotlib, so a driver leaves that to `process`."""

import sys

FILE = "report.html"


def hide_scikit_learn() -> None:
    """For a process that runs no code of the user's. Optuna would spend seconds on importing it, for nothing we use."""
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]  # None makes an import fail at once.
