"""Says in words how two nested settings differ."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from latebloom.config.values import key_text, likeness


def flattened(tree: Mapping[Any, Any], under: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys. Lists stay values."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flattened(value, f"{under}{key_text(key)}.")
        else:
            flat[f"{under}{key_text(key)}"] = value
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any], ignore: Collection[str] = ()) -> list[str]:
    """A phrase for each changed key that is not, and is not under, one in `ignore`."""
    before = flattened(old)
    after = flattened(new)
    phrases = []
    for key in {**before, **after}:
        if any(key == ignored or key.startswith(ignored + ".") for ignored in ignore):
            continue
        if _compared(before, key) != _compared(after, key):
            phrases.append(f"{key} was {_shown(before, key)} and is now {_shown(after, key)}")
    return phrases


def _compared(flat: Mapping[str, Any], key: str) -> str | None:
    return None if flat.get(key) in (None, {}) else likeness(flat[key])


def _shown(flat: Mapping[str, Any], key: str) -> str:
    if flat.get(key) in (None, {}):
        return "unset"
    return json.dumps(flat[key], ensure_ascii=False)[:80]
