"""Reads a metric from a line of output, where the user's pattern says that its number stands."""

import itertools
import re
from contextlib import suppress

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# What ([\d.]+) and the like overlook. To pass over such a line would shift the epochs, or hide a divergence.
_UNFORESEEN = r"(-[\d.]+(?:[eE][-+]?\d+)?|[\d.]+[eE][-+]?\d+|-?(?i:nan|inf)\b)"
_PUNCTUATION = ".,;:%)]}|"


class NoNumber(ValueError):
    """Holds the text that a pattern has caught."""


class MetricPattern:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._widened = _widened(pattern)

    def read(self, line: str) -> float | None:
        """None if the line does not match."""
        match = self._pattern.search(line) or self._widened.search(line)
        if match is None:
            return None
        caught = str(match[1]).rstrip(_PUNCTUATION)
        whole = _NUMBER.match(line, max(match.start(1), 0))
        if whole and whole[0].startswith(caught):  # as when the parentheses leave out an exponent
            caught = whole[0]
        try:
            return float(caught)
        except ValueError:
            raise NoNumber(match[1]) from None


def _widened(pattern: str) -> re.Pattern[str]:
    """With `_UNFORESEEN` in place of its one group: the piece that is a group itself, and leaves none behind."""
    openings = [found.start() for found in re.finditer(r"\((?!\?)|\(\?P<", pattern)]
    closings = [found.end() for found in re.finditer(r"\)", pattern)]
    for start, end in itertools.product(openings, closings):
        before, after = pattern[:start], pattern[end:]
        with suppress(re.error):
            if re.compile(pattern[start:end]).groups == 1 and re.compile(f"{before}(?:){after}").groups == 0:
                return re.compile(before + _UNFORESEEN + after)
    return re.compile(pattern)
