"""Leads a task's own MLflow calls into a `TaskLog`, without importing MLflow unless the task does.

`mlflow.log_param` and its kin ask `start_run` for a run, and pass its id to an `MlflowClient`. So `start_run` gives out
a stand-in, and the client's methods recognise its id. Every other use of MLflow, such as loading a registered model,
works as usual, and so does all of it outside `capture_mlflow`.
"""

import functools
import inspect
import posixpath
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from latebloom.worker.import_hooks import after_import
from latebloom.worker.task_log import TaskLog

_STAND_IN = "latebloom"  # begins the id of a stand-in run or experiment
_logs: list[TaskLog] = []  # The last one takes the calls.
_run_ids: WeakKeyDictionary[TaskLog, str] = WeakKeyDictionary()
_redirected: WeakSet[ModuleType] = WeakSet()


@contextmanager
def capture_mlflow(log: TaskLog | None = None) -> Iterator[None]:
    """Inside, the calls of every thread go to `log`, or without one are discarded."""
    log = log or TaskLog()
    stop_watching = after_import("mlflow", _redirect)
    _logs.append(log)
    try:
        yield
    finally:
        _logs.remove(log)
        stop_watching()


def capture_mlflow_for_good(log: TaskLog) -> None:
    after_import("mlflow", _redirect)
    _logs.append(log)


class _Functions:
    """In place of the functions of the same names in `mlflow`."""

    def __init__(self, mlflow: Any, log: TaskLog) -> None:
        self._mlflow = mlflow
        self._log = log

    def active_run(self) -> Any:
        entities = self._mlflow.entities
        info = entities.RunInfo(
            run_id=_run_ids.setdefault(self._log, _STAND_IN + uuid.uuid4().hex[len(_STAND_IN) :]),
            experiment_id=_STAND_IN,
            user_id="",
            status="RUNNING",
            start_time=0,
            end_time=None,
            lifecycle_stage="active",
            artifact_uri=self.get_artifact_uri(),
        )
        return self._mlflow.ActiveRun(entities.Run(info, entities.RunData()))

    def start_run(self, *_: Any, tags: dict[str, Any] | None = None, **__: Any) -> Any:
        for name, value in (tags or {}).items():
            self._log.add_tag(name, value)
        return self.active_run()

    def end_run(self, *_: Any, **__: Any) -> None:
        """The run ends with its trial."""

    def flush_async_logging(self) -> None:
        """No call is left pending."""

    def get_artifact_uri(self, artifact_path: str | None = None) -> str:
        return posixpath.join(str(self._log.files or ""), artifact_path or "").rstrip("/")

    def set_experiment(self, experiment_name: str | None = None, *_: Any, **__: Any) -> Any:
        return self._mlflow.entities.Experiment(_STAND_IN, experiment_name or _STAND_IN, "", "active")

    def create_experiment(self, *_: Any, **__: Any) -> str:
        return _STAND_IN

    def set_experiment_tag(self, *_: Any, **__: Any) -> None:
        self._log.drop("the task's tags for the experiment", "Use mlflow.set_tag.")

    set_experiment_tags = set_experiment_tag


class _ClientMethods:
    """In place of the methods of the same names in `MlflowClient`, when they are given a stand-in's id."""

    def __init__(self, mlflow: Any, log: TaskLog) -> None:
        self._mlflow = mlflow
        self._log = log

    def get_run(self) -> Any:
        return self._mlflow.active_run()

    def set_terminated(self, **_: Any) -> None:
        """The run ends with its trial."""

    def log_param(self, key: str, value: Any, **_: Any) -> Any:
        self._log.add_param(key, value)
        return value

    def set_tag(self, key: str, value: Any, **_: Any) -> None:
        self._log.add_tag(key, value)

    def log_metric(self, key: str, value: Any, step: int | None = None, **_: Any) -> None:
        number = value.item() if hasattr(value, "item") else value
        self._log.add_metric(key, float(number), int(step or 0))

    def log_batch(
        self, metrics: Sequence[Any] = (), params: Sequence[Any] = (), tags: Sequence[Any] = (), **_: Any
    ) -> None:
        for metric in metrics:
            self.log_metric(metric.key, metric.value, metric.step)
        for param in params:
            self.log_param(param.key, param.value)
        for tag in tags:
            self.set_tag(tag.key, tag.value)

    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        path = Path(local_path)
        name = posixpath.join(artifact_path or "", path.name)
        if path.is_dir():
            self.log_artifacts(local_path, name)
        else:
            self._log.add_file(path, name)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        for path in sorted(Path(local_dir).rglob("*")):
            if path.is_file():
                self._log.add_file(path, posixpath.join(artifact_path or "", path.relative_to(local_dir).as_posix()))

    def log_table(self, **_: Any) -> None:
        self._log.drop("the task's mlflow.log_table", "Use mlflow.log_dict or log_artifact.")

    def log_inputs(self, **_: Any) -> None:
        self._log.drop("the task's mlflow.log_input", "Use mlflow.log_param.")

    def delete_tag(self, **_: Any) -> None:
        self._log.drop("the task's mlflow.delete_tag", "Give the tag another value.")


def _redirect(mlflow: Any) -> None:
    if mlflow in _redirected:
        return
    _redirected.add(mlflow)
    for name in _public_names(_Functions):
        function = _redirected_function(mlflow, name)
        setattr(sys.modules[function.__module__], name, function)  # where MLflow's other functions look for it
        setattr(mlflow, name, function)
    client = mlflow.MlflowClient
    for name in _public_names(_ClientMethods):
        setattr(client, name, _redirected_method(mlflow, name))
    _connect_on_first_use(client)
    _log_images_at_once(client)
    _drop_models(mlflow.models.Model)


def _public_names(cls: type) -> list[str]:
    return [name for name in vars(cls) if not name.startswith("_")]


def _is_captured(run_id: object) -> bool:
    return bool(_logs) and str(run_id).startswith(_STAND_IN)


def _redirected_function(mlflow: Any, name: str) -> Callable[..., Any]:
    original = getattr(mlflow, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        chosen = getattr(_Functions(mlflow, _logs[-1]), name) if _logs else original
        return chosen(*args, **kwargs)

    return function


def _redirected_method(mlflow: Any, name: str) -> Callable[..., Any]:
    original = getattr(mlflow.MlflowClient, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(client: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        if not _is_captured(run_id):
            return original(client, run_id, *args, **kwargs)
        given = signature.bind(client, run_id, *args, **kwargs).arguments
        del given["self"], given["run_id"]
        return getattr(_ClientMethods(mlflow, _logs[-1]), name)(**given)

    return method


def _connect_on_first_use(client_class: Any) -> None:
    """Merely building a client would create mlflow.db in the working directory."""
    original = client_class.__init__

    @functools.wraps(original)
    def initialize(client: Any, *args: Any, **kwargs: Any) -> None:
        if _logs:
            client._postponed_arguments = (args, kwargs)
        else:
            original(client, *args, **kwargs)

    def find_missing(client: Any, name: str) -> Any:
        if postponed := vars(client).pop("_postponed_arguments", None):
            args, kwargs = postponed
            original(client, *args, **kwargs)
        return object.__getattribute__(client, name)

    client_class.__init__ = initialize
    client_class.__getattr__ = find_missing


def _log_images_at_once(client_class: Any) -> None:
    """Otherwise MLflow would hand an image to a thread, which passes by `log_artifact`."""
    original = client_class.log_image
    signature = inspect.signature(original)

    @functools.wraps(original)
    def log_image(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if _is_captured(given["run_id"]):
            given["synchronous"] = True
        return original(**given)

    client_class.log_image = log_image


def _drop_models(model_class: Any) -> None:
    """Every flavor's `log_model` ends in `Model.log`."""
    original = model_class.log.__func__

    @functools.wraps(original)
    def log(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not _logs:
            return original(cls, *args, **kwargs)
        _logs[-1].drop("the task's log_model", "Remove the call: the winner's model is exported without it.")
        return cls().get_model_info()

    model_class.log = classmethod(log)
