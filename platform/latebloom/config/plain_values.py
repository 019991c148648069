"""Values given in code, Tune's search spaces among them, as the plain data that a sweep file would hold."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from latebloom.errors import SettingError


def plain(value: Any, key: str) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        if value.keys() == {"grid_search"} and not isinstance(value["grid_search"], str):
            return {"grid": plain(list(value["grid_search"]), key)}
        return {str(name): plain(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, key) for item in value]
    if type(value).__module__ == "ray.tune.search.sample":
        return _from_tune(value, key)
    raise SettingError(
        key,
        f"a {type(value).__name__} cannot be recorded. Use numbers, text, lists and dicts, and build it in the task.",
    )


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
