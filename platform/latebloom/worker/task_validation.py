"""Imports a task and checks parameters against it, in another process so that the driver never loads torch."""

import importlib.util
import inspect
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from latebloom.config.params import parameters
from latebloom.errors import InputError, SettingError
from latebloom.worker.task_loading import TaskRef

_MAX_SOURCE_BYTES = 1_000_000
_IMPORT_SECONDS = 600


def validate_task(reference: TaskRef, examples: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Returns the text of the user's own modules that the task imports, by path from its root."""
    before = set(sys.modules)
    task_class: Any = reference.task_class()
    for params in examples:
        parameters(task_class.Params, params)
    if reference.pickled:
        try:
            return {"": inspect.cleandoc("\n" + inspect.getsource(task_class))}
        except (OSError, TypeError):
            return {}
    root = Path(reference.root).absolute()
    sources = {}
    installed = tuple(sysconfig.get_paths()[name] for name in ("purelib", "platlib", "stdlib"))
    for name in sorted((sys.modules.keys() - before) | {task_class.__module__}):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(installed):
            continue
        path = Path(file)
        if (
            name.partition(".")[0] != "latebloom"
            and path.is_relative_to(root)
            and path.stat().st_size <= _MAX_SOURCE_BYTES
        ):
            sources[path.relative_to(root).as_posix()] = importlib.util.decode_source(path.read_bytes())
    return sources


class ValidationProcess:
    """Starts `validate_task` elsewhere at once; `sources` waits for it."""

    def __init__(self, reference: TaskRef, examples: Sequence[dict[str, Any]]) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="latebloom-")  # noqa: SIM115
        self._file.write(pickle.dumps((reference, examples)))
        self._file.flush()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._file.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, self._process:
            self._process.kill()

    def sources(self) -> dict[str, str]:
        try:
            said = self._process.communicate(timeout=_IMPORT_SECONDS)[1]
        except subprocess.TimeoutExpired:
            raise SettingError("task", "its import took ten minutes. Move the work into its constructor.") from None
        if self._process.returncode:
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise SettingError("task", f"importing it ended Python with status {self._process.returncode}. {last}")
        answer = pickle.loads(Path(self._file.name).read_bytes())
        if isinstance(answer, InputError):
            raise answer
        return answer


def _answer(file: Path) -> None:
    try:
        answer: Any = validate_task(*pickle.loads(file.read_bytes()))
    except InputError as error:
        answer = error if isinstance(error, SettingError) else SettingError("task", str(error))
    file.write_bytes(pickle.dumps(answer))
    os._exit(0)  # Unloading torch takes a good part of a second.


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
