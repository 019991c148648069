"""The notation for distributions, such as `{loguniform: [1e-4, 1e-1]}`, read into a Space."""

import math
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space import Choice, Dimension, Distribution, Range, Space
from latebloom.config.space_shapes import TAIL, Beta, Normal, Rounded
from latebloom.config.values import Values, copied, key_text
from latebloom.errors import SettingError, nearest

# Each kind of range: whether it is on a log scale, and whether it holds whole numbers.
_RANGES = {"uniform": (False, False), "loguniform": (True, False), "int": (False, True), "logint": (True, True)}
KINDS = [*_RANGES, "choice", "grid", "value"]
NORMALS = ("normal", "lognormal")
_OPTIONS = {
    "uniform": ["step", "round", "beta"],
    "loguniform": ["step", "round"],
    "int": ["step"],
    "logint": ["step"],
    "normal": ["round"],
    "lognormal": ["round"],
    "choice": ["weights"],
}
_HUGE = 1e300  # Beyond it, the arithmetic of a range overflows.
_MOST_KEY_PARTS = 100


def read_space(sections: Mapping[str, Mapping[Any, Any]]) -> Space:
    """`sections` is `{"params": ..., "loop": ...}`."""
    found: dict[str, Dimension] = {}
    template = {name: _read_group(section, name, found) for name, section in sections.items()}
    known = dict(_named_nodes(template, ""))
    conditions = {key: _conditions(dimension, known) for key, dimension in found.items()}
    needs = {key: [other for other in when if other in found] for key, when in conditions.items()}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as cycle:
        circle = cycle.args[1]
        shown = " > ".join(circle if len(circle) <= 8 else [*circle[:4], "...", *circle[-2:]])
        raise SettingError(circle[0], f"its `when` goes in a circle: {shown}. Remove one.") from None

    possible: dict[str, Dimension] = {}  # those whose conditions can hold, with only the conditions on searched keys
    for key in _each_after_its_needs(needs):
        on_searched = {other: allowed for other, allowed in conditions[key].items() if other in found}
        on_fixed = {other: allowed for other, allowed in conditions[key].items() if other not in found}
        fixed_hold = all(Choice(tuple(allowed)).holds(known[other]) for other, allowed in on_fixed.items())
        if fixed_hold and on_searched.keys() <= possible.keys():
            possible[key] = Dimension(key, found[key].distribution, on_searched)

    def stays(node: Any) -> bool:
        return not isinstance(node, Dimension) or node.key in possible

    def place(node: Any) -> Any:
        if isinstance(node, Dimension):
            return possible[node.key]
        if isinstance(node, dict):
            return {key: place(value) for key, value in node.items() if stays(value)}
        if isinstance(node, list):
            return [place(value) for value in node if stays(value)]
        return node

    groups = {key for key, node in known.items() if isinstance(node, Mapping) and node}
    return Space(tuple(possible.values()), place(template), frozenset(known.keys() - possible.keys() - groups))


def _each_after_its_needs(needs: Mapping[str, Sequence[str]]) -> list[str]:
    """Otherwise in the file's order, which decides a grid's order and each key's Sobol axis."""
    ordered: dict[str, None] = {}
    pending = [(key, False) for key in reversed(list(needs))]
    while pending:
        key, is_ready = pending.pop()
        if is_ready:
            ordered[key] = None
        elif key not in ordered:
            pending.append((key, True))
            pending += [(other, False) for other in reversed(needs[key])]
    return list(ordered)


def _named_nodes(group: Mapping[Any, Any], under: str) -> Iterator[tuple[str, Any]]:
    for name, node in group.items():
        key = under + key_text(name)
        yield key, node
        if isinstance(node, Mapping):
            yield from _named_nodes(node, f"{key}.")


def is_fixed_value(node: Mapping[Any, Any]) -> bool:
    return "value" in node and node.keys() <= {"value", "when"}


def kinds_in(node: Mapping[Any, Any]) -> list[str]:
    return [name for name in node if _is_kind(name, node)]


def options_of(kind: str) -> list[str]:
    return ["when", *_OPTIONS.get(kind, [])]


def holds_notation(node: Any) -> bool:
    """Whether a mapping has the word for a distribution among its keys, at any depth."""
    if not isinstance(node, Mapping):
        return False
    return any(name in KINDS or name in NORMALS or holds_notation(inner) for name, inner in node.items())


def _is_kind(name: Any, node: Mapping[Any, Any]) -> bool:
    if name == "value":
        return is_fixed_value(node)
    if name in NORMALS:  # In any other shape, as in {normal: true}, the word is a parameter's name.
        return node.keys() <= {name, "step", *options_of(name)} and _is_pair(node[name]) and node[name][1] > 0
    if name not in KINDS:
        return False
    is_a_parameter = holds_notation(node[name]) and not node.keys() <= {*KINDS, *options_of(name)}
    return not is_a_parameter  # as grid is in {grid: {int: [3, 9]}, order: 3}


def as_constant(value: Any) -> Any:
    """The notation that reads as just this value."""
    if isinstance(value, list):
        is_bare = all(as_constant(item) is item for item in value)
    else:
        is_bare = not isinstance(value, Mapping) and not (isinstance(value, str) and "(" in value)
    return value if is_bare else {"value": value}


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
            distribution = known[key].distribution
            for value in allowed:
                if not distribution.holds(value):
                    raise SettingError(where, f"{name} is never {value!r:.80}. Use one of its values.")
            if isinstance(distribution, Choice):
                allowed = Values(distribution.nth(distribution.values.index(value)) for value in allowed)
        conditions[key] = allowed
    return conditions


def _read_group(node: Mapping[Any, Any], under: str, found: dict[str, Dimension]) -> dict[Any, Any]:
    group: dict[Any, Any] = {}
    for name, value in node.items():
        key = f"{under}.{key_text(name)}"
        if key.count(".") > _MOST_KEY_PARTS:
            raise SettingError(under, f"has a key of over {_MOST_KEY_PARTS} dotted parts, the limit. Flatten it.")
        *parents, leaf = name.split(".") if isinstance(name, str) else [name]
        inner: Any = group
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
        is_repeated = key in found
        read = _read_node(value, key, found)
        if not isinstance(inner, dict) or leaf in inner or is_repeated:
            raise SettingError(
                key,
                "is set twice, once with a dotted key. Keep one of the two. For a Hydra group, search another name "
                'and pass it in the command, as in "optim={params.optim_group}".',
            )
        inner[leaf] = read
    return group


def _read_node(node: Any, key: str, found: dict[str, Dimension]) -> Any:
    if isinstance(node, list):
        return [_read_node(item, f"{key}.{index}", found) for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    kinds = kinds_in(node)
    if not kinds:
        return _read_group(node, key, found)
    kind = kinds[0]
    options = options_of(kind)
    if extras := node.keys() - {kind, *options}:
        extra = min(map(key_text, extras))
        hint = "Keep one." if extra in KINDS else nearest(extra, options)
        raise SettingError(f"{key}.{extra}", f"does not go with {kind}. {hint}")
    when = node.get("when", {})
    if not isinstance(when, Mapping):
        raise SettingError(f"{key}.when", f"needs a parameter and its value, got {when!r:.80}. Try {{optimizer: sgd}}.")
    if kind == "value" and not when:
        return copied(node[kind])
    allowed = {name: value if isinstance(value, list) else [value] for name, value in flattened(when).items()}
    found[key] = Dimension(key, _distribution(kind, node, key), allowed)
    return found[key]


def _option(node: Any) -> Any:
    """An option of a choice, without the `{value: ...}` around its parts."""
    if isinstance(node, list):
        return [_option(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    if node.keys() == {"value"}:
        return node["value"]
    return {name: _option(inner) for name, inner in node.items()}


def _distribution(kind: str, node: Mapping[Any, Any], key: str) -> Distribution:
    given = node[kind]
    if kind == "value":
        return Choice((given,))
    if kind in ("choice", "grid"):
        if not isinstance(given, list) or not given:
            raise SettingError(key, f"{kind} needs a list of one value or more, got {given!r:.80}. Try [1, 2, 4].")
        return Choice(tuple(map(_option, given)), kind == "grid", _weights(node.get("weights"), len(given), key))
    spread = _normal(kind, given, key) if kind in NORMALS else _range(kind, given, node.get("step"), key)
    for option in ("beta", "round"):
        if spread.step and node.get(option) is not None:
            raise SettingError(f"{key}.{option}", "does not go with step. Keep one.")
    if node.get("beta") is not None:
        spread = _beta(spread, node["beta"], key)
    if node.get("round") is not None:
        spread = _rounded(spread, node["round"], key)
    return spread


def _weights(given: Any, count: int, key: str) -> tuple[float, ...]:
    if given is None:
        return ()
    if not isinstance(given, list) or len(given) != count or not all(map(_is_positive, given)):
        raise SettingError(f"{key}.weights", f"needs a number above 0 for each of {count} values, got {given!r:.80}.")
    return tuple(given)


def _normal(kind: str, given: list[float], key: str) -> Range:
    mean, std = map(float, given)
    log = kind == "lognormal"
    if not abs(mean) + TAIL * std < (math.log(_HUGE) if log else _HUGE):
        hint = "Its numbers describe the value's natural logarithm, as in [-7, 1]." if log else "Try [0, 1]."
        raise SettingError(key, f"{kind} reaches beyond {_HUGE:g}, the limit. {hint}")
    return Normal.of(mean, std, log)


def _beta(spread: Range, given: Any, key: str) -> Range:
    if not _is_pair(given) or not all(map(_is_positive, given)):
        raise SettingError(f"{key}.beta", f"needs two numbers above 0, got {given!r:.80}. Try [2, 5].")
    return Beta(spread.low, spread.high, a=given[0], b=given[1])


def _rounded(spread: Range, step: Any, key: str) -> Range:
    if not _is_positive(step):
        raise SettingError(f"{key}.round", f"needs a number above 0, got {step!r:.80}. Try 8 or 0.1.")
    if max(abs(spread.low), abs(spread.high)) / step > _HUGE:
        raise SettingError(f"{key}.round", f"gives over {_HUGE:g} values, the limit. Use a larger number, or none.")
    return Rounded.of(spread, step)


def _range(kind: str, given: Any, step: Any, key: str) -> Range:
    log, integer = _RANGES[kind]
    if integer:
        example = "[1, 8]"
    elif log:
        example = "[1e-5, 1e-1]"
    else:
        example = "[0, 0.5]"
    if not _is_pair(given, integer):
        numbers = "whole numbers" if integer else "finite numbers"
        raise SettingError(key, f"{kind} needs two {numbers}, got {given!r:.80}. Try {example}.")
    low, high = (int(end) if integer else float(end) for end in given)
    if low > high:
        raise SettingError(key, f"{kind} has low {low:g} above high {high:g}. Try [{high:g}, {low:g}].")
    if low == high:
        raise SettingError(key, f"{kind} from {low:g} to {high:g} is an empty range. Widen it, or write just {low:g}.")
    if log and low <= 0:
        raise SettingError(key, f"{kind} needs low > 0, got {low:g}. Try {example}.")
    if log and high / low > _HUGE:
        raise SettingError(key, f"{kind} spans a factor of over {_HUGE:g}, the limit. Try {example}.")
    if step is not None and not (_is_number(step, integer) and 0 < step <= (high - low) * (1 + 1e-9)):
        number = "whole number" if integer else "number"
        raise SettingError(f"{key}.step", f"needs a {number} above 0 and at most {high - low:g}, got {step!r:.80}.")
    if step is not None and (high - low) / step > 2 * _HUGE:
        raise SettingError(f"{key}.step", f"gives over {_HUGE:g} values, the limit. Use a larger step, or none.")
    return Range(low, high, log, integer, int(step) if step and integer else step)


def _is_pair(given: Any, whole: bool = False) -> bool:
    return isinstance(given, list) and len(given) == 2 and all(_is_number(each, whole) for each in given)


def _is_positive(value: Any) -> bool:
    return _is_number(value, whole=False) and value > 0


def _is_number(value: Any, whole: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < _HUGE:
        return False
    return not whole or value == math.floor(value)
