"""Python runs this before a trial's script, as the trial's PYTHONPATH begins with this folder."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _run(spec: importlib.machinery.ModuleSpec) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        _run(hidden)
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    if importlib.util.find_spec("latebloom") is None:  # The script has an environment of its own.
        spec = importlib.util.spec_from_file_location("latebloom", os.path.join(_PACKAGE, "__init__.py"))
        if spec:
            _run(spec)
    importlib.import_module("latebloom.worker.own_code.script_hooks").install()


if __name__ == "sitecustomize":
    _start()
