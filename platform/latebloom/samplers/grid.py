"""Every combination of a space's listed values."""

import itertools
import math
from collections.abc import Sequence

from latebloom.config.space import Dimension, Point


def grid_size(dimensions: Sequence[Dimension]) -> int:
    """An upper bound on the number of cells, exact without conditions."""
    return math.prod(dimension.distribution.count or 1 for dimension in dimensions)


def grid_cells(dimensions: Sequence[Dimension]) -> list[Point]:
    """Every combination once, the last dimension fastest. One that a cell switches off does not multiply it."""
    keys = {dimension.key for dimension in dimensions}
    cells = []
    for indices in itertools.product(*(range(dimension.distribution.count or 1) for dimension in dimensions)):
        cell: Point = {}
        for dimension, index in zip(dimensions, indices, strict=True):
            conditions = {key: allowed for key, allowed in dimension.when.items() if key in keys}
            if all(key in cell and cell[key] in allowed for key, allowed in conditions.items()):
                cell[dimension.key] = dimension.distribution.nth(index)
            elif index:
                break
        else:
            cells.append(cell)
    return cells
