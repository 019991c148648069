"""Copied into a logged model that takes or gives more than one tensor, for `mlflow.pyfunc`. Imports no latebloom."""

from collections.abc import Callable, Mapping
from typing import Any

import mlflow.pytorch
import numpy as np
import torch


def _each(change: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: _each(change, kind, value) for key, value in tree.items()}
    return [_each(change, kind, value) for value in tree] if isinstance(tree, list | tuple) else tree


class _Predictor:
    def __init__(self, model: Any, device: Any) -> None:
        self._model = model
        self._device = device

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, data: Any, params: Any = None) -> Any:
        """An array is the one argument, a list holds several, and a dict holds them by name."""
        given = _each(lambda array: torch.tensor(array, device=self._device), np.ndarray, data)
        if isinstance(given, dict) and isinstance(self._model, torch.fx.GraphModule):
            given = list(given.values())  # It was traced with positional arguments, in the signature's order.
        with torch.no_grad():
            if isinstance(given, dict):
                output = self._model(**given)
            elif isinstance(given, list):
                output = self._model(*given)
            else:
                output = self._model(given)
        return _each(lambda tensor: tensor.cpu().numpy(), torch.Tensor, output)


def _load_pyfunc(path: str, model_config: Any = None) -> _Predictor:
    loaded = mlflow.pytorch._load_pyfunc(path, model_config)
    return _Predictor(loaded.get_raw_model(), loaded.device)
