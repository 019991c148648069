"""Minimises the summed Huber loss on log L, for hundreds of starts or resamples at once.

A law is a row (log E, log A, log B, alpha, beta), and runs are rows (size, data, loss).
"""

import itertools

import numpy as np

DELTA = 1e-3
MAX_EXPONENT = 4.0
_MAX_STEPS = 400
_EXPONENTS = (0.05, 0.15, 0.35, 0.8, 1.6)
_SHARES = ((8, 1, 1), (1, 1, 1), (1, 20, 4), (1, 4, 20), (20, 5, 1), (20, 1, 5), (100, 1, 1), (1, 50, 50))
STARTS = len(_EXPONENTS) ** 2 * len(_SHARES)


def predict(laws: np.ndarray, size: np.ndarray | float, data: np.ndarray | float) -> np.ndarray:
    e, a, b, alpha, beta = laws.T
    return np.exp(e) + np.exp(a - alpha * np.log(size)) + np.exp(b - beta * np.log(data))


def objective(law: np.ndarray, runs: np.ndarray) -> float:
    return float(_huber(np.log(predict(law, runs[:, 0], runs[:, 1]) / runs[:, 2])).sum())


def best_law(runs: np.ndarray) -> np.ndarray:
    logs, centre = _centred(runs)
    shares = np.log(np.array(_SHARES) / np.sum(_SHARES, axis=1, keepdims=True))
    starts = np.array([[*s, alpha, beta] for s, alpha, beta in itertools.product(shares, _EXPONENTS, _EXPONENTS)])
    laws, costs = _descend(starts, logs, np.ones((len(starts), len(runs))))
    return _shifted(laws[[costs.argmin()]], centre)[0]


def resampled_laws(runs: np.ndarray, law: np.ndarray, count: int) -> np.ndarray:
    """Refits to runs drawn with replacement.

    Each also starts from a neutral law: a descent that stalls near the full fit would make intervals too narrow.
    """
    logs, centre = _centred(runs)
    drawn = np.random.default_rng(0).multinomial(len(runs), np.full(len(runs), 1 / len(runs)), count).astype(float)
    starts = np.stack([_shifted(law[None], -centre)[0], [*np.log([0.5, 0.25, 0.25]), 0.35, 0.35]])
    near, near_costs = _descend(np.tile(starts[0], (count, 1)), logs, drawn)
    far, far_costs = _descend(np.tile(starts[1], (count, 1)), logs, drawn)
    return _shifted(np.where((near_costs <= far_costs)[:, None], near, far), centre)


def _centred(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In units of the typical run, the starts suit any table, and A does not move with alpha."""
    logs = np.log(runs)
    return (logs - logs.mean(axis=0)).T, logs.mean(axis=0)


def _shifted(laws: np.ndarray, centre: np.ndarray) -> np.ndarray:
    shifted = laws.copy()
    shifted[:, :3] += centre[2]
    shifted[:, 1:3] += laws[:, 3:] * centre[:2]
    return shifted


def _huber(residuals: np.ndarray) -> np.ndarray:
    inner = np.minimum(np.abs(residuals), DELTA)
    return inner * (np.abs(residuals) - inner / 2)


def _linearised(laws: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Residuals (laws, runs) and their Jacobian (laws, 5, runs)."""
    jacobian = np.empty((len(laws), 5, logs.shape[1]))
    jacobian[:, 0] = np.exp(laws[:, :1])
    jacobian[:, 1:3] = np.exp(laws[:, 1:3, None] - laws[:, 3:, None] * logs[:2])
    total = jacobian[:, :3].sum(axis=1)
    jacobian[:, :3] /= total[:, None]
    jacobian[:, 3:] = -jacobian[:, 1:3] * logs[:2]
    return np.log(total) - logs[2], jacobian


def _descend(starts: np.ndarray, logs: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Levenberg-Marquardt. `counts` (starts, runs) is how often each run enters each start's objective."""
    low = np.array([-30, -60, -60, 0, 0])
    high = np.array([30, 30, 30, MAX_EXPONENT, MAX_EXPONENT])
    laws = starts.copy()
    active = np.arange(len(starts))
    dampings = np.ones(len(starts))
    residuals, jacobians = _linearised(laws, logs)
    costs = (counts * _huber(residuals)).sum(axis=1)
    for _ in range(_MAX_STEPS):
        law = laws[active]
        count = counts[active]
        damping = dampings[active, None]
        residual = residuals[active]
        jacobian = jacobians[active]
        gradient = (jacobian @ (count * residual.clip(-DELTA, DELTA))[..., None])[..., 0]
        # Beyond delta the loss has no curvature. Damping lends it that of reweighted least squares, which is safe
        # but slow, and takes it back as steps succeed.
        far = np.abs(residual).clip(min=DELTA)
        curvature = count * np.where(far > DELTA, damping * DELTA / far, damping.clip(min=1))
        free = ~(((law <= low) & (gradient > 0)) | ((law >= high) & (gradient < 0)))
        hessian = (jacobian * curvature[:, None]) @ jacobian.mT * free[:, None] * free[:, :, None]
        ridge = 1e-5 * damping + 1e-13 * np.trace(hessian, axis1=1, axis2=2)[:, None]
        step = np.linalg.solve(hessian + ridge[..., None] * np.eye(5), (gradient * free)[..., None])[..., 0]
        tried = (law - step / np.abs(step).max(axis=1, keepdims=True).clip(min=1)).clip(low, high)
        residual, jacobian = _linearised(tried, logs)
        cost = (count * _huber(residual)).sum(axis=1)
        gain = costs[active] - cost
        better = gain > 0
        moved = active[better]
        laws[moved] = tried[better]
        costs[moved] = cost[better]
        residuals[moved] = residual[better]
        jacobians[moved] = jacobian[better]
        dampings[active] = (dampings[active] * np.where(better, 0.4, 4)).clip(min=1e-9)
        active = active[np.abs(gain) > 1e-10 * cost + 1e-22]
        if not len(active):
            break
    return laws, costs
