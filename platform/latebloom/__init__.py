"""Hyperparameter search and scaling for PyTorch, on Ray and MLflow.

Names load on first use, so that importing the package costs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.scaling_law import fit_scaling_law as fit_scaling_law
    from .cluster.callback import MLflowCallback as MLflowCallback
    from .cluster.trainable import trainable as trainable
    from .conduct.result import load as load
    from .conduct.search import search as search
    from .errors import InputError as InputError
    from .loop import metrics as metrics
    from .loop.batches import Streams as Streams
    from .loop.callbacks import Callback as Callback
    from .loop.callbacks import Stop as Stop
    from .loop.csv_log import CsvLog as CsvLog
    from .loop.evaluation import Evaluator as Evaluator
    from .loop.means import Mean as Mean
    from .loop.means import mean as mean
    from .loop.moments import Evaluation as Evaluation
    from .loop.moments import Step as Step
    from .loop.params import Params as Params
    from .loop.progress import Progress as Progress
    from .loop.statistics import Statistics as Statistics
    from .loop.task import Task as Task
    from .sweep.schema import Sweep as Sweep
    from .trial.fit import fit as fit

__version__ = "0.1.0"

_HOMES = {
    "Callback": "loop.callbacks",
    "CsvLog": "loop.csv_log",
    "Evaluation": "loop.moments",
    "Evaluator": "loop.evaluation",
    "InputError": "errors",
    "MLflowCallback": "cluster.callback",
    "Mean": "loop.means",
    "Params": "loop.params",
    "Progress": "loop.progress",
    "Statistics": "loop.statistics",
    "Step": "loop.moments",
    "Stop": "loop.callbacks",
    "Streams": "loop.batches",
    "Sweep": "sweep.schema",
    "Task": "loop.task",
    "fit": "trial.fit",
    "fit_scaling_law": "analysis.scaling_law",
    "load": "conduct.result",
    "mean": "loop.means",
    "search": "conduct.search",
    "trainable": "cluster.trainable",
}
__all__ = [*_HOMES, "metrics"]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module(".loop.metrics", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'latebloom' has no attribute {name!r}")
    globals()[name] = getattr(import_module("." + _HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
