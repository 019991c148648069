"""A W&B sweep file, with its values typed as W&B types them, and the notes on what its conversion changes."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from latebloom.config.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES, Document, read_document
from latebloom.config.values import key_text
from latebloom.errors import InputError, SettingError

_CORE = "tag:yaml.org,2002:"
_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", re.ASCII)
_ONLY_IN_YAML_1_1 = re.compile(r"(?i:yes|no|on|off)|[-+]?0[0-7_]+|[-+]?\d[\d_]*(:\d+)+(\.\d*)?")
_LONGEST_NUMBER = 4000  # characters
_LONGEST_PATH = 500  # characters, of a key together with those above it


@dataclass
class Source:
    document: Document
    notes: list[str] = field(default_factory=list)

    def get(self, key: str) -> Any:
        return self.document.values.get(key)

    def note(self, key: str, text: str) -> None:
        note = f"{key:.200}: {text}"
        if note not in self.notes[-1:]:
            self.notes.append(note)


def as_number(given: Any, key: str) -> float:
    number = given
    if isinstance(given, str):  # Only a number can be meant here, so quotes change nothing.
        with suppress(ValueError):
            number = float(given)
            number = int(given)
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e300:
        raise SettingError(key, f"needs a finite number, such as 8 or 0.001, got {given!r:.80}.")
    return number


def read_source(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Name a W&B sweep file.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a sweep file. Keep data in files that the script loads.")
    try:
        root = yaml.compose(raw, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        read_document(path, str(path))  # It explains whatever is wrong in every version of YAML.
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"{path}: not valid YAML 1.1, which W&B reads: {problem:.300}. Correct that.") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}:1: a W&B sweep file holds keys such as program, method and parameters.")
    source = Source(Document(str(path)))
    source.document.values = _Reader(source).value(root, ())
    return source


class _Reader:
    """W&B's client reads YAML 1.1 and passes it through JSON, and its server then takes 1e-4 for a number."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._constructor = yaml.constructor.SafeConstructor()
        self._values = 0
        self._characters = 0

    def _at(self, node: yaml.Node) -> str:
        return f"{self._source.document.name}:{node.start_mark.line + 1}"

    def value(self, node: yaml.Node, path: tuple[str, ...], depth: int = 0) -> Any:
        self._values += 1
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
        if self._values > 2 * MAX_VALUES or self._characters > 2 * MAX_BYTES or depth > MAX_DEPTH:
            raise InputError(
                f"{self._at(node)}: with its aliases expanded this is over the limit of {MAX_VALUES:,} values, "
                f"2 MB of text or {MAX_DEPTH} levels. Use fewer aliases."
            )
        kind = node.tag.removeprefix(_CORE)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            items = []
            for index, item in enumerate(node.value):
                self._source.document.origins[".".join((*path, str(index)))] = self._at(item)
                items.append(self.value(item, (*path, str(index)), depth + 1))
            return items
        if not isinstance(node, yaml.ScalarNode):
            raise self._unknown_tag(node)
        if path[:1] == ("parameters",) and kind == "str" and not node.style and _EXPONENT_FORM.fullmatch(node.value):
            if "value" in path or "values" in path:
                self._source.note(
                    _without_indices(path), "a value in the form of 1e-4 is read as a number. Quote it if it is text."
                )
            return float(node.value)
        return self._scalar(node, path)

    def _scalar(self, node: yaml.ScalarNode, path: tuple[str, ...]) -> Any:
        kind = node.tag.removeprefix(_CORE)
        if kind in ("str", "timestamp", "value"):
            # JSON writes a character past U+FFFF as two escapes, which PyYAML leaves apart.
            return node.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if kind not in ("int", "float", "bool", "null"):
            raise self._unknown_tag(node)
        unreadable = InputError(f"{self._at(node)}: {node.value!r:.40} is no readable {kind}. Quote it if it is text.")
        if len(node.value) > _LONGEST_NUMBER:
            raise unreadable
        try:
            value = self._constructor.construct_object(node)
            text = str(value)
        except (ValueError, KeyError, IndexError, OverflowError):
            raise unreadable from None
        if _ONLY_IN_YAML_1_1.fullmatch(node.value):
            self._source.note(
                _without_indices(path), f"{node.value} is read as {text}, as in W&B. Quote it if it is text."
            )
        return value

    def _unknown_tag(self, node: yaml.Node) -> InputError:
        tag = node.tag.removeprefix(_CORE)
        return InputError(
            f"{self._at(node)}: the tag {tag:.80} is not allowed, as a sweep holds plain data. Remove it."
        )

    def _mapping(self, node: yaml.MappingNode, path: tuple[str, ...], depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            at = self._at(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{at}: a key must be a word, not a list or a mapping. Check the braces.")
            if key_node.tag == f"{_CORE}merge":
                found = self.value(value_node, path, depth)
                for mapping in reversed(found if isinstance(found, list) else [found]):
                    if not isinstance(mapping, dict):
                        raise InputError(f"{at}: << merges mappings only. Point it at one.")
                    merged |= mapping
                continue
            key = key_text(self._scalar(key_node, (*path, key_node.value)))
            if "\xa0" in key and not key_node.style:
                raise InputError(f"{at}: {key.strip():.80}: has a no-break space in or before it. Type plain spaces.")
            self._characters += len(key)
            dotted = ".".join((*path, key))
            if len(dotted) > _LONGEST_PATH:
                raise InputError(f"{at}: {dotted:.40}...: is over {_LONGEST_PATH} characters long. Use shorter keys.")
            if key in own:
                self._source.note(dotted, "is given twice. The last one counts, as in W&B.")
            self._source.document.origins[dotted] = at
            own[key] = self.value(value_node, (*path, key), depth)
        # W&B sorts keys, which decides the order of the flags and of a grid's cells.
        return dict(sorted((merged | own).items()))


def _without_indices(path: tuple[str, ...]) -> str:
    return ".".join(part for part in path if not part.isdigit())
