"""A converted sweep as the text of a file that someone will go on to edit."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from latebloom.config.overrides import as_yaml
from latebloom.integrations.wandb.parameters import Group

_WIDTH = 120
_BARE = re.compile(r"(?!(?i:true|false|null|yes|no|on|off|y|n)$)(--|\.{0,2}/)?[A-Za-z_][\w./-]*", re.ASCII)


def sweep_text(keys: Mapping[str, Any], comments: Sequence[str]) -> str:
    sections = {key: Group(value) if isinstance(value, dict) else value for key, value in keys.items()}
    heading = [line for comment in comments for line in _comment(comment)]
    return "\n".join([*heading, "", *_block(sections, "")]) + "\n"


def printable(text: str) -> str:
    """With an escape for whatever would end a line or steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _comment(text: str) -> list[str]:
    lines = textwrap.wrap(printable(text), _WIDTH - 4, break_long_words=False, break_on_hyphens=False) or [""]
    return [f"# {lines[0]}".rstrip(), *(f"#   {line}" for line in lines[1:])]


def _block(group: Mapping[Any, Any], indent: str) -> Iterator[str]:
    for key, value in group.items():
        start = f"{indent}{_inline(key)}:"
        if isinstance(value, Group):
            yield start
            yield from _block(value, f"{indent}  ")
        elif isinstance(value, list) and len(f"{start} {_inline(value)}") > _WIDTH and value:
            yield start
            yield from (f"{indent}  - {_inline(item)}" for item in value)
        else:
            yield f"{start} {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return value if isinstance(value, str) and _BARE.fullmatch(value) else as_yaml(value)
