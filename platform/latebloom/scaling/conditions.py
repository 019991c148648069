"""`--where`: the conditions that choose a table's rows."""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from latebloom.errors import InputError, nearest
from latebloom.scaling.cells import caseless
from latebloom.scaling.sheet import Sheet

_LABELS_OFFERED = 30
_CONDITION = re.compile(r"\s*([^<>=!]*[^<>=!\s])\s*(<=|>=|!=|==|=|<|>)\s*([^<>=\s].*?)\s*")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    column: str
    sign: str
    value: str


def read_conditions(where: str | Sequence[str]) -> list[Condition]:
    return [_condition(text) for text in ([where] if isinstance(where, str) else where)]


def choose_rows(sheet: Sheet, conditions: Sequence[Condition], scale: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows that meet the conditions on other columns than those of `scale`, and the rows that meet all.

    The larger runs that only a condition on size or data leaves out can test a law.
    """
    on_scale = []
    alike = np.ones(sheet.length, bool)
    for condition in conditions:
        if sheet.find(condition.column) in scale:
            on_scale.append(condition)
        else:
            alike = _matching(sheet, alike, condition)
    chosen = alike
    for condition in on_scale:
        chosen = _matching(sheet, chosen, condition)
    return alike, chosen


def _condition(text: str) -> Condition:
    if not (found := _CONDITION.fullmatch(text)):
        raise InputError(
            f'--where "{text}" is not a column, one of = != < <= > >=, and a value. '
            "Try --where 'params<1e9', and repeat the option for each condition."
        )
    return Condition(found[1], found[2].replace("==", "="), found[3].strip("'\""))


def _matching(sheet: Sheet, rows: np.ndarray, condition: Condition) -> np.ndarray:
    name, sign, value = condition
    column = sheet.find(name)
    option = f"--where '{name}{sign}{value}'"
    equality = sign in ("=", "!=")
    try:
        number = float(value)
    except ValueError:
        if not equality:
            raise InputError(f'{option}: {sign} needs a number such as 1e9 or 0.5, got "{value}".') from None
        number = math.nan

    def spelled_alike() -> np.ndarray:
        wanted = caseless(value)
        return np.fromiter((caseless(text) == wanted for text in sheet.texts(column, rows)), bool)

    if math.isnan(number):
        holds = spelled_alike()
        letters = _alphanumeric(value)
        others = zip(sheet.texts(column, rows), holds.data, strict=True)
        near = next((text for text, held in others if not held and _alphanumeric(text) == letters), None)
        if near is not None:
            sheet.notes.append(f"{option} takes {near!r} for another value. If it is the same, correct the table.")
    else:
        compare = operator.eq if equality else _COMPARE[sign]
        try:
            holds = compare(np.fromiter(sheet.numbers(column, rows), float), number)
        except InputError:
            # A column of labels may hold one that looks like a number.
            if not equality or not (holds := spelled_alike()).any():
                raise
    matching = rows.copy()
    matching[rows] = ~holds if sign == "!=" else holds
    if not matching.any():
        hint = nearest(value, _first_labels(sheet.texts(column, rows))) if sign == "=" else "Loosen it."
        raise InputError(f"{option} leaves no rows of {sheet.source}. {hint}")
    return matching


def _first_labels(texts: Iterator[str]) -> set[str]:
    labels = set()
    for text in filter(None, texts):
        labels.add(text)
        if len(labels) == _LABELS_OFFERED:
            break
    return labels


@lru_cache(maxsize=256)  # A column of labels repeats a few.
def _alphanumeric(text: str) -> str:
    return re.sub(r"[\W_]", "", caseless(text))
