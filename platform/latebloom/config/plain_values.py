"""Values given in code, Tune's search spaces among them, as the plain data that a sweep file would hold."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from latebloom.config.own_objects import OwnObject, own_object
from latebloom.config.values import key_text
from latebloom.errors import SettingError

_MAX_DEPTH = 64
_MAX_DIGITS = 4300  # Python writes no longer number as text.
_TOO_LONG = 10**_MAX_DIGITS
_LONGEST_RANGE = 1_000_000


def plain(value: Any, key: str, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise SettingError(".".join(key.split(".")[:2]), f"is nested over {_MAX_DEPTH} deep, the limit. Flatten it.")
    if value is None or isinstance(value, bool | OwnObject):
        return value
    if key in ("search.scheduler", "search.sampler") and not isinstance(value, str | numbers.Real | list | Mapping):
        return own_object(value, key)
    if isinstance(value, str):
        return str.__str__(value)  # NumPy's strings and an enum's members would be plain only after a resume.
    if isinstance(value, numbers.Integral):
        if abs(int(value)) >= _TOO_LONG:
            raise SettingError(key, f"has a number of over {_MAX_DIGITS:,} digits, the limit. Quote it if it is text.")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        if value.keys() == {"grid_search"} and _is_listing(value["grid_search"]):
            listing = value["grid_search"]
            return {"grid": plain(listing if isinstance(listing, range) else list(listing), key, depth + 1)}
        return _plain_mapping(value, key, depth)
    if isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise SettingError(key, f"lists over {_LONGEST_RANGE:,} values, the limit. Use {{int: [low, high]}}.")
    if isinstance(value, list | tuple | range):
        return [plain(item, key, depth + 1) for item in value]
    if type(value).__module__ == "ray.tune.search.sample":
        return _from_tune(value, key)
    raise SettingError(
        key,
        f"a {type(value).__name__} cannot be recorded. Use numbers, text, lists and dicts, and build it in the task.",
    )


def _is_listing(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _plain_mapping(mapping: Mapping[Any, Any], key: str, depth: int) -> dict[Any, Any]:
    result = {}
    texts = set()
    for given, inner in mapping.items():
        if not isinstance(given, str | numbers.Real | os.PathLike | None):
            raise SettingError(key, f"a {type(given).__name__} cannot be recorded as a key. Use text or a number.")
        name = plain(given, key)
        dotted = f"{key}.{key_text(name)}"
        if dotted in texts:
            raise SettingError(dotted, "is there twice, once as text. Keep one of the two.")
        texts.add(dotted)
        result[name] = plain(inner, dotted, depth + 1)
    return result


def _from_tune(domain: Any, key: str) -> dict[str, Any]:
    # Told apart by name, so that reading a sweep never imports Ray.
    kind = type(domain).__name__
    sampler = domain.get_sampler()
    if kind == "Categorical":
        return {"choice": plain(domain.categories, key)}
    step = getattr(sampler, "q", None)
    shape = str(sampler.sampler if step else sampler)
    if kind not in ("Float", "Integer") or shape not in ("Uniform", "LogUniform"):
        raise SettingError(
            key, "this Tune space has no bounds to record. Use a uniform, loguniform, randint or choice."
        )
    log = "log" if shape == "LogUniform" else ""
    low = domain.lower
    high = domain.upper
    if kind == "Float":
        notation: dict[str, Any] = {f"{log}uniform": [low, high]}
        if step:
            notation["step"] = step
        return notation
    if step and step != 1:  # Tune's quantised integers are the multiples of q, and may reach the upper end.
        return {f"{log}int": [math.ceil(low / step) * step, high // step * step], "step": step}
    if high - 1 == low:
        return {"choice": [low]}
    return {f"{log}int": [low, high - 1]}
