"""The import paths of commit 2573fcb, which users' pickles embed: exported models, and Tuners to restore."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old module to new. These held a public name, or one that an instance of a public class refers to.
MOVED_MODULES = {
    "latebloom.analysis.confirmation": "latebloom.results.confirmation",
    "latebloom.analysis.scaling_law": "latebloom.scaling.law",
    "latebloom.checked": "latebloom.config.validation",
    "latebloom.cluster.callback": "latebloom.integrations.tune.mlflow_callback",
    "latebloom.cluster.trainable": "latebloom.integrations.tune.trainable",
    "latebloom.conduct.result": "latebloom.results.result",
    "latebloom.conduct.search": "latebloom.api",
    "latebloom.loop.batches": "latebloom.training.data.loader",
    "latebloom.loop.callbacks": "latebloom.training.callbacks.base",
    "latebloom.loop.csv_log": "latebloom.training.callbacks.csv_log",
    "latebloom.loop.evaluation": "latebloom.training.evaluation",
    "latebloom.loop.means": "latebloom.training.means",
    "latebloom.loop.metrics": "latebloom.training.metrics",
    "latebloom.loop.moments": "latebloom.training.events",
    "latebloom.loop.params": "latebloom.config.params",
    "latebloom.loop.progress": "latebloom.training.callbacks.progress",
    "latebloom.loop.settings": "latebloom.config.loop_settings",
    "latebloom.loop.statistics": "latebloom.training.callbacks.statistics",
    "latebloom.loop.task": "latebloom.training.task",
    "latebloom.policy.sampler": "latebloom.samplers.random",
    "latebloom.sweep.document": "latebloom.config.document",
    "latebloom.sweep.schema": "latebloom.config.sweep",
    "latebloom.sweep.space": "latebloom.config.space",
    "latebloom.trial.fit": "latebloom.training.fit",
    "latebloom.trial.reference": "latebloom.worker.task_loading",
}
_OLD_PACKAGES = {name.rpartition(".")[0] for name in MOVED_MODULES} - {"latebloom"}


class _OldPaths:
    """An import finder and loader. An old module looks each name up in its successor, so classes stay identical."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES and name not in _OLD_PACKAGES:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name in _OLD_PACKAGES)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED_MODULES:
            successor = import_module(MOVED_MODULES[module.__name__])
            vars(module)["__getattr__"] = lambda name: getattr(successor, name)


def install() -> None:
    # First, as an updated checkout may still hold an old package's folder, with nothing in it but a cache.
    sys.meta_path.insert(0, _OldPaths())
