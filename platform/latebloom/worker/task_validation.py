"""Imports a task and checks parameters against it, in another process so that the driver never loads torch."""

import gc
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from latebloom.config.loop_settings import LoopSettings, check_own_loop
from latebloom.config.params import parameters
from latebloom.config.sweep import ONLY_TASKS_ARE_SHARDED, ONLY_TASKS_ARE_STACKED, TEST_METRIC, Sweep
from latebloom.config.validation import check
from latebloom.errors import InputError, SettingError, Skip
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.own_code.script_files import check_program, script_sources
from latebloom.worker.own_code.script_switches import check_switches
from latebloom.worker.recorded_code import loaded_text, users_modules
from latebloom.worker.sources import collect_sources, module_files
from latebloom.worker.task_loading import TaskRef

_CLASS_AND_ITS_GLOBALS = "the task's class or something that it uses"  # a key of the recorded sources
_IMPORT_SECONDS = 600
_OBJECTS_BETWEEN_COLLECTIONS = 500_000  # Python's 700 would spend a fifth of torch's import on collecting.


@dataclass(frozen=True)
class Demands:
    """What else a sweep asks, which suits either a task or a function. Only its import tells which it is."""

    loop: dict[str, Any]
    metric: str
    register_as: str | None
    sharding: str = "none"
    stack: int = 1

    @classmethod
    def of(cls, sweep: Sweep) -> "Demands":
        loop = sweep.configuration(sweep.space.middle())["loop"]
        return cls(loop, sweep.metric, sweep.tracking.register_as, sweep.resources.sharding, sweep.search.stack)

    def check(self, is_task: bool) -> None:
        if is_task:
            check(LoopSettings, self.loop, "loop")
            if self.metric.startswith("test/"):
                raise SettingError("metric", TEST_METRIC)
            return
        check_own_loop(self.loop)
        if self.sharding != "none":
            raise SettingError("resources.sharding", ONLY_TASKS_ARE_SHARDED)
        if self.stack > 1:
            raise SettingError("search.stack", ONLY_TASKS_ARE_STACKED)
        if self.register_as:
            raise SettingError(
                "tracking.register_as",
                "needs an exported model, which only an lb.Task gives. Remove it; the winner's checkpoint is kept.",
            )


def validate_task(
    reference: TaskRef, examples: Sequence[dict[str, Any]], demands: Demands | None = None
) -> dict[str, str]:
    """Returns the text of the user's own files that the task, function or command uses, by path from its root."""
    if reference.command:
        if demands:
            demands.check(is_task=False)
        check_program(reference.command, Path(reference.root))
        sources = script_sources(reference.command, Path(reference.root))
        check_switches(reference.command, sources, examples)
        return sources
    before = set(sys.modules)
    with capture_mlflow():
        code = reference.code()
    is_task = isinstance(code, type)
    if demands:
        demands.check(is_task)
    for params in examples if is_task else ():
        try:
            parameters(code.Params, params)
        except SettingError as error:
            if error.key != "params" or len(examples) == 1:  # A combination that cannot work fails only its own trial.
                raise
        except Skip:
            continue
    root = Path(os.path.abspath(reference.root))
    loaded = users_modules(sys.modules)
    for name, path in loaded.items():
        loaded_text(sys.modules[name], path)  # noted now, to tell later that the file was edited and not reloaded
    if reference.pickled:
        return _describe_class(code, root)
    files = {path for name, path in loaded.items() if name not in before and path.is_relative_to(root)}
    definitions = code.__mro__ if is_task else [inspect.unwrap(code)]
    files.update(users_modules(getattr(each, "__module__", "") for each in definitions).values())
    if not reference.module.endswith(".py"):
        files.update(module_files(reference.module, root))
    return collect_sources(files, root)


def _describe_class(task_class: type, root: Path) -> dict[str, str]:
    """For a class or a function that no import can reach."""
    from latebloom.worker.class_fingerprint import ClassFingerprint

    fingerprint = ClassFingerprint(task_class)
    modules = fingerprint.modules - {task_class.__module__}
    sources = collect_sources({file for name in modules for file in module_files(name, root)}, root)
    sources[_CLASS_AND_ITS_GLOBALS] = f"sha256 = {fingerprint.digest!r}"
    with suppress(OSError, TypeError):
        sources[""] = inspect.cleandoc("\n" + inspect.getsource(task_class))
    return sources


class ValidationProcess:
    """Starts `validate_task`, or a function that calls it, elsewhere at once; `answer` waits for it."""

    def __init__(self, validate: Callable[..., Any], *arguments: Any) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="latebloom-")  # noqa: SIM115
        self._file.write(pickle.dumps((validate, arguments)))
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

    def answer(self) -> Any:
        try:
            said = self._process.communicate(timeout=_IMPORT_SECONDS)[1]
        except subprocess.TimeoutExpired:
            raise SettingError("task", "its import took ten minutes. Move the work into its constructor.") from None
        content = Path(self._file.name).read_bytes()
        if self._process.returncode or not content:
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            remedy = last or "Remove whatever exits or crashes while it is imported."
            raise SettingError("task", f"importing it ended Python with status {self._process.returncode}. {remedy}")
        answer = pickle.loads(content)
        if isinstance(answer, InputError):
            raise answer
        return answer


def _answer(file: Path) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    validate, arguments = pickle.loads(file.read_bytes())
    file.write_bytes(b"")  # An import that exits with status 0 leaves it so.
    try:
        answer = validate(*arguments)
    except InputError as error:
        answer = error if isinstance(error, SettingError) else SettingError("task", str(error))
    file.write_bytes(pickle.dumps(answer))
    os._exit(0)  # Unloading torch takes a good part of a second.


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
