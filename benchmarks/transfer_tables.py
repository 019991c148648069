"""Synthetic searches whose best settings follow a known law, and how well a transfer law recovers it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer_cells import choose_axes, split_cells
from latebloom.scaling.transfer_fit import Fit

# The loss above the optimum's, against the log of a parameter over its best value. Only the parabola and the kinked one
# are among the shapes that the fit can take exactly.
BOWLS = {
    "parabola": lambda x: x**2,
    "kinked": lambda x: x**2 * np.where(x > 0, 2.0, 0.5),
    "exponential": lambda x: 2 * (np.exp(x) - x - 1),
    "pointed": lambda x: np.abs(x) ** 1.4 * np.where(x > 0, 1.5, 0.7),
    "levelling": lambda x: np.where(x > 0, np.minimum(4 * x**2, 15), np.log1p(x**2)),
}


@dataclass(frozen=True)
class Design:
    sizes: int = 3  # each 4 times the last, or twice where there are several ratios
    ratios: int = 2  # of data to size, each 4 times the last
    params: int = 2
    values: int = 7  # of each parameter's grid, which is the same in all cells
    step: float = 2.0
    random: int = 0  # so many random runs a cell over the grid's range, in place of the grid
    bowl: str = "parabola"  # of the first parameter; the others have parabolas
    noise: float = 0.004  # A parameter that is e times off its best costs about 0.05.
    scatter: float = 0.0  # of the log of each cell's optima round the law
    exponent: float = 0.5  # The largest that a true exponent may be.
    cliff: float = np.inf  # Runs diverge where the log of the first parameter is this far above its best.
    stopped: float = 0.0  # the share of each cell's runs, the worst, that have no loss
    reach: float = 8.0  # the target's size over the largest


@dataclass(frozen=True)
class Measured:
    coverage: float  # of the predictions that were given
    width: float  # the median of high / low
    miss: float  # the median factor between prediction and truth
    withheld: float


def make_table(design: Design, seed: int) -> tuple[SearchedRuns, tuple[float, float], np.ndarray]:
    """The runs, a target (size, data), and the best values there."""
    random = np.random.default_rng(seed)
    sizes = 1e6 * (4.0 if design.ratios == 1 else 2.0) ** np.arange(design.sizes)
    cells = np.array([(size, 20 * size * 4.0**ratio) for size in sizes for ratio in range(design.ratios)])
    exponents = design.exponent * random.uniform([-1, 0], [0.3, 0.6], (design.params, 2))
    levels = random.uniform(-7, -3, design.params)
    curvatures = 0.05 * np.exp(random.uniform(-0.7, 0.7, design.params))
    coupling = random.uniform(0, 0.5)

    def optima(place: np.ndarray) -> np.ndarray:
        return levels + exponents @ (np.log(place) - np.log(cells).mean(axis=0))

    grid = np.log(design.step) * (np.arange(design.values) - (design.values - 1) / 2)
    centre = levels + random.uniform(-0.7, 0.7, design.params)
    blocks = []
    for place in cells:
        tried = centre + np.array(list(itertools.product(grid, repeat=design.params)))
        if design.random:
            tried = centre + random.uniform(grid[0], grid[-1], (design.random, design.params))
        offsets = tried - optima(place) - design.scatter * random.standard_normal(design.params)
        if design.params > 1:
            offsets[:, 0] -= coupling * offsets[:, 1]
        excess = curvatures[0] * BOWLS[design.bowl](offsets[:, 0]) + offsets[:, 1:] ** 2 @ curvatures[1:]
        loss = 2 + 30 * place[0] ** -0.25 + excess * np.exp(0.2 * random.standard_normal())
        loss += design.noise * random.standard_normal(len(loss))
        loss = np.where(offsets[:, 0] > design.cliff, random.choice([np.nan, np.inf, 11.0, 1e6], len(loss)), loss)
        loss[np.argsort(loss)[round((1 - design.stopped) * len(loss)) :]] = np.nan
        blocks.append(np.column_stack([np.tile(place, (len(loss), 1)), loss, np.exp(tried)]))
    size, data, loss, *values = np.vstack(blocks).T
    params = {f"p{index}": column for index, column in enumerate(values)}
    target = cells[-1] * design.reach
    runs = SearchedRuns(columns=("size", "data", "loss"), size=size, data=data, loss=loss, params=params)
    return runs, (target[0], target[1]), np.exp(optima(target) + design.scatter * random.standard_normal(design.params))


def measure(design: Design, seeds: Iterable[int]) -> Measured:
    given = []
    asked = 0
    for seed in seeds:
        runs, target, truths = make_table(design, seed)
        axes = choose_axes(runs)
        fit = Fit(runs, axes, split_cells(runs, axes)[0])  # as fit_transfer, less the second fit of its self-check
        for estimate, truth in zip(fit.predict(*target).params.values(), truths, strict=True):
            asked += 1
            if estimate.value is not None:
                given.append((estimate.value, estimate.low, estimate.high, truth))
    if not given:
        return Measured(np.nan, np.nan, np.nan, 1.0)
    value, low, high, truth = np.array(given).T
    return Measured(
        coverage=float(np.mean((low <= truth) & (truth <= high))),
        width=float(np.median(high / low)),
        miss=float(np.exp(np.median(np.abs(np.log(value / truth))))),
        withheld=1 - len(given) / asked,
    )
