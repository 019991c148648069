"""`search.average_over`: the runs, such as folds or seeds, that together make one configuration."""

import itertools
import math
from collections.abc import Collection, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space import Point
from latebloom.config.space_changes import is_under
from latebloom.config.space_notation import KINDS, full_key
from latebloom.config.values import copied, likeness
from latebloom.errors import SettingError

MAX_MEMBERS = 100


def averaged_values(average_over: Mapping[Any, Any]) -> dict[str, Any]:
    """By dotted key."""
    return {full_key(name): values for name, values in flattened(average_over).items() if values is not None}


def member_points(average_over: Mapping[Any, Any]) -> list[Point]:
    """Every combination of the values; none without averaging."""
    listed = averaged_values(average_over)
    return [dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values()) if values]


def check_averaging(average_over: Mapping[Any, Any], searched: Collection[str], sections: Mapping[str, Any]) -> None:
    """`sections` are `params` and `loop` as written."""
    listed = averaged_values(average_over)
    conditions = {full_key(key.partition(".when.")[2]) for key in flattened(sections) if ".when." in key}
    for key, values in listed.items():
        where = f"search.average_over.{key.removeprefix('params.')}"
        if not isinstance(values, list) or not values:
            raise SettingError(where, f"needs a list of values, as in [0, 1, 2, 3, 4], got {values!r:.80}.")
        if key.rpartition(".")[2] in KINDS:
            raise SettingError(where, "takes a plain list, as in fold: [0, 1, 2], and no distribution.")
        if key.startswith("params.task_args."):
            raise SettingError(where, "all runs share task_args. Make it a parameter, and read it from hp.")
        if key in conditions:
            raise SettingError(where, "a `when` depends on it, but all runs of a trial share the other values.")
        if len(set(map(likeness, values))) < len(values):
            raise SettingError(where, "lists a value twice, which would narrow the interval falsely. Remove one.")
        if key == "loop.epochs":
            raise SettingError(where, "is the horizon that all runs share. Average over loop.seed or a parameter.")
        if is_under(key, searched) or any(is_under(other, [key]) for other in searched):
            raise SettingError(where, f"{key} is searched too. Remove its range, as every trial takes all its values.")
    count = math.prod(map(len, listed.values()))
    if count > MAX_MEMBERS:
        raise SettingError(
            "search.average_over",
            f"makes {count:,} runs of each trial; the limit is {MAX_MEMBERS}. List fewer.",
        )


def with_values(configuration: Mapping[str, Any], values: Point) -> dict[str, Any]:
    """A copy of `params` and `loop` with these dotted keys set."""
    changed = copied(dict(configuration))
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = changed
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise SettingError("search.average_over", f"{key} lies under {parent}, which has no keys. Correct it.")
        node[leaf] = copied(value)
    return changed


def without_keys(configuration: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    changed = with_values(configuration, dict.fromkeys(keys))
    for key in keys:
        *parents, leaf = key.split(".")
        del reduce(getitem, parents, changed)[leaf]
    return changed


def describe_members(average_over: Mapping[Any, Any]) -> str:
    """Such as "5 runs over fold"."""
    keys = " and ".join(key.removeprefix("params.") for key in averaged_values(average_over))
    count = len(member_points(average_over))
    return f"{count} run{'' if count == 1 else 's'} over {keys}"
