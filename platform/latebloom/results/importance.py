"""How much each searched value matters for being among the best trials, by PED-ANOVA.

It uses only which trials are in the top, so a pruned trial's early value or a failure does not distort it. Optuna has
it too, but importing Optuna's loads scikit-learn, which would add over a second to every search.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from latebloom.config.space import Choice, Dimension
from latebloom.storage.state import TrialState

FEWEST = 8
_TOP = 0.25
_CELLS = 50  # into which a range is cut


def position(dimension: Dimension, value: Any) -> float:
    """A choice's index, or the way along a range from 0 to 1."""
    spread = dimension.distribution
    if isinstance(spread, Choice):
        return spread.values.index(value)
    return min(max(spread.unit(value), 0.0), 1.0) if spread.high > spread.low else 0.0


def importances(ranking: Sequence[TrialState], dimensions: Sequence[Dimension]) -> dict[str, float]:
    """Shares that sum to 1, the largest first. Nothing if there are too few trials or values to compare."""
    tried = [trial for trial in ranking if trial.evaluations or trial.status.is_failed]
    if len(tried) < FEWEST or len(dimensions) < 2:
        return {}
    # Ties with the last of the top belong to it, or the order in which they happen to stand would look like an effect.
    count = math.ceil(_TOP * len(tried))
    cutoff = tried[count - 1].best_value
    top = [trial for n, trial in enumerate(tried) if trial.usable and (n < count or trial.best_value == cutoff)]
    found = {}
    for dimension in dimensions:
        best, every = _positions(dimension, top), _positions(dimension, tried)
        if best:
            among_best, among_all = _density(dimension, best), _density(dimension, every)
            divergence = float(among_all @ (among_best / among_all - 1) ** 2)
            # A conditional value counts for as much as the best trials use it.
            found[dimension.key] = (len(best) / len(top)) ** 2 / (len(every) / len(tried)) * divergence
    total = sum(found.values())
    ordered = sorted(found.items(), key=lambda item: -item[1])
    return {key: share / total for key, share in ordered} if total > 1e-12 else {}


def _positions(dimension: Dimension, trials: list[TrialState]) -> list[float]:
    return [position(dimension, trial.point[dimension.key]) for trial in trials if dimension.key in trial.point]


def _density(dimension: Dimension, positions: list[float]) -> np.ndarray:
    """Smoothed by Scott's rule, with one more trial spread evenly so that no cell is empty."""
    if isinstance(dimension.distribution, Choice):
        mass = np.bincount(np.array(positions, int), minlength=dimension.distribution.count).astype(float)
    else:
        cells = np.array(positions) * (_CELLS - 1)
        width = max(1.06 * float(cells.std()) * len(cells) ** -0.2, 1.0)
        kernels = np.exp(-0.5 * ((np.arange(_CELLS) - cells[:, None]) / width) ** 2)
        mass = (kernels / kernels.sum(1, keepdims=True)).sum(0)
    return (mass + 1 / len(mass)) / (len(positions) + 1)
