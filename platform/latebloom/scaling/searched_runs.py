"""The runs of searches at several sizes, from which the best settings for another size are predicted."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, kw_only=True)
class SearchedRuns:
    """The arrays have an entry for each run. Runs of one size and one amount of data make a cell, and compete."""

    columns: tuple[str, str, str]  # the names of size, data and loss
    size: np.ndarray  # above 0
    data: np.ndarray  # above 0
    loss: np.ndarray  # of any sign; NaN for a run that diverged, or was stopped early for being behind
    params: dict[str, np.ndarray]  # finite
    linear: frozenset[str] = frozenset()  # the parameters that are not on a log scale; the others are above 0
    is_maximised: bool = False  # Then `loss` is a metric of which more is better.
    notes: list[str] = field(default_factory=list)  # warnings from reading them
