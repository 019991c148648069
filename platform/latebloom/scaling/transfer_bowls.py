"""A Bayesian fit of a lopsided bowl to each cell's losses, in which the cells share most of their shape.

A bowl is linear in its coefficients: a level, a slope for each parameter, and then its shape, which is four bends for
each parameter and a term for each pair. So all is in closed form but the noise, which is summed over a grid.
"""

import itertools
from dataclasses import dataclass

import numpy as np

BENDS = 4
_BEND_SPREADS = np.array([1.0, 0.85, 0.5, 0.5])  # the prior of each, as a share of the curvature
_NOISES = np.geomspace(0.002, 2.0, 13)  # as a share of the usual excess over a cell's best
_MISFITS = np.array([0.01, 0.04, 0.12, 0.3])  # as a share of a run's height
_PLATEAUS = (0.0, 1.0)  # whether runs where the loss has levelled off are left to lie far below the bowl
_USUAL_VARIATION = 0.35  # of a cell's shape from the shared one, as a share of the latter's prior
_OTHER_VARIATIONS = (0.1, 1.2)


@dataclass(frozen=True, kw_only=True)
class Points:
    """The finished runs of one cell."""

    offsets: np.ndarray  # (runs, parameters), from the centre of the bowl
    excess: np.ndarray
    height: np.ndarray  # The bowl may miss a run by a share of this.
    repeats: np.ndarray
    scatter: np.ndarray
    doubt: np.ndarray  # a factor on the variance of a run that lies far off the bowl
    span: np.ndarray  # of each parameter


def bends(offsets: np.ndarray) -> np.ndarray:
    """The curvature, its difference between the sides, and how each side departs from a parabola further out."""
    square = offsets**2
    tail = square - 2 * (np.sqrt(1 + square) - 1)
    return np.stack([square, offsets * np.abs(offsets), tail * (offsets < 0), tail * (offsets > 0)], axis=-1)


def terms(offsets: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(offsets.shape[1], 1)
    shape = bends(offsets).reshape(len(offsets), -1)
    return np.column_stack([np.ones(len(offsets)), offsets, shape, offsets[:, first] * offsets[:, second]])


def split_terms(coefficients: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of coefficients as slopes (rows, count), bends (rows, count, BENDS) and pairs (rows, count, count)."""
    slopes, shape, upper = np.split(coefficients[:, 1:], [count, count * (1 + BENDS)], axis=1)
    pairs = np.zeros((len(coefficients), count, count))
    first, second = np.triu_indices(count, 1)
    pairs[:, first, second] = pairs[:, second, first] = upper
    return slopes, shape.reshape(-1, count, BENDS), pairs


class Bowls:
    """The posterior. `guess` is the prior's mean of each parameter's curvature, and `curvature` its scale."""

    def __init__(self, cells: list[Points], guess: np.ndarray, curvature: np.ndarray) -> None:
        self.cells = cells
        self._count = len(guess)
        self._curvature = curvature
        self._terms = [terms(cell.offsets) for cell in cells]
        first, second = np.triu_indices(self._count, 1)
        flat = np.zeros(1 + self._count)
        pairs = 0.7 * np.sqrt(curvature[first] * curvature[second])
        self._spread = np.concatenate([flat, np.outer(curvature, _BEND_SPREADS).ravel(), pairs])
        self._mean = np.concatenate([flat, np.outer(guess, np.eye(BENDS)[0]).ravel(), 0 * pairs])
        grid = np.array(list(itertools.product(_NOISES, _MISFITS, _PLATEAUS, [_USUAL_VARIATION])))
        scores = self._scores(grid)
        is_plausible = scores > scores.max() - 15
        self._noises, self._evidence = grid[is_plausible], np.logaddexp.reduce(scores)
        others = np.array([[*row[:3], variation] for row in self._noises for variation in _OTHER_VARIATIONS])
        self._grid = np.vstack([self._noises, others])
        scores = np.concatenate([scores[is_plausible], self._scores(others)])
        weights = np.exp(scores - scores.max())
        self._weights = weights / weights.sum()
        self._likeliest = self._grid[[np.argmax(scores)]]

    def variances(self, cell: Points) -> np.ndarray:
        return _variances(cell, self._likeliest)[0] / cell.doubt

    def evidence_of_effect(self, index: int) -> float:
        """The log of the odds that the parameter matters, against that it does not."""
        probe = np.ones((2, self._count))
        probe[:, index] = 0
        probe[1] *= -1
        others = np.abs(terms(probe)).sum(axis=0) > 0
        return float(self._evidence - np.logaddexp.reduce(self._scores(self._noises, others)))

    def draw(self, count: int) -> np.ndarray:
        """Coefficients (cells, count, terms). In a draw all cells share a shape, and so its error."""
        random = np.random.default_rng(0)
        chosen = np.searchsorted(np.cumsum(self._weights), (np.arange(count // 2) + 0.5) / (count // 2))
        used, which = np.unique(chosen, return_inverse=True)
        which = np.repeat(which, 2)
        _, shared_mean, shared_precision = self._solve(self._grid[used])

        def deviations(precision: np.ndarray) -> np.ndarray:
            normal = np.repeat(random.standard_normal((count // 2, len(self._mean))), 2, axis=0)
            normal[1::2] *= -1
            return _apply(np.linalg.inv(np.linalg.cholesky(precision)).mT[which], normal)

        shared = self._mean + self._spread * (shared_mean[which] + deviations(shared_precision))
        drawn = []
        for cell, design in zip(self.cells, self._terms, strict=True):
            own = self._own_spread(cell, self._grid[used])
            weighted = design.T / _variances(cell, self._grid[used])[:, None, :]
            gram = weighted @ design
            precision = own[:, :, None] * gram * own[:, None, :] + np.eye(len(self._mean))
            pull = own[which] * ((weighted @ cell.excess)[which] - _apply(gram[which], shared))
            drawn.append(shared + own[which] * (_apply(np.linalg.inv(precision)[which], pull) + deviations(precision)))
        return np.array(drawn)

    def _scores(self, grid: np.ndarray, kept: np.ndarray | float = 1.0) -> np.ndarray:
        # Where too few runs tell noise from signal, the noise is taken to be about a tenth of it.
        return self._solve(grid, kept)[0] - 0.5 * (np.log(grid[:, 0] / 0.1) / 1.5) ** 2

    def _own_spread(self, cell: Points, grid: np.ndarray) -> np.ndarray:
        spread = np.outer(grid[:, 3], self._spread)
        spread[:, 0] = 10
        spread[:, 1 : 1 + self._count] = 1.5 * self._curvature * cell.span
        return spread

    def _solve(self, grid: np.ndarray, kept: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of the grid: the log evidence, and the mean and precision of the standardised shared shape."""
        identity = np.eye(len(self._mean))
        total = np.zeros((len(grid), len(identity) + 1, len(identity) + 1))
        evidence = np.zeros(len(grid))
        for cell, full in zip(self.cells, self._terms, strict=True):
            design = full * kept
            variances = _variances(cell, grid)
            columns = np.column_stack([design, cell.excess - design @ self._mean])
            gram = (columns.T / variances[:, None, :]) @ columns
            own = self._own_spread(cell, grid)
            coupling = own[:, :, None] * gram[:, :-1]
            precision = coupling[:, :, :-1] * own[:, None, :] + identity
            total += gram - coupling.mT @ np.linalg.solve(precision, coupling)
            evidence -= 0.5 * (np.linalg.slogdet(precision)[1] + np.log(variances).sum(axis=1))
            evidence += _evidence_of_repeats(cell, grid)
        precision = total[:, :-1, :-1] * np.outer(self._spread, self._spread) + identity
        pull = total[:, :-1, -1] * self._spread
        mean = np.linalg.solve(precision, pull[:, :, None])[:, :, 0]
        evidence -= 0.5 * (np.linalg.slogdet(precision)[1] + total[:, -1, -1] - (pull * mean).sum(axis=1))
        return evidence, mean, (precision + precision.mT) / 2


def _variances(cell: Points, grid: np.ndarray) -> np.ndarray:
    noise, misfit, plateau = grid.T[:3, :, None]
    shortfall = np.maximum(cell.height - 2 * cell.excess, 0)
    return (noise**2 / cell.repeats + (misfit * cell.height) ** 2 + plateau * shortfall**2) * cell.doubt


def _evidence_of_repeats(cell: Points, grid: np.ndarray) -> np.ndarray:
    """Under Student's t with 4 degrees of freedom, as one seed of a setting may go astray."""
    is_repeated = (cell.repeats > 1) & (cell.scatter > 0)
    freedom = cell.repeats[is_repeated] - 1
    variances = grid[:, [0]] ** 2 + (grid[:, [1]] * cell.excess[is_repeated]) ** 2
    surprise = (4 + freedom) * np.log1p(cell.scatter[is_repeated] / variances / 4)
    return -0.5 * (freedom * np.log(variances) + surprise).sum(axis=1)


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("kij,kj->ki", matrices, vectors)
