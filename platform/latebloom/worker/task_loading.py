"""A task by name: how any process finds and imports it. Imports torch only when the task does."""

import importlib
import importlib.util
import inspect
import os
import pickle
import shlex
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from latebloom.config.command import Command
from latebloom.config.sweep import Sweep
from latebloom.config.values import copied
from latebloom.errors import InputError, SettingError, nearest
from latebloom.worker.recorded_code import RecordedCode, recorded_spec

ENTRY_POINTS = "latebloom.tasks"
_PACKAGE = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class TaskRef:
    """Pickled Tuners hold its fields' names."""

    module: str  # a module's name, or a .py file relative to `root`
    qualname: str
    root: str  # goes on the import path
    home: str  # where the task's relative paths start
    args: dict[str, Any] = field(default_factory=dict)
    pickled: bytes | None = None  # for a class that no import can reach; sent to workers, never stored
    sources: dict[str, str] | None = None  # its modules as a search recorded them, by path from `root`
    command: Command | None = None  # in place of `module`, which is then empty. It runs in `root`.

    def recorded_code(self) -> AbstractContextManager[Any]:
        """Build and use the task inside this, and it runs its `sources`, whatever has become of its files."""
        return RecordedCode(self.root, self.sources) if self.sources else nullcontext()

    def task_class(self) -> type:
        found = None if self.command else self.code()
        if not isinstance(found, type):
            kind = "a command" if self.command else "a function"
            raise SettingError(
                "task", f"this needs an lb.Task, whose loop is latebloom's own, and the sweep has {kind}."
            )
        return found

    def code(self) -> Any:
        """The task's class, or the function."""
        found: Any = pickle.loads(self.pickled) if self.pickled else self._find()
        if inspect.isfunction(inspect.unwrap(found)) or isinstance(found, partial):
            self._check_function(found)
            self._check_arguments(found, None)
            return found
        from latebloom.training.task import Task

        if not (isinstance(found, type) and issubclass(found, Task)):
            raise SettingError(
                "task",
                f"{self.qualname} is not a subclass of lb.Task. Derive it from that, or name a function that takes an "
                "lb.Trial and trains it.",
            )
        if missing := sorted(found.__abstractmethods__):
            raise SettingError("task", f"{self.qualname} lacks {', '.join(missing)}. Define model, data and losses.")
        self._check_arguments(found)
        return found

    def _check_function(self, function: Any) -> None:
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise SettingError("task", f"{self.qualname} is async or yields. Use a plain function with trial.report.")
        try:
            bound = inspect.signature(function).bind_partial(None)
        except TypeError:
            raise SettingError("task", f"{self.qualname} takes no trial. Write def {self.qualname}(trial):") from None
        if taken := next((name for name in bound.arguments if name in self.args), None):
            raise SettingError(
                "task", f"{self.qualname} takes no trial before {taken}. Write def {self.qualname}(trial, {taken}):"
            )

    def _check_arguments(self, found: Any, *positional: Any) -> None:
        signature = inspect.signature(found)
        try:
            signature.bind(*positional, **self.args)
        except TypeError as error:
            unknown = next((name for name in self.args if name not in signature.parameters), None)
            if unknown:
                problem = f"{self.qualname} takes no such argument. {nearest(unknown, signature.parameters)}"
                raise SettingError(f"task_args.{unknown}", problem) from None
            raise SettingError("task_args", f"{self.qualname} is {error}. Add it under task_args.") from None

    def _find(self) -> Any:
        root = os.path.abspath(self.root)
        try:
            found: Any = _import_file(Path(root, self.module)) if self.module.endswith(".py") else self._import(root)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise SettingError("task", f"{self.module} does not import: {_summary(error)}") from None
        for part in self.qualname.split("."):
            if not hasattr(found, part):
                classes = [name for name, value in vars(found).items() if isinstance(value, type | FunctionType)]
                raise SettingError("task", f'{self.module} has no "{self.qualname}". {nearest(part, classes)}')
            found = getattr(found, part)
        return found

    def _import(self, root: str) -> ModuleType:
        sys.path += [folder for folder in dict.fromkeys([root, os.path.abspath(self.home)]) if folder not in sys.path]
        return importlib.import_module(self.module)

    def build(self) -> Any:
        """The task itself. The caller is in `home` already."""
        task_class = self.task_class()
        from latebloom.training import rng

        with rng.fork(0):  # Data that a constructor draws must be the same on every rank.
            return task_class(**copied(self.args))


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.normpath(path))
    if not path.is_file() and not recorded_spec(path.stem, path):
        near = [file.name for file in path.parent.glob("*.py")]
        raise SettingError("task", f"there is no {path}; the path starts at the sweep file. {nearest(path.name, near)}")
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a user's random.py cannot break the libraries
    spec = recorded_spec(name, path) or importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


def _summary(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
    where = f" at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
    remedy = "Install it, or correct the name." if isinstance(error, ModuleNotFoundError) else "Correct that first."
    return f"{type(error).__name__}: {error}{where}. {remedy}"


def is_ours(filename: str) -> bool:
    return filename.startswith((_PACKAGE, "<frozen")) or filename == importlib.__file__


def users_traceback(error: BaseException) -> str:
    """The traceback from where it leaves this package for the user's code, or all of it if it never does."""
    told = traceback.TracebackException.from_exception(error)
    libraries = (f"{os.sep}torch{os.sep}", f"{os.sep}contextlib.py", "<frozen runpy>")
    own = [not is_ours(f.filename) and not any(part in f.filename for part in libraries) for f in told.stack]
    if any(own):
        del told.stack[: own.index(True)]
    return "".join(told.format())


def locate_code(sweep: Sweep) -> TaskRef:
    if sweep.script is None:
        return locate_task(sweep.task, sweep.task_args, sweep._folder)
    folder = str(sweep._folder)
    return TaskRef("", shlex.join(sweep.script.arguments), folder, folder, command=sweep.script)


def locate_task(task: str | type | FunctionType, args: dict[str, Any], folder: Path) -> TaskRef:
    """`task` as a sweep gives it, with `folder` the sweep file's."""
    home = os.getcwd()
    if not isinstance(task, str):
        return _refer_to_object(task, args, home)
    module, colon, qualname = task.rpartition(":")
    if not colon:
        shipped = entry_points(group=ENTRY_POINTS)
        if task not in shipped.names:
            hint = f"Write {task}:ClassName." if task.endswith(".py") else nearest(task, shipped.names)
            raise SettingError("task", f'"{task}" is not file.py:Class, module:Class or a shipped name. {hint}')
        module, qualname = shipped[task].module, shipped[task].attr
    if module.endswith(".py"):
        path = Path(os.path.normpath(folder / os.path.expanduser(module)))
        return TaskRef(path.name, qualname, str(path.parent), home, args)
    return TaskRef(module, qualname, str(folder), home, args)


def _refer_to_object(task: type | FunctionType, args: dict[str, Any], home: str) -> TaskRef:
    module = sys.modules.get(task.__module__)
    file = getattr(module, "__file__", None)
    parts = task.__module__.split(".")
    if file and task.__module__ != "__main__" and "<" not in task.__qualname__:
        path = Path(file).absolute()
        path = path.parent if path.stem == "__init__" else path.with_suffix("")
        if task.__module__.startswith("latebloom."):
            return TaskRef(task.__module__, task.__qualname__, home, home, args)
        if list(path.parts[-len(parts) :]) == parts:
            return TaskRef(task.__module__, task.__qualname__, str(path.parents[len(parts) - 1]), home, args)
        return TaskRef(Path(file).name, task.__qualname__, str(Path(file).absolute().parent), home, args)
    from ray import cloudpickle

    try:
        pickled = cloudpickle.dumps(task)
    except (pickle.PicklingError, TypeError) as error:
        raise SettingError(
            "task",
            f"{task.__qualname__} uses something that cannot be sent to a worker ({error}). Put it in a file "
            "of its own, and import it from there.",
        ) from None
    return TaskRef(task.__module__, task.__qualname__, home, home, args, pickled)
