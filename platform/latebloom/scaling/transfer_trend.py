"""A line through one parameter's optima against log size and log data, averaged over what is not known of it."""

import itertools
import math

import numpy as np

from latebloom.scaling.transfer_optima import Optima

# An exponent is nearly nothing, modest or large: the standard deviation of each, and its prior probability.
_EXPONENTS = ((0.02, 0.4), (0.3, 0.4), (0.9, 0.2))
# The true optima scatter round the line, each cell on its own and the cells of a size together, since those have one
# model, with its own depth and shape. The first standard deviation and their ratio have log-normal priors.
_SCATTERS = np.geomspace(0.004, 1.0, 14)
_RATIOS = (0.4, 1.0, 2.0, 4.0)
_PRIOR_MEDIANS = np.array([0.04, 1.6])
_PRIOR_SPREADS = np.array([1.0, 0.7])
_SHARED_BIAS = 0.5  # An error in the bowls' shape moves all optima alike, by this share of one's standard error.

_erfc = np.frompyfunc(math.erfc, 1, 1)


class Trend:
    """A mixture of normal posteriors of (level at `origin`, exponent of size, exponent of data)."""

    def __init__(self, places: np.ndarray, optima: Optima, index: int) -> None:
        """`places` are rows (log size, log data), and `index` picks the parameter."""
        quantiles, spread = optima.quantiles[:, index], optima.spread[:, index]
        is_bound, is_measured = optima.is_bound[:, index], optima.is_measured[:, index]
        self.origin = places[is_measured].mean(axis=0)
        design = np.column_stack([np.ones(len(places)), places - self.origin])
        middle = quantiles[is_measured, 2]
        share = optima.common_share[index]

        errors = (1 - share) * spread[is_measured] ** 2
        scores, self._mean, self._covariance, self._scatter = _regress(design[is_measured], middle, errors)
        for row, side, each in zip(design[is_bound], optima.edge[is_bound, index], quantiles[is_bound], strict=True):
            far, near = each[:2] if side > 0 else each[:2:-1]
            scores += self._apply_bound(side * row, side * near, abs(near - far))
        self._covariance[:, 0, 0] += (share + _SHARED_BIAS**2) * np.median(spread[is_measured]) ** 2

        weights = np.exp(scores - scores.max())
        is_used = weights > 1e-5 * weights.sum()
        self._weights = weights[is_used] / weights[is_used].sum()
        self._mean, self._covariance = self._mean[is_used], self._covariance[is_used]
        self._scatter = self._scatter[is_used]

    def at(self, place: np.ndarray) -> np.ndarray:
        """The optimum of a new cell, as (value, low, high)."""
        return self.combine(np.array([1.0, *(place - self.origin)]), self._scatter**2)

    def combine(self, row: np.ndarray, added_variance: np.ndarray | float = 0.0) -> np.ndarray:
        """The mean and the 95% interval of a weighted sum of the three coefficients."""
        means = self._mean @ row
        spreads = np.sqrt(self._covariance @ row @ row + added_variance)
        low, high = np.full(2, (means - 2 * spreads).min()), np.full(2, (means + 2 * spreads).max())
        for _ in range(18):
            middle = (low + high) / 2
            is_below = _normal_below((middle[:, None] - means) / spreads) @ self._weights < (0.025, 0.975)
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        mean = self._weights @ means
        return np.array([mean, min(low[0], mean), max(high[1], mean)])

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


def _regress(design: np.ndarray, optima: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each pair of scatters under each pair of priors: the log weight, mean, covariance and whole scatter."""
    columns = np.column_stack([design, optima - optima.mean()])
    is_same_size = design[:, [1]] == design[:, 1]
    pairs = np.array(list(itertools.product(_SCATTERS, _RATIOS)))
    scatters = pairs[:, 0] * np.hypot(1, pairs[:, 1])
    grams, scores = [], []
    for scatter, ratio in pairs:
        covariance = np.diag(errors + scatter**2) + (ratio * scatter) ** 2 * is_same_size
        grams.append(columns.T @ np.linalg.solve(covariance, columns))
        surprise = ((np.log((scatter, ratio) / _PRIOR_MEDIANS) / _PRIOR_SPREADS) ** 2).sum()
        scores.append(-0.5 * (np.linalg.slogdet(covariance)[1] + surprise))

    priors = np.array(list(itertools.product(_EXPONENTS, repeat=2)))
    which_prior, which_scatter = np.indices((len(priors), len(scatters))).reshape(2, -1)
    gram, priors = np.array(grams)[which_scatter], priors[which_prior]
    variances = np.column_stack([np.full(len(priors), 10.0), priors[:, :, 0]]) ** 2
    covariance = np.linalg.inv(gram[:, :3, :3] + np.eye(3) / variances[:, None, :])
    mean = np.einsum("kij,kj->ki", covariance, gram[:, :3, 3])
    misfit = gram[:, 3, 3] - (gram[:, :3, 3] * mean).sum(axis=1)
    volume = np.log(variances).sum(axis=1) - np.linalg.slogdet(covariance)[1]
    score = np.array(scores)[which_scatter] + np.log(priors[:, :, 1]).sum(axis=1) - 0.5 * (misfit + volume)
    mean[:, 0] += optima.mean()
    return score, mean, covariance, scatters[which_scatter]


def _normal_below(z: np.ndarray) -> np.ndarray:
    return 0.5 * _erfc(-z / math.sqrt(2)).astype(float)
