"""Fits a Trainer to the workers, the device and the folder of its trial."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from latebloom.errors import InputError
from latebloom.integrations.framework_trial import FrameworkTrial
from latebloom.integrations.lightning.packages import environments_of, package_of

_adapted: set[type] = set()


def adapt_trainers(package: Any, trial_of: Callable[[Any], FrameworkTrial | None]) -> None:
    """Affects the Trainers that are given a callback for which `trial_of` finds a trial.

    It wraps `Trainer.__init__`, as no hook of a callback runs before Lightning has chosen its devices and launched
    processes of its own. Otherwise the user's code would have to name the devices, the strategy and the folder.
    """
    if package.Trainer in _adapted:
        return
    _adapted.add(package.Trainer)
    initialize = package.Trainer.__init__

    @functools.wraps(initialize)
    def initialize_for_trial(trainer: Any, *args: Any, **options: Any) -> None:
        trial = next(filter(None, map(trial_of, _as_list(options.get("callbacks")))), None)
        initialize(trainer, *args, **(_placed(package, options, trial) if trial else options))
        if trial:
            check_ranks(trainer, trial.setup.ranks)

    package.Trainer.__init__ = initialize_for_trial


def check_ranks(trainer: Any, ranks: int) -> None:
    package = package_of(trainer)
    strategy = trainer.strategy
    environment: Any = getattr(strategy, "cluster_environment", None)
    processes = trainer.num_devices * trainer.num_nodes
    if strategy.launcher is not None:
        spawns = not hasattr(strategy.launcher, "cluster_environment")  # Only then can it adopt running processes.
        if spawns or (processes > 1 and not environment.creates_processes_externally):
            raise InputError(
                "the Trainer would launch processes of its own, which a search can neither place nor pause. Leave out "
                f"its devices and strategy, and set resources.workers: {max(processes, ranks)} in the sweep."
            )
    if not isinstance(environment, environments_of(package).TorchElasticEnvironment):
        processes = trainer.world_size
    if processes != ranks:
        outcome = "Each worker would train alone." if processes == 1 else "It would wait for ranks that never come."
        raise InputError(
            f"the Trainer is set up for {processes} process(es), and the trial runs on {ranks}. {outcome} Leave out "
            "its devices and num_nodes, which the callback fills in, or use RayDDPStrategy and RayLightningEnvironment."
        )


def move_checkpoints(trainer: Any, trial: FrameworkTrial) -> None:
    """A ModelCheckpoint's default folder changes with each start, and it then forgets its best model."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, package_of(trainer).callbacks.ModelCheckpoint):
            callback.dirpath = trial.own_folder(callback.dirpath or trial.folder / "checkpoints", "dirpath")


def _placed(package: Any, options: dict[str, Any], trial: FrameworkTrial) -> dict[str, Any]:
    placed = dict(options)
    placed["default_root_dir"] = trial.own_folder(options.get("default_root_dir") or trial.folder, "default_root_dir")
    device = torch.device(trial.setup.device)
    if options.get("accelerator", "auto") == "auto":
        placed["accelerator"] = device.type
    strategy = options.get("strategy", "auto")
    given = [*_as_list(options.get("plugins")), getattr(strategy, "cluster_environment", None)]
    has_environment = any(isinstance(each, environments_of(package).ClusterEnvironment) for each in given)
    if has_environment or options.get("devices", "auto") not in ("auto", -1):
        return placed
    if trial.setup.ranks == 1:
        is_on_gpu = device.type == "cuda" and placed["accelerator"] in ("cuda", "gpu")
        return placed | {"devices": [device.index or 0] if is_on_gpu else 1}
    return placed | {
        "strategy": "ddp" if strategy == "auto" else strategy,
        "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
        "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
    }


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
