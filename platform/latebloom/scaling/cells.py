"""What the text of a cell means: a name, a number in either decimal convention, or nothing."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

DECIMAL_MARKS = (".", ",")
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "infinity"}
_SPACES = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_PLAIN = {mark: re.compile(rf"[+-]?[0-9]+(\{mark}[0-9]*)?([eE][+-]?[0-9]+)?") for mark in DECIMAL_MARKS}
_THOUSANDS_MARK = {".": ",", ",": "."}  # by decimal mark
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?"
    )
    for mark, group in _THOUSANDS_MARK.items()
}


def caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_name(text: str) -> str:
    """A column's name, whatever its letter case and the way its words are joined."""
    return re.sub(r"[\s_-]+", " ", caseless(text)).strip()


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.casefold() in _MISSING)


def parse_number(text: str, mark: str) -> float | None:
    """The number that this is when `mark` is the decimal mark, if any."""
    if _PLAIN[mark].fullmatch(text):  # Nearly all are, and this is several times quicker.
        return float(text.replace(",", "."))
    text = _SPACES.sub("", caseless(text).lstrip("'").replace("\N{MINUS SIGN}", "-"))
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(text.replace(_THOUSANDS_MARK[mark], "").replace(",", "."))


def has_mark(text: str) -> bool:
    """Whether the decimal mark could matter to what this means."""
    if not text.isascii():
        text = caseless(text)
    return "." in text or "," in text


def possible_marks(text: str) -> list[str]:
    """The decimal marks with which this is a number."""
    return [mark for mark in DECIMAL_MARKS if parse_number(text, mark) is not None]


def certain_marks(texts: Iterable[str]) -> Iterator[str]:
    """The decimal mark of each text that is a number with only one of them."""
    return (marks[0] for marks in map(possible_marks, texts) if len(marks) == 1)
