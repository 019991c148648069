"""A line through one parameter's optima against log size and log data, averaged over what is not known of it."""

import itertools
import math

import numpy as np

from latebloom.scaling.transfer_optima import Optima

# An exponent is nearly nothing, modest or large: the standard deviation of each, and its prior probability.
_EXPONENTS = ((0.02, 0.35), (0.3, 0.45), (0.9, 0.2))
_SCATTERS = np.geomspace(0.01, 1.5, 14)  # of the true optima round the line
_USUAL_SCATTER = 0.08
# Cells of one size have one model, whose depth and shape move their optima alike: this share of the scatter's variance.
_SHARES_OF_SIZE = (0.1, 0.6, 0.9)
_SHARED_BIAS = 0.5  # An error in the bowls' shape moves all optima alike, by this share of one's standard error.

_erfc = np.frompyfunc(math.erfc, 1, 1)


class Trend:
    """A mixture of normal posteriors of (level at `origin`, exponent of size, exponent of data)."""

    def __init__(self, places: np.ndarray, optima: Optima, index: int) -> None:
        """`places` are rows (log size, log data), and `index` picks the parameter."""
        quantiles, spread = optima.quantiles[:, index], optima.spread[:, index]
        is_bound = optima.is_bound[:, index]
        is_measured = np.isfinite(spread) & ~is_bound
        self.origin = places[is_measured].mean(axis=0)
        design = np.column_stack([np.ones(len(places)), places - self.origin])
        rows, middle = design[is_measured], quantiles[is_measured, 2]
        level = float(middle.mean())

        share = optima.common_share[index]
        errors = np.diag((1 - share) * spread[is_measured] ** 2)
        is_same_size = rows[:, [1]] == rows[:, 1]
        columns = np.column_stack([rows, middle - level])
        grams, volumes, scatters = [], [], []
        for scatter, of_size in itertools.product(_SCATTERS, _SHARES_OF_SIZE):
            covariance = errors + scatter**2 * (of_size * is_same_size + (1 - of_size) * np.eye(len(rows)))
            grams.append(columns.T @ np.linalg.solve(covariance, columns))
            volumes.append(np.linalg.slogdet(covariance)[1])
            scatters.append(scatter)

        # The components: each kind of scatter, under each pair of priors on the exponents.
        pairs = np.array(list(itertools.product(_EXPONENTS, repeat=2))).repeat(len(scatters), axis=0)
        gram, volume, self._scatter = (
            np.concatenate([each] * len(_EXPONENTS) ** 2) for each in (grams, volumes, scatters)
        )
        prior = np.column_stack([np.full(len(pairs), 10.0), pairs[:, :, 0]]) ** 2
        precision = gram[:, :3, :3] + np.eye(3) / prior[:, None, :]
        pull = gram[:, :3, 3]
        self._covariance = np.linalg.inv(precision)
        self._mean = np.einsum("kij,kj->ki", self._covariance, pull)
        misfit = gram[:, 3, 3] - (pull * self._mean).sum(axis=1)
        volume += np.linalg.slogdet(precision)[1] + np.log(prior).sum(axis=1)
        scores = np.log(pairs[:, :, 1]).sum(axis=1) - 0.5 * np.log(self._scatter / _USUAL_SCATTER) ** 2
        scores -= 0.5 * (misfit + volume)
        self._mean[:, 0] += level

        for row, side, each in zip(design[is_bound], optima.edge[is_bound, index], quantiles[is_bound], strict=True):
            far, near = each[:2] if side > 0 else each[:2:-1]
            scores += self._apply_bound(side * row, side * near, abs(near - far))
        self._covariance[:, 0, 0] += (share + _SHARED_BIAS**2) * np.median(spread[is_measured]) ** 2
        weights = np.exp(scores - scores.max())
        self._weights = weights / weights.sum()

    def at(self, place: np.ndarray) -> np.ndarray:
        """The optimum of a new cell, as (value, low, high)."""
        return self.combine(np.array([1.0, *(place - self.origin)]), self._scatter**2)

    def combine(self, row: np.ndarray, added_variance: np.ndarray | float = 0.0) -> np.ndarray:
        """The median and the 95% interval of a weighted sum of the three coefficients."""
        is_used = self._weights > 1e-5
        weights = self._weights[is_used] / self._weights[is_used].sum()
        means = (self._mean @ row)[is_used]
        spreads = np.sqrt(self._covariance @ row @ row + added_variance + 1e-18)[is_used]
        low, high = np.full(3, (means - 4 * spreads).min()), np.full(3, (means + 4 * spreads).max())
        for _ in range(26):
            middle = (low + high) / 2
            is_below = _normal_below((middle[:, None] - means) / spreads) @ weights < (0.5, 0.025, 0.975)
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return (low + high) / 2

    def _apply_bound(self, row: np.ndarray, bound: float, softness: float) -> np.ndarray:
        """Condition on `row @ coefficients > bound` by matching moments, and return the log of its probability."""
        direction = self._covariance @ row
        spread = np.sqrt(direction @ row + self._scatter**2 + softness**2)
        margin = np.maximum((self._mean @ row - bound) / spread, -30)
        probability = _normal_below(margin)
        hazard = np.exp(-0.5 * margin**2) / math.sqrt(2 * math.pi) / probability
        self._mean += direction * (hazard / spread)[:, None]
        shrinkage = hazard * (hazard + margin) / spread**2
        self._covariance -= direction[:, :, None] * direction[:, None, :] * shrinkage[:, None, None]
        return np.log(probability)


def _normal_below(z: np.ndarray) -> np.ndarray:
    return 0.5 * _erfc(-z / math.sqrt(2)).astype(float)
