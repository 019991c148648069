"""YAML 1.2 as plain values that remember their lines, with command-line overrides laid over them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.reader import ReaderError

from latebloom.errors import InputError, SettingError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # once aliases are expanded
MAX_DEPTH = 32
_CORE = "tag:yaml.org,2002:"
# ruamel.yaml skips one byte-order mark, and a tool that adds one to a marked file leaves two.
_DOUBLED_MARK = re.compile(rb"\A(\xef\xbb\xbf|\xff\xfe|\xfe\xff)\1")


@dataclass
class Document:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # dotted key to "file:line"

    def locate(self, error: SettingError) -> InputError:
        """The same error, led by the place of its key or of the nearest key above."""
        key = error.key
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return InputError(f"{self.origins.get(key, self.name)}: {error}")

    def override(self, text: str) -> None:
        key, equals, value = text.partition("=")
        path = key.strip().split(".")
        if not equals or not all(path):
            raise InputError(f'"{text}" is not an override. Write key=value, such as loop.epochs=4.')
        origin = f"override {text[:80]}"
        node: Any = self.values
        for depth, part in enumerate(path):
            place: Any = part
            if isinstance(node, list):
                if not (part.isdecimal() and int(part) < len(node)):
                    raise InputError(f"{origin}: {'.'.join(path[:depth])} is a list of {len(node)}. Count from 0.")
                place = int(part)
            elif part not in node:
                self.origins[".".join(path[: depth + 1])] = origin
            if depth == len(path) - 1:
                node[place] = _Reader(origin, numbered=False).read(value)
            else:
                child = node[place] if isinstance(node, list) else node.get(place)
                if not isinstance(child, dict | list):
                    node[place] = {}
                node = node[place]
        key = ".".join(path)
        self.origins = {known: at for known, at in self.origins.items() if not known.startswith(key + ".")}
        self.origins[key] = origin


def read_document(path: Path, shown: str) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown}: cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{shown} is over 1 MB, the limit for a sweep file. Keep data in files that the task loads.")
    reader = _Reader(shown, numbered=True)
    values = reader.read(_DOUBLED_MARK.sub(rb"\1", raw))
    if not isinstance(values, dict):
        raise InputError(f"{shown}:1: a sweep file holds keys such as task and params. `latebloom init` writes one.")
    return Document(shown, values, reader.origins)


class _Reader:
    def __init__(self, name: str, numbered: bool) -> None:
        self._name = name
        self._numbered = numbered
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH + 1  # The root counts as one.
        self._values = 0
        self._characters = 0
        self.origins: dict[str, str] = {}

    def _at(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if self._numbered and mark else self._name

    def read(self, source: str | bytes) -> Any:
        try:
            root = self._yaml.compose(source)
        except YAMLError as error:
            raise InputError(self._explain(error, source)) from None
        return None if root is None else self._value(root, ())

    def _explain(self, error: YAMLError, source: str | bytes) -> str:
        # A ReaderError names the codec that failed, or "unicode" for a character that YAML forbids.
        if isinstance(error, ReaderError) and error.encoding != "unicode" and isinstance(source, bytes):
            line = source.count(b"\n", 0, error.position) + 1
            return f"{self._name}:{line}: byte {error.character:#x} is not UTF-8. Save the file as UTF-8."
        mark = getattr(error, "problem_mark", None)
        if isinstance(error, MaxDepthExceededError):
            return f"{self._at(mark)}: nested over {MAX_DEPTH} deep. Flatten it."
        problem = str(getattr(error, "problem", None) or error)
        if "\\t" in problem:
            hint = "Indent with spaces, not tabs."
        elif mark and "\xa0" in mark.buffer:
            hint = "It has no-break spaces, as text copied from a page does. Type plain ones."
        else:
            hint = "Check indentation, quotes and brackets."
        return f"{self._at(mark)}: not valid YAML: {' '.join(problem.split())}. {hint}"

    def _value(self, node: Any, path: tuple[str, ...]) -> Any:
        self._values += 1
        if isinstance(node, ScalarNode):
            self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > 2 * MAX_BYTES or len(path) > MAX_DEPTH:
            raise InputError(
                f"{self._at(node.start_mark)}: with its aliases expanded this is over the limit of {MAX_VALUES:,} "
                f"values, 2 MB of text or {MAX_DEPTH} levels. Use fewer aliases."
            )
        kind = str(node.tag).removeprefix(_CORE)
        where = f"{self._at(node.start_mark)}: {'.'.join(path)}"
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, path)
        if not isinstance(node, ScalarNode | MappingNode) and kind == "seq":
            for index, item in enumerate(node.value):
                self.origins[".".join((*path, str(index)))] = self._at(item.start_mark)
            return [self._value(item, (*path, str(index))) for index, item in enumerate(node.value)]
        if isinstance(node, ScalarNode) and kind in ("str", "timestamp", "merge", "value"):
            return node.value
        if isinstance(node, ScalarNode) and kind in ("int", "float", "bool", "null"):
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise InputError(
                    f"{where}: {node.value!r:.40} is not a readable {kind}. Quote it if it is text."
                ) from None
        raise InputError(f"{where}: the tag {node.tag} is not allowed, as a sweep file runs no code. Remove it.")

    def _mapping(self, node: Any, path: tuple[str, ...]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            at = self._at(key_node.start_mark)
            if not isinstance(key_node, ScalarNode):
                raise InputError(f"{at}: a key must be a word, not a list or a mapping. Check the braces.")
            key = key_node.value
            if str(key_node.tag) == _CORE + "merge":
                sources = self._value(value_node, (*path, key))
                if not isinstance(sources, list):
                    sources = [sources]
                for source in reversed(sources):
                    if not isinstance(source, Mapping):
                        raise InputError(f"{at}: << merges mappings only. Point it at one.")
                    merged |= source
                continue
            dotted = ".".join((*path, key))
            if key in own:
                raise InputError(f"{at}: {dotted}: repeats the key on line {lines[key]}. Keep one of the two.")
            if "\xa0" in key:
                raise InputError(f"{at}: {key.strip()}: has a no-break space in or before it. Type plain spaces.")
            lines[key] = key_node.start_mark.line + 1
            self.origins[dotted] = at
            own[key] = self._value(value_node, (*path, key))
        return merged | own
