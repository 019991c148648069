"""Every combination of a space's listed values."""

from collections.abc import Iterator, Sequence
from typing import Any

from latebloom.config.space import Dimension, Point

_UNSET = object()


def is_finite(dimensions: Sequence[Dimension]) -> bool:
    return all(dimension.distribution.count is not None for dimension in dimensions)


def grid_cells(dimensions: Sequence[Dimension], fixed: Point | None = None) -> Iterator[Point]:
    """Every combination with the `fixed` values, the last dimension fastest. Continuous ranges are left out.

    A dimension that a cell switches off does not multiply it.
    """
    fixed = fixed or {}
    listed = [each for each in dimensions if each.distribution.count is not None or each.key in fixed]
    keys = {dimension.key for dimension in listed}
    cell: Point = {}

    def values_of(dimension: Dimension) -> Iterator[Any]:
        conditions = {key: allowed for key, allowed in dimension.when.items() if key in keys}
        if not all(key in cell and cell[key] in allowed for key, allowed in conditions.items()):
            return iter([_UNSET])
        if dimension.key in fixed:
            return iter([fixed[dimension.key]])
        return map(dimension.distribution.nth, range(dimension.distribution.count or 1))

    if not listed:
        yield {}
        return
    remaining = [values_of(listed[0])]  # for each dimension so far, the values that are still to come
    while remaining:
        key = listed[len(remaining) - 1].key
        cell.pop(key, None)
        try:
            value = next(remaining[-1])
        except StopIteration:
            remaining.pop()
            continue
        if value is not _UNSET:
            cell[key] = value
        if len(remaining) == len(listed):
            yield dict(cell)
        else:
            remaining.append(values_of(listed[len(remaining)]))
