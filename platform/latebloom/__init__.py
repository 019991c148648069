"""Hyperparameter search and scaling for PyTorch, on Ray and MLflow.

Names load on first use, so that importing the package costs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latebloom import _legacy

if TYPE_CHECKING:
    from latebloom.api import search as search
    from latebloom.config.params import Params as Params
    from latebloom.config.sweep import Sweep as Sweep
    from latebloom.errors import InputError as InputError
    from latebloom.errors import Skip as Skip
    from latebloom.integrations.tune.mlflow_callback import MLflowCallback as MLflowCallback
    from latebloom.integrations.tune.trainable import trainable as trainable
    from latebloom.results.result import load as load
    from latebloom.scaling.law import fit_scaling_law as fit_scaling_law
    from latebloom.scaling.transfer_table import fit_transfer_law as fit_transfer_law
    from latebloom.training import metrics as metrics
    from latebloom.training.callbacks.base import Callback as Callback
    from latebloom.training.callbacks.base import Stop as Stop
    from latebloom.training.callbacks.csv_log import CsvLog as CsvLog
    from latebloom.training.callbacks.progress import Progress as Progress
    from latebloom.training.callbacks.statistics import Statistics as Statistics
    from latebloom.training.data.loader import Streams as Streams
    from latebloom.training.evaluation import Evaluator as Evaluator
    from latebloom.training.events import Evaluation as Evaluation
    from latebloom.training.events import Step as Step
    from latebloom.training.fit import fit as fit
    from latebloom.training.means import Mean as Mean
    from latebloom.training.means import mean as mean
    from latebloom.training.task import Task as Task
    from latebloom.worker.own_code.trial import Trial as Trial
    from latebloom.worker.own_code.trial import current_trial as current_trial

__version__ = "0.1.0"

# `lb.search` is the function. Python binds a subpackage to its parent's attribute when it first loads it, so the
# subpackage of that name is loaded here, once, and unbound.
import_module(".search", __name__)
del globals()["search"]

_legacy.install()

_HOMES = {
    "Callback": "training.callbacks.base",
    "CsvLog": "training.callbacks.csv_log",
    "Evaluation": "training.events",
    "Evaluator": "training.evaluation",
    "InputError": "errors",
    "MLflowCallback": "integrations.tune.mlflow_callback",
    "Mean": "training.means",
    "Params": "config.params",
    "Progress": "training.callbacks.progress",
    "Skip": "errors",
    "Statistics": "training.callbacks.statistics",
    "Step": "training.events",
    "Stop": "training.callbacks.base",
    "Streams": "training.data.loader",
    "Sweep": "config.sweep",
    "Task": "training.task",
    "Trial": "worker.own_code.trial",
    "current_trial": "worker.own_code.trial",
    "fit": "training.fit",
    "fit_scaling_law": "scaling.law",
    "fit_transfer_law": "scaling.transfer_table",
    "load": "results.result",
    "mean": "training.means",
    "search": "api",
    "trainable": "integrations.tune.trainable",
}
__all__ = [*_HOMES, "metrics"]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module(".training.metrics", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'latebloom' has no attribute {name!r}")
    globals()[name] = getattr(import_module("." + _HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
