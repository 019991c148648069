"""Which sizes, or amounts of data, are so close that they count as one."""

import numpy as np

MIN_LOG_GAP = 0.05
_ROUNDING = 0.02  # in log, as for the cells of a transfer law


def levels(values: np.ndarray, gap: float = MIN_LOG_GAP) -> np.ndarray:
    """Each value's rank among those that differ by enough to tell a slope."""
    steps: list[float] = []
    for value in np.unique(np.log(values)):
        if not steps or value - steps[-1] > gap:
            steps.append(value)
    return np.searchsorted(steps, np.log(values), side="right") - 1


def rows_by_cell(size: np.ndarray, data: np.ndarray) -> list[np.ndarray]:
    """The runs of each size and amount of data, from the smallest up."""
    if not len(size):
        return []
    cells = levels(size, _ROUNDING) * len(size) + levels(data, _ROUNDING)
    order = np.argsort(cells, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(cells[order])) + 1)
