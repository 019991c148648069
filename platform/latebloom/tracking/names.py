"""Users' names and values, made acceptable to MLflow without two ever becoming one."""

import hashlib
import json
import posixpath
import re
from functools import lru_cache
from typing import Any

# Our own tags.
SWEEP = "latebloom.sweep"
KEY = "latebloom.key"
EPOCH = "latebloom.epoch"
DIGEST = "latebloom.digest"

_KEY_LIMIT = 250
_VALUE_LIMIT = 6000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


@lru_cache(maxsize=65536)
def safe_key(name: str) -> str:
    """A name that MLflow takes stays as it is. Any other is tidied and gets a hash of the original."""
    safe = re.sub(r"[^\w./ :-]", "_", name)
    if posixpath.normpath(safe) != safe or safe.startswith(("/", "..")) or safe == ".":
        safe = re.sub(r"[./]", "_", safe)
    return name if safe == name and len(name) <= _KEY_LIMIT else f"{safe[: _KEY_LIMIT - 9]}-{_digest(name)}"


def safe_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\\0")
    return text if len(text) <= _VALUE_LIMIT else f"{text[: _VALUE_LIMIT - 14]}... #{_digest(text)}"
