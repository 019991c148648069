"""Users' names and values, made acceptable to MLflow without two ever becoming one."""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# Our own tags.
SWEEP = "latebloom.sweep"
KEY = "latebloom.key"
EPOCH = "latebloom.epoch"
DIGEST = "latebloom.digest"
LOGGED = "latebloom.logged"
FILES = "latebloom.files"
SOURCE = "latebloom.source"
ORDER = "latebloom.order"
STATE = "trial state"  # in words for people, which may change between releases
RERUNS = "fresh seeds"  # likewise: a finalist's mean, and how it stands
COLOUR = "mlflow.runColor"
PARENT_RUN = "mlflow.parentRunId"

_KEY_LIMIT = 250
_VALUE_LIMIT = 6000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]


@lru_cache(maxsize=65536)
def safe_key(name: str) -> str:
    """A name that MLflow takes stays as it is. Any other is tidied and gets a hash of the original."""
    safe = re.sub(r"[^\w./ :-]", "_", name)
    if posixpath.normpath(safe) != safe or safe.startswith(("/", "..")) or safe == ".":
        safe = re.sub(r"[./]", "_", safe)
    return name if safe == name and 0 < len(name) <= _KEY_LIMIT else f"{safe[: _KEY_LIMIT - 9]}-{_digest(name)}"


def safe_value(value: Any) -> str:
    shown = as_json_data(value)
    text = storable(shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))
    return text if len(text) <= _VALUE_LIMIT else f"{text[: _VALUE_LIMIT - 14]}... #{_digest(text)}"


def storable(text: str) -> str:
    """With escapes for what a database or a terminal refuses: NUL, and the stray bytes of a file's name."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def as_json_data(value: Any) -> Any:
    """What JSON has no form for becomes text, in keys too."""
    if isinstance(value, Mapping):
        return {_as_json_key(key, value): as_json_data(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_data(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json_data, value), key=repr)
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_json_key(key: Any, mapping: Mapping[Any, Any]) -> str:
    if isinstance(key, str):
        return key
    text = safe_value(key)
    return f"{text} ({type(key).__name__})" if text in mapping else text
