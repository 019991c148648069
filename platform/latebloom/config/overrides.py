"""Writes the overrides that fix a sweep at one point, such that reading them gives back each value with its type."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from latebloom.config.document import Document
from latebloom.config.space import Point
from latebloom.config.space_changes import UNKNOWN, RecordedTrial, own_configuration, space_of, value_at
from latebloom.config.space_notation import as_constant, read_space
from latebloom.config.values import identity, likeness
from latebloom.errors import InputError

_LONGEST_SIMPLE_KEY = 1000  # YAML wants a "?" before a key of over 1,024 characters.
_WORDS = "(log)?(uniform|int|normal)|choice|grid|value|step|round|beta|weights|when"


def overrides_for_trial(sweep: Mapping[str, Any], trial: RecordedTrial) -> list[str]:
    """For the values that it was sampled with, however the space has changed since."""
    now = space_of(sweep).configuration(trial.point)
    own = own_configuration(trial, now)
    if "seed" not in now["loop"] and own["loop"].get("seed") == sweep["search"]["seed"]:
        del own["loop"]["seed"]
    for key, value in trial.point.items():
        if key not in trial.sampled_point and value_at(own, key) is UNKNOWN:  # It took the default, which does as well.
            *parents, name = key.split(".")
            node = own
            for parent in parents:
                node = node.setdefault(parent, {}) if isinstance(node, dict) else node
            if isinstance(node, dict):
                node[name] = value
    return overrides_for(sweep, trial.point, None if likeness(own) == likeness(now) else own)


def overrides_for(sweep: Mapping[str, Any], point: Point, wanted: dict[str, Any] | None = None) -> list[str]:
    """`sweep` is as recorded. One override for each searched value or, where those cannot say it, for each section."""
    sections = {"params": sweep["params"], "loop": sweep["loop"]}
    wanted = wanted or read_space(sections).configuration(point)
    overrides = [f"{key}={as_yaml(as_constant(value))}" for key, value in point.items()]
    if all(map(str.isprintable, overrides)) and identity(_outcome(sections, overrides)) == identity(wanted):
        return overrides
    fixed = {name: {key: as_constant(value) for key, value in wanted[name].items()} for name in sections}
    return [*(f"{name}={as_yaml(values)}" for name, values in fixed.items()), "search.first=[]"]


def _outcome(sections: dict[str, Any], overrides: list[str]) -> dict[str, Any] | None:
    document = Document("", sections)
    try:
        for override in overrides:
            document.override(override)
        space = read_space(document.values)
    except InputError:
        return None
    return space.configuration(space.middle())


def as_yaml(value: Any) -> str:
    """On one line, and printable."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_key(key)}: {as_yaml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": ".nan", "inf": ".inf", "-inf": "-.inf"}[str(value)]
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def as_notation(value: Any) -> str:
    """As `as_yaml`, without the quotes around a distribution's own words."""
    if not isinstance(value, Mapping):
        return as_yaml(value)
    words = (key if re.fullmatch(_WORDS, str(key)) else _as_key(key) for key in value)
    return "{" + ", ".join(f"{word}: {as_yaml(inner)}" for word, inner in zip(words, value.values(), strict=True)) + "}"


def _as_key(key: Any) -> str:
    text = as_yaml(key)
    return f"? {text} " if len(text) > _LONGEST_SIMPLE_KEY else text
