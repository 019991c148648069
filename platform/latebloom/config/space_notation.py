"""The notation for distributions, such as `{loguniform: [1e-4, 1e-1]}`, read into a Space."""

import difflib
import math
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space import Choice, Dimension, Distribution, Range, Space
from latebloom.errors import SettingError, nearest

# Each kind of range: whether it is on a log scale, and whether it holds whole numbers.
_RANGES = {"uniform": (False, False), "loguniform": (True, False), "int": (False, True), "logint": (True, True)}
_KINDS = [*_RANGES, "choice", "grid", "value"]
_OTHER_TOOLS = {
    "randint": "{int: [low, high]}, which includes high",
    "qrandint": "{int: [low, high], step: q}",
    "lograndint": "{logint: [low, high]}, which includes high",
    "qlograndint": "{logint: [low, high], step: q}",
    "quniform": "{uniform: [low, high], step: q}",
    "qloguniform": "{loguniform: [low, high], step: q}",
    "grid_search": "{grid: [...]}",
    "categorical": "{choice: [...]}",
}
_NEVER_ACTIVE = object()  # a key whose condition can never hold


def read_space(sections: Mapping[str, Mapping[str, Any]]) -> Space:
    """`sections` is `{"params": ..., "loop": ...}`."""
    found: dict[str, Dimension] = {}
    template = {name: _read_group(section, name, found) for name, section in sections.items()}
    known = flattened(template)
    conditions = {key: _conditions(dimension, known) for key, dimension in found.items()}
    try:
        needs = {key: [other for other in when if other in found] for key, when in conditions.items()}
        TopologicalSorter(needs).prepare()
    except CycleError as cycle:
        circle = cycle.args[1]
        raise SettingError(circle[0], f"its `when` goes in a circle: {' > '.join(circle)}. Remove one.") from None
    resolved: dict[str, Any] = {}

    def resolve(key: str) -> Any:
        """The dimension with only its conditions on searched keys. Those keys come before it in `resolved`."""
        if key not in resolved:
            on_searched = {other: allowed for other, allowed in conditions[key].items() if other in found}
            on_fixed = {other: allowed for other, allowed in conditions[key].items() if other not in found}
            searched_can_hold = all(resolve(other) is not _NEVER_ACTIVE for other in on_searched)
            fixed_hold = all(known[other] in allowed for other, allowed in on_fixed.items())
            if searched_can_hold and fixed_hold:
                resolved[key] = Dimension(key, found[key].distribution, on_searched)
            else:
                resolved[key] = _NEVER_ACTIVE
        return resolved[key]

    def place(node: Any) -> Any:
        if isinstance(node, Dimension):
            return resolve(node.key)
        if isinstance(node, dict):
            return {key: placed for key, value in node.items() if (placed := place(value)) is not _NEVER_ACTIVE}
        if isinstance(node, list):
            return [placed for value in node if (placed := place(value)) is not _NEVER_ACTIVE]
        return node

    template = place(template)
    return Space(tuple(dimension for dimension in resolved.values() if dimension is not _NEVER_ACTIVE), template)


def full_key(name: str) -> str:
    return name if name.startswith(("params.", "loop.")) else f"params.{name}"


def _conditions(dimension: Dimension, known: Mapping[str, Any]) -> dict[str, Any]:
    conditions = {}
    for name, allowed in dimension.when.items():
        key = full_key(name)
        where = f"{dimension.key}.when.{name}"
        if key not in known:
            names = [other.removeprefix("params.") for other in known]
            raise SettingError(where, "is not a parameter. " + nearest(name, names))
        if isinstance(known[key], Dimension):
            for value in allowed:
                if not known[key].distribution.holds(value):
                    raise SettingError(where, f"{name} is never {value!r}. Use one of its values.")
        conditions[key] = allowed
    return conditions


def _read_group(node: Mapping[str, Any], key: str, found: dict[str, Dimension]) -> dict[str, Any]:
    group: dict[str, Any] = {}
    for name, value in node.items():
        *parents, leaf = name.split(".")
        inner = group
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
        read = _read_node(value, f"{key}.{name}", found)
        if not isinstance(inner, dict) or leaf in inner:
            raise SettingError(f"{key}.{name}", "is set twice, once with a dotted key. Keep one of the two.")
        inner[leaf] = read
    return group


def _read_node(node: Any, key: str, found: dict[str, Dimension]) -> Any:
    if isinstance(node, list):
        return [_read_node(item, f"{key}.{index}", found) for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    kinds = [name for name in node if name in _KINDS and (name != "value" or node.keys() <= {"value", "when"})]
    if not kinds:
        _refuse_lookalike(node, key)
        return _read_group(node, key, found)
    kind = kinds[0]
    options = ["when", "step"] if kind in _RANGES else ["when"]
    if extras := node.keys() - {kind, *options}:
        extra = min(extras)
        hint = "Keep one." if extra in _KINDS else nearest(extra, options)
        raise SettingError(f"{key}.{extra}", f"does not go with {kind}. {hint}")
    when = node.get("when", {})
    if not isinstance(when, Mapping):
        raise SettingError(f"{key}.when", f"needs a parameter and its value, got {when!r}. Try {{optimizer: sgd}}.")
    if kind == "value" and not when:
        return node[kind]
    allowed = {name: value if isinstance(value, list) else [value] for name, value in flattened(when).items()}
    found[key] = Dimension(key, _distribution(kind, node[kind], node.get("step"), key), allowed)
    return found[key]


def _refuse_lookalike(node: Mapping[str, Any], key: str) -> None:
    """A misspelt distribution would otherwise pass as a nested, fixed parameter."""
    names = [name for name in node if name not in ("step", "when")]
    if len(names) != 1 or not isinstance(node[names[0]], list):
        return
    name = names[0]
    close = difflib.get_close_matches(name.lower(), _KINDS, n=1, cutoff=0.75)
    if name in _OTHER_TOOLS:
        advice = _OTHER_TOOLS[name]
    elif close == ["value"]:
        advice = '"choice"'
    elif close:
        advice = f'"{close[0]}"'
    else:
        return
    raise SettingError(
        f"{key}.{name}", f"unknown distribution. Did you mean {advice}? A fixed mapping goes in {{value: ...}}."
    )


def _distribution(kind: str, given: Any, step: Any, key: str) -> Distribution:
    if kind == "value":
        return Choice((given,))
    if kind in ("choice", "grid"):
        if not isinstance(given, list) or not given:
            raise SettingError(key, f"{kind} needs a list of one value or more, got {given!r}. Try [1, 2, 4].")
        return Choice(tuple(given), grid=kind == "grid")
    log, integer = _RANGES[kind]
    if integer:
        example = "[1, 8]"
    elif log:
        example = "[1e-5, 1e-1]"
    else:
        example = "[0, 0.5]"
    if not isinstance(given, list) or len(given) != 2 or not all(_is_number(end, integer) for end in given):
        numbers = "whole numbers" if integer else "finite numbers"
        raise SettingError(key, f"{kind} needs two {numbers}, got {given!r:.80}. Try {example}.")
    low, high = (int(end) if integer else float(end) for end in given)
    if low > high:
        raise SettingError(key, f"{kind} has low {low:g} above high {high:g}. Try [{high:g}, {low:g}].")
    if low == high:
        raise SettingError(key, f"{kind} from {low:g} to {high:g} is an empty range. Widen it, or write just {low:g}.")
    if log and low <= 0:
        raise SettingError(key, f"{kind} needs low > 0, got {low:g}. Try {example}.")
    if step is not None and not (_is_number(step, integer) and 0 < step <= (high - low) * (1 + 1e-9)):
        number = "whole number" if integer else "number"
        raise SettingError(f"{key}.step", f"needs a {number} above 0 and at most {high - low:g}, got {step!r}.")
    return Range(low, high, log, integer, step)


def _is_number(value: Any, whole: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        return False
    return not whole or value == math.floor(value)
