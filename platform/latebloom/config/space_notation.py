"""The notation for distributions, such as `{loguniform: [1e-4, 1e-1]}`, read into a Space."""

import difflib
import math
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space import Choice, Dimension, Distribution, Range, Space
from latebloom.errors import SettingError, nearest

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
_OFF = object()  # a key whose condition can never hold


def read_space(sections: Mapping[str, Mapping[str, Any]]) -> Space:
    """`sections` is `{"params": ..., "loop": ...}`."""
    found: dict[str, Dimension] = {}
    template = {name: _group(section, name, found) for name, section in sections.items()}
    known = flattened(template)
    conditions = {key: _conditions(dimension, known) for key, dimension in found.items()}
    try:
        needs = {key: [other for other in when if other in found] for key, when in conditions.items()}
        TopologicalSorter(needs).prepare()
    except CycleError as cycle:
        circle = cycle.args[1]
        raise SettingError(circle[0], f"its `when` goes in a circle: {' > '.join(circle)}. Remove one.") from None
    settled: dict[str, Any] = {}

    def settle(key: str) -> Any:
        if key not in settled:
            live = {other: allowed for other, allowed in conditions[key].items() if other in found}
            possible = all(settle(other) is not _OFF for other in live)
            possible &= all(known[other] in allowed for other, allowed in conditions[key].items() if other not in live)
            settled[key] = Dimension(key, found[key].distribution, live) if possible else _OFF
        return settled[key]

    def place(node: Any) -> Any:
        if isinstance(node, Dimension):
            return settle(node.key)
        if isinstance(node, dict):
            return {key: placed for key, value in node.items() if (placed := place(value)) is not _OFF}
        if isinstance(node, list):
            return [placed for value in node if (placed := place(value)) is not _OFF]
        return node

    template = place(template)
    return Space(tuple(dimension for dimension in settled.values() if dimension is not _OFF), template)


def full_key(name: str) -> str:
    return name if name.startswith(("params.", "loop.")) else f"params.{name}"


def _conditions(dimension: Dimension, known: Mapping[str, Any]) -> dict[str, Any]:
    conditions = {}
    for name, allowed in dimension.when.items():
        key, where = full_key(name), f"{dimension.key}.when.{name}"
        if key not in known:
            raise SettingError(
                where, "is not a parameter. " + nearest(name, (k.removeprefix("params.") for k in known))
            )
        for value in allowed if isinstance(known[key], Dimension) else ():
            if not known[key].distribution.holds(value):
                raise SettingError(where, f"{name} is never {value!r}. Use one of its values.")
        conditions[key] = allowed
    return conditions


def _group(node: Mapping[str, Any], key: str, found: dict[str, Dimension]) -> dict[str, Any]:
    group: dict[str, Any] = {}
    for name, value in node.items():
        *parents, leaf = name.split(".")
        inner = group
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
        read = _node(value, f"{key}.{name}", found)
        if not isinstance(inner, dict) or leaf in inner:
            raise SettingError(f"{key}.{name}", "is set twice, once with a dotted key. Keep one of the two.")
        inner[leaf] = read
    return group


def _node(node: Any, key: str, found: dict[str, Dimension]) -> Any:
    if isinstance(node, list):
        return [_node(item, f"{key}.{index}", found) for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    kinds = [name for name in node if name in _KINDS and (name != "value" or node.keys() <= {"value", "when"})]
    if not kinds:
        _refuse_lookalike(node, key)
        return _group(node, key, found)
    kind = kinds[0]
    for extra in node.keys() - {kind, "when", *(["step"] if kind in _RANGES else [])}:
        hint = "Keep one." if extra in _KINDS else nearest(extra, ["when", "step"] if kind in _RANGES else ["when"])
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
    if len(names) == 1 and isinstance(node[names[0]], list):
        name, close = names[0], difflib.get_close_matches(names[0].lower(), _KINDS, n=1, cutoff=0.75)
        if name in _OTHER_TOOLS or close:
            advice = _OTHER_TOOLS.get(name) or ('"choice"' if close == ["value"] else f'"{close[0]}"')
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
    example = "[1, 8]" if integer else "[1e-5, 1e-1]" if log else "[0, 0.5]"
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
        whole = "whole " * integer
        raise SettingError(f"{key}.step", f"needs a {whole}number above 0 and at most {high - low:g}, got {step!r}.")
    return Range(low, high, log, integer, step)


def _is_number(value: Any, whole: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        return False
    return not whole or value == math.floor(value)
