"""The errors that reach users as a sentence and an exit status, never as a traceback."""

import difflib
from collections.abc import Iterable

_MOST_OFFERED = 50
_LONGEST_WORD = 200


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the remedy. Exit status 2."""


class SettingError(InputError):
    """Bad input at a known key, which the reader of a sweep file turns into a file and a line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return encodable(f"{self.key:.300}: {self.problem}" if self.key else self.problem)


class SearchError(RuntimeError):
    """The search has no usable result or cannot go on. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the search, which saved what it could. Exit status 128 + the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class Skip(Exception):
    """Raise it for a configuration that is impossible. It is no error, cannot win, and is not counted as a trial."""


class RuledOut(Exception):
    """The model is outside the constraint on `parameters`, so it is not trained."""


def encodable(text: str, encoding: str = "utf-8") -> str:
    """With an escape for what cannot be written, such as the stand-ins for a file name's bytes that are not UTF-8."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or else the first of them."""
    words = sorted(each[:_LONGEST_WORD] for each in known)
    if close := difflib.get_close_matches(word[:_LONGEST_WORD], words, n=1):
        return f'Did you mean "{close[0]}"?'
    more = f" and {len(words) - _MOST_OFFERED:,} more" if len(words) > _MOST_OFFERED else ""
    return f"Choose from: {', '.join(words[:_MOST_OFFERED]) or '(none)'}{more}."


class UnreportedMetric(InputError):
    """The trial does not report the metric that would rank it."""

    @classmethod
    def among(cls, metric: str, task: str, reported: Iterable[str]) -> "UnreportedMetric":
        names = [name for name in reported if name == "weight_norm/total" or not name.startswith("weight_norm/")]
        close = difflib.get_close_matches(metric, names, n=1)
        hint = f' Did you mean "{close[0]}"?' if close else ""
        return cls(f'metric "{metric}" is not reported by {task}. It reports {", ".join(sorted(names))}.{hint}')
