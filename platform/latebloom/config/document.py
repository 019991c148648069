"""YAML 1.2 as plain values that remember their lines, with command-line overrides laid over them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.reader import ReaderError

from latebloom.config.values import copied, key_text
from latebloom.errors import InputError, SettingError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # once aliases are expanded
MAX_DEPTH = 32
_MAX_KEY_CHARACTERS = 20_000_000  # of all values' dotted keys together
_LONGEST_NUMBER = 5000  # characters
_CORE = "tag:yaml.org,2002:"
# ruamel.yaml skips one byte-order mark, and a tool that adds one to a marked file leaves two.
_DOUBLED_MARK = re.compile(rb"\A(\xef\xbb\xbf|\xff\xfe|\xfe\xff)\1")


@dataclass
class Document:
    name: str
    values: dict[Any, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # dotted key to "file:line"

    def __post_init__(self) -> None:
        self.values = copied(self.values)  # Overrides change them in place.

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
            raise InputError(f'"{text:.80}" is not an override. Write key=value, such as loop.epochs=4.')
        origin = f"override {text[:80]}"
        if len(path) > 2 * MAX_DEPTH:
            raise InputError(f"{origin}: nested over {MAX_DEPTH} deep. Flatten it.")
        self.set(key.strip(), _Reader(origin, numbered=False).read(value), origin)

    def set(self, key: str, value: Any, origin: str) -> None:
        """`key` is dotted, and `origin` says where the value comes from."""
        path = key.split(".")
        node: Any = self.values
        depth = 0
        while depth < len(path):
            if isinstance(node, list):
                if path[depth] not in map(str, range(len(node))):
                    raise InputError(f"{origin}: {'.'.join(path[:depth])} is a list of {len(node)}. Count from 0.")
                place, parts = int(path[depth]), 1
            else:
                place, parts = _find_key(node, path[depth:])
                if place not in node:
                    self.origins[".".join(path[: depth + 1])] = origin
            depth += parts
            if depth == len(path):
                node[place] = copied(value)
            else:
                child = node[place] if isinstance(node, list) else node.get(place)
                if not isinstance(child, dict | list):
                    node[place] = {}
                node = node[place]
        self.origins = {known: at for known, at in self.origins.items() if not known.startswith(key + ".")}
        self.origins[key] = origin


def _find_key(mapping: Mapping[Any, Any], path: list[str]) -> tuple[Any, int]:
    """The key that the path begins with, and how many of its parts that takes: a key may hold a dot, as 0.5 does."""
    by_text = {key_text(key): key for key in mapping}
    for parts in range(len(path), 0, -1):
        if (text := ".".join(path[:parts])) in by_text:
            return by_text[text], parts
    # A new key among numbers is a number too.
    if not all(isinstance(key, str) for key in mapping) and re.fullmatch(r"-?\d{1,100}|true|false|null", path[0]):
        return _Reader(path[0], numbered=False).read(path[0]), 1
    return path[0], 1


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


class _TooManyValues(Exception):
    def __init__(self, mark: Any) -> None:
        self.mark = mark


class _CountingComposer(Composer):
    """Stops at the limit, not at the end of the file."""

    _count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += not (isinstance(parent, MappingNode) and index is None)  # A key is no value.
        if self._count > MAX_VALUES:
            raise _TooManyValues(self.parser.peek_event().start_mark)
        return super().compose_node(parent, index)


def _count_quickly(source: str | bytes) -> None:
    """libyaml counts fifty times as fast as ruamel.yaml reads. It knows only YAML 1.1, so it judges nothing else."""
    import yaml

    count = 0.0
    weights = [1.0]  # of a node at each open level; half of a mapping's nodes are keys
    with suppress(yaml.YAMLError, ValueError, OverflowError):
        for event in yaml.parse(source, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.NodeEvent):
                count += weights[-1]
            if isinstance(event, yaml.CollectionStartEvent):
                weights.append(0.5 if isinstance(event, yaml.MappingStartEvent) else 1.0)
            elif isinstance(event, yaml.CollectionEndEvent):
                weights.pop()
            if count > MAX_VALUES:
                raise _TooManyValues(event.start_mark)
            if len(weights) > MAX_DEPTH + 1:
                return


def _kind(node: Any) -> str:
    return str(node.tag).removeprefix(_CORE)


class _Reader:
    def __init__(self, name: str, numbered: bool) -> None:
        self._name = name
        self._numbered = numbered
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH + 1  # The root counts as one.
        self._yaml.Composer = _CountingComposer
        self._values = 0
        self._key_characters = 0
        self._characters = 0
        self.origins: dict[str, str] = {}

    def _at(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if self._numbered and mark else self._name

    def read(self, source: str | bytes) -> Any:
        try:
            if len(source) > MAX_VALUES:
                _count_quickly(source)
            root = self._yaml.compose(source)
        except _TooManyValues as error:
            raise InputError(
                f"{self._at(error.mark)}: this is over the limit of {MAX_VALUES:,} values. "
                "Keep data in files that the task loads."
            ) from None
        except YAMLError as error:
            raise InputError(self._explain(error, source)) from None
        except (AssertionError, ValueError, OverflowError) as error:  # ruamel.yaml leaves these unexplained.
            raise InputError(self._explain_unmarked(error, source)) from None
        return None if root is None else self._value(root, ())

    def _explain_unmarked(self, error: Exception, source: str | bytes) -> str:
        text = source if isinstance(source, str) else source.decode(errors="replace")
        suspects = {
            r"%YAML +(?!1\.[12]\b)\S+": "is no version that can be read. Write %YAML 1.2, or remove the line.",
            r"\\U(?!000|0010)[0-9a-fA-F]{8}": "is no character. Put text with backslashes in single quotes.",
        }
        for pattern, problem in suspects.items():
            if found := re.search(pattern, text):
                line = text.count("\n", 0, found.start()) + 1
                where = f"{self._name}:{line}" if self._numbered else self._name
                return f"{where}: not valid YAML: {found[0]:.40} {problem}"
        return f"{self._name}: not valid YAML: {error!s:.200}. Check its % lines, tags and escapes."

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
        elif "'`'" in problem:
            hint = "Remove the ``` lines around text copied from a page, or quote the value."
        elif mark and "\xa0" in (mark.buffer or ""):
            hint = "It has no-break spaces, as text copied from a page does. Type plain ones."
        else:
            hint = "Check indentation, quotes and brackets."
        return f"{self._at(mark)}: not valid YAML: {' '.join(problem.split()):.300}. {hint}"

    def _value(self, node: Any, path: tuple[str, ...]) -> Any:
        self._values += 1
        if isinstance(node, ScalarNode):
            self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > 2 * MAX_BYTES or len(path) > MAX_DEPTH:
            raise InputError(
                f"{self._at(node.start_mark)}: with its aliases expanded this is over the limit of {MAX_VALUES:,} "
                f"values, 2 MB of text or {MAX_DEPTH} levels. Use fewer aliases."
            )
        self._key_characters += sum(map(len, path))
        if self._key_characters > _MAX_KEY_CHARACTERS:
            raise InputError(
                f"{self._at(node.start_mark)}: the dotted keys of its values come to over 20 MB, the limit. "
                "Use shorter keys."
            )
        kind = _kind(node)
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, path)
        if not isinstance(node, ScalarNode | MappingNode) and kind == "seq":
            items = []
            for index, item in enumerate(node.value):
                self.origins[".".join((*path, str(index)))] = self._at(item.start_mark)
                items.append(self._value(item, (*path, str(index))))
            return items
        return self._scalar(node, path)

    def _scalar(self, node: Any, path: tuple[str, ...]) -> Any:
        kind = _kind(node)
        is_argument = len(path) == 2 and path[0] == "command" and kind in ("int", "float", "bool", "null")
        # YAML 1.2 has no dates, and a command's 007 or 1.10 stays as it is written.
        if isinstance(node, ScalarNode) and (is_argument or kind in ("str", "timestamp", "merge", "value")):
            # JSON writes a character past U+FFFF as two escapes, which ruamel.yaml leaves apart.
            return node.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        where = f"{self._at(node.start_mark)}: {'.'.join(path):.200}"
        if not isinstance(node, ScalarNode) or kind not in ("int", "float", "bool", "null"):
            raise InputError(f"{where}: the tag {kind:.80} is not allowed, as a sweep file runs no code. Remove it.")
        if kind == "float" or len(node.value) <= _LONGEST_NUMBER:
            with suppress(ValueError, KeyError, IndexError, OverflowError):
                value = self._yaml.constructor.construct_object(node)
                str(value)  # Python refuses to write a number of over 4,300 digits.
                return value
        raise InputError(f"{where}: {node.value!r:.40} is not a readable {kind}. Quote it if it is text.")

    def _mapping(self, node: Any, path: tuple[str, ...]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}  # by each key, and by its text
        for key_node, value_node in node.value:
            at = self._at(key_node.start_mark)
            if not isinstance(key_node, ScalarNode):
                raise InputError(f"{at}: a key must be a word, not a list or a mapping. Check the braces.")
            if _kind(key_node) == "merge":
                sources = self._value(value_node, (*path, key_node.value))
                if not isinstance(sources, list):
                    sources = [sources]
                for source in reversed(sources):
                    if not isinstance(source, Mapping):
                        raise InputError(f"{at}: << merges mappings only. Point it at one.")
                    merged |= source
                continue
            key = self._scalar(key_node, path)
            text = key_text(key)
            dotted = ".".join((*path, text))
            if text in lines:
                raise InputError(f"{at}: {dotted}: repeats the key on line {lines[text]}. Keep one of the two.")
            if key in lines:
                raise InputError(f"{at}: {dotted}: to Python this is the key on line {lines[key]}. Quote one of them.")
            if "\xa0" in text and not key_node.style:
                raise InputError(f"{at}: {text.strip()}: has a no-break space in or before it. Type plain spaces.")
            lines[key] = lines[text] = key_node.start_mark.line + 1
            self.origins[dotted] = at
            own[key] = self._value(value_node, (*path, text))
        return merged | own
