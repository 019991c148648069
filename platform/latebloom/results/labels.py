"""Short names for a parameter's values that never make two of them look alike."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from latebloom.config.values import identity
from latebloom.errors import encodable
from latebloom.storage.trial_state import TrialState

LONGEST = 40
_LEAD_IN = 12
_WORD = re.compile(r"(?<![^\W_])[^\W_]")


def distinct_labels(values: Sequence[Any], longest: int = LONGEST) -> list[str]:
    """One for each of these different values. A long one loses its middle, or the part that others share."""
    texts = [_text(value) for value in values]
    labels = [_shortened(value, text, longest) for value, text in zip(values, texts, strict=True)]
    for label, count in Counter(labels).items():
        if count > 1:
            alike = [place for place, each in enumerate(labels) if each == label]
            columns = zip(*(texts[place] for place in alike), strict=False)
            shared = len(list(takewhile(lambda characters: len(set(characters)) == 1, columns)))
            for place in alike:
                labels[place] = _from_difference(texts[place], shared, longest)
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} #{place + 1}" for place, label in enumerate(labels)]


def point_cells(trials: Sequence[TrialState], keys: Iterable[str], longest: int = LONGEST) -> list[list[str]]:
    """A row for each trial, with its value of each key. A key that it lacks leaves a blank."""
    rows: list[list[str]] = [[] for _ in trials]
    for key in keys:
        values = {identity(trial.point[key]): trial.point[key] for trial in trials if key in trial.point}
        if len(values) > 12 and all(isinstance(value, float) for value in values.values()):
            labels = {name: f"{value:.4g}" for name, value in values.items()}  # Draws from a range may well be close.
        else:
            labels = dict(zip(values, distinct_labels(list(values.values()), longest), strict=True))
        for row, trial in zip(rows, trials, strict=True):
            row.append(labels[identity(trial.point[key])] if key in trial.point else "")
    return rows


def _text(value: Any) -> str:
    return "null" if value is None else encodable(str(value))


def _shortened(value: Any, text: str, longest: int) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if len(text) <= longest:
        return text
    head = (longest - 1) // 2
    return f"{text[:head]}…{text[head + 1 - longest :]}"


def _from_difference(text: str, shared: int, longest: int) -> str:
    """From the beginning of a word a little before the first character that differs."""
    if len(text) <= longest:
        return text
    earliest = max(min(shared - _LEAD_IN, len(text) - longest + 1), 0)
    word = _WORD.search(text, earliest, shared + 1)
    begin = word.start() if word else earliest
    rest = f"…{text[begin:]}" if begin else text
    return rest if len(rest) <= longest else f"{rest[: longest - 1]}…"
