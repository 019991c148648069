"""Lightning comes as two packages with the same contents, and a class of one is foreign to the other."""

import sys
from importlib import import_module
from typing import Any

import lightning.pytorch


def imported_packages() -> list[Any]:
    older = sys.modules.get("pytorch_lightning")
    return [lightning.pytorch, older] if older else [lightning.pytorch]


def package_of(trainer: Any) -> Any:
    return next(package for package in imported_packages() if isinstance(trainer, package.Trainer))


def environments_of(package: Any) -> Any:
    return import_module(f"{package.__name__}.plugins.environments")
