"""Finds values that look searched but would reach the task as they stand.

This is apart from `space_notation`, which also reads the sweeps of old records and must go on taking them.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from latebloom.config.space_notation import KINDS, NORMALS, is_fixed_value, kinds_in, options_of
from latebloom.config.values import key_text
from latebloom.errors import SettingError

_MOST_WARNINGS = 10
_ALWAYS_NUMBERS = ("params.lr", "params.weight_decay", "params.batch_size")
_ANY_RANGE = "{uniform: [low, high]}, {loguniform: [low, high]} or {normal: [mean, std]}"
_OUR_NOTATION = {
    "uniform": "{uniform: [low, high]}",
    "float": "{uniform: [low, high]}",
    "double": "{uniform: [low, high]}",
    "range": "{uniform: [low, high]}",
    "interval": "{uniform: [low, high]}",
    "loguniform": "{loguniform: [low, high]}",
    "loguniformvalues": "{loguniform: [low, high]}",
    "log": "{loguniform: [low, high]}",
    "int": "{int: [low, high]}, which includes high",
    "integer": "{int: [low, high]}, which includes high",
    "intuniform": "{int: [low, high]}, which includes high",
    "uniformint": "{int: [low, high]}, which includes high",
    "randint": "{int: [low, high]}, which includes high",
    "qrandint": "{int: [low, high], step: q}",
    "lograndint": "{logint: [low, high]}, which includes high",
    "qlograndint": "{logint: [low, high], step: q}",
    "quniform": "{uniform: [low, high], step: q}",
    "qloguniform": "{loguniform: [low, high], step: q}",
    "qloguniformvalues": "{loguniform: [low, high], step: q}",
    "gridsearch": "{grid: [...]}",
    "choice": "{choice: [...]}",
    "categorical": "{choice: [...]}",
    **dict.fromkeys(("normal", "randn", "gaussian"), "{normal: [mean, std]}, with std above 0"),
    **dict.fromkeys(("qnormal", "qrandn"), "{normal: [mean, std], round: q}"),
    "lognormal": "{lognormal: [mean, std]}, with std above 0",
    "qlognormal": "{lognormal: [mean, std], round: q}",
}
_ALSO_CONSTANTS = ("float", "double", "range", "interval", "log", "integer", "gaussian")  # as in {range: [0, 255]}
_NAMING_KEYS = ("distribution", "_type", "type", "dist")
_BOUNDS = (("min", "max"), ("low", "high"), ("lower", "upper"), ("minval", "maxval"), ("min_value", "max_value"))
_LISTS = ("values", "choices", "options", "vals", "_value")
_DETAILS = {"step", "q", "log", "scale", "base", "count", "probabilities", "mu", "sigma", "bounds", "log_scale", "when"}
_FOREIGN_KEYS = {*_NAMING_KEYS, *_LISTS, *_DETAILS, *(name for pair in _BOUNDS for name in pair)}
_CALL = re.compile(r"(?:\w+\.){0,2}(?:suggest_)?(\w+)\(.*,.*\)|(?:\w+\.){0,2}(choice|grid_search)\(.*\)")


class _Lookalike(NamedTuple):
    key: str
    notation: str  # ours, for what it seems to mean
    is_certain: bool  # that no constant was meant


def check_lookalikes(
    params: Mapping[Any, Any], loop: Mapping[Any, Any], task_args: Mapping[str, Any]
) -> dict[str, str]:
    """Refuses what can only be a range. Returns warnings, by topic, for what may be meant as a constant."""
    warnings: dict[str, str] = {}
    for section, values in (("params", params), ("loop", loop)):
        for name, value in values.items():
            warnings.update(_searchable(value, f"{section}.{key_text(name)}", in_option=False))
    for name, value in task_args.items():
        warnings.update(_in_task_args(value, f"task_args.{name}"))
    return dict(list(warnings.items())[:_MOST_WARNINGS])


def _searchable(node: Any, key: str, in_option: bool) -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping):
        if in_option and _is_ours(node):
            raise SettingError(
                key,
                "an option of a choice or a grid is not searched further. Give this a key of its own with a condition, "
                "as in momentum: {uniform: [0, 1], when: {optimizer: sgd}}. A fixed mapping goes in {value: ...}.",
            )
        if is_fixed_value(node):
            return
        if not in_option and (kinds := kinds_in(node)):
            if kinds[0] in ("choice", "grid") and isinstance(node[kinds[0]], list):
                yield from _searchable(node[kinds[0]], f"{key}.{kinds[0]}", in_option=True)
            return
    if found := _misspelt(node, key, in_option) or _foreign(node, key):
        if found.is_certain or key in _ALWAYS_NUMBERS:
            raise SettingError(
                found.key,
                f"unknown distribution. Did you mean {found.notation}? A fixed value goes in {{value: ...}}.",
            )
        text = (
            f"{key} is not searched: the task gets {node!r:.80} as it stands. To search it, write {found.notation}. "
            "If it is meant as a constant, put it in {value: ...}."
        )
        yield f"constant/{key}", text
        return
    for name, inner in _children(node):
        if not in_option and isinstance(name, str) and "." in name and key.startswith("params."):
            text = (
                f'{key} has the key "{name:.80}", which the task gets as nested keys, split at each dot. To keep such '
                "keys whole, put the mapping in {value: ...}. If nesting is meant, write it out."
            )
            yield f"dotted/{key}", text
        yield from _searchable(inner, f"{key}.{key_text(name)}", in_option)


def _in_task_args(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping) and _is_ours(node):
        text = f"{key} is not searched: task_args reach the task as they stand. To search it, move it to params."
        yield f"constant/{key}", text
        return
    for name, inner in _children(node):
        yield from _in_task_args(inner, f"{key}.{key_text(name)}")


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list) else []


def _is_ours(node: Mapping[Any, Any]) -> bool:
    if is_fixed_value(node):
        return "when" in node
    kinds = kinds_in(node)
    return bool(kinds) and node.keys() <= {kinds[0], "step", *options_of(kinds[0])} and isinstance(node[kinds[0]], list)


def _is_searched(node: Any) -> bool:
    if not isinstance(node, Mapping) or is_fixed_value(node):
        return False
    return _is_ours(node) or any(map(_is_searched, node.values()))


def _squeezed(name: Any) -> str:
    return re.sub(r"[-_]|distribution$", "", str(name).lower())


def _misspelt(node: Any, key: str, in_option: bool) -> _Lookalike | None:
    """A word and its list, as in our own notation."""
    if not isinstance(node, Mapping):
        return None
    options = ("step", "when", "round") if node.keys() & NORMALS else ("step", "when")
    names = [name for name in node if name not in options]
    if len(names) != 1 or not isinstance(names[0], str) or not isinstance(node[names[0]], list):
        return None
    name = names[0]
    squeezed = _squeezed(name)
    if squeezed in _OUR_NOTATION and squeezed not in KINDS:
        return _Lookalike(f"{key}.{name}", _OUR_NOTATION[squeezed], is_certain=squeezed not in _ALSO_CONSTANTS)
    close = difflib.get_close_matches(name.lower(), KINDS, n=1, cutoff=0.75)
    if not close:
        return None
    notation = '"choice"' if close == ["value"] else f'"{close[0]}"'
    return _Lookalike(f"{key}.{name}", notation, is_certain=not in_option)


def _foreign(node: Any, key: str) -> _Lookalike | None:
    """The notations of Weights & Biases, Optuna, NNI, Ax, Determined and Hydra."""
    if isinstance(node, str):
        call = _CALL.fullmatch(node) if len(node) < 200 else None
        called = _squeezed(call[1] or call[2]) if call else ""
        notation = _OUR_NOTATION.get("int" if called == "range" else called)
        return _Lookalike(key, notation, is_certain=False) if notation else None
    if not isinstance(node, Mapping) or not node or _is_searched(node):  # A group may search its min and max.
        return None
    named = next((_squeezed(node[name]) for name in _NAMING_KEYS if isinstance(node.get(name), str)), "")
    notation = _OUR_NOTATION.get(named)
    if node.keys() <= _FOREIGN_KEYS:
        has_list = any(isinstance(node.get(name), list) for name in _LISTS)
        has_bounds = "bounds" in node or any(low in node and high in node for low, high in _BOUNDS)
        if has_list or has_bounds or (notation and "sigma" in node):
            guess = "{choice: [...]}" if has_list else "{uniform: [low, high]}, or loguniform, int or logint"
            # {type: uniform, low: 0, high: 1} may well describe a task's noise.
            is_certain = "_type" in node or ("distribution" in node and not node.keys() & {"low", "lower"})
            return _Lookalike(key, notation or guess, is_certain and bool(notation))
    if "distribution" in node:
        return _Lookalike(key, notation or _ANY_RANGE, is_certain=False)
    return None
