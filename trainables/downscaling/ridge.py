"""Ridge regression, decomposed once for any penalty."""

import torch
from torch import Tensor


class Ridge:
    """Regresses `targets` (n, outputs; NaN where unknown) on `features` (n, inputs), with an intercept."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        x, y = features.double(), targets.double()
        self._x_mean = x.mean(0)
        self._y_mean = y.nanmean(0).nan_to_num()
        u, self._singular, self._directions = torch.linalg.svd(x - self._x_mean, full_matrices=False)
        self._projected = u.T @ (y - self._y_mean).nan_to_num()

    def predict(self, features: Tensor, penalty: float) -> Tensor:
        scores = (features.cpu().double() - self._x_mean) @ self._directions.T
        shrunk = scores * self._singular / (self._singular.square() + penalty)
        return (shrunk @ self._projected + self._y_mean).to(features)


def best_penalty(features: Tensor, targets: Tensor) -> float:
    """Chosen on the last fifth of these samples, since neighbours in time are too alike for leave-one-out."""
    cut = len(features) * 4 // 5
    if not cut:
        return 1.0
    ridge = Ridge(features[:cut], targets[:cut])
    penalties = [10 ** (half / 2) for half in range(-8, 13)]
    return min(penalties, key=lambda p: float((ridge.predict(features[cut:], p) - targets[cut:]).square().nansum()))
