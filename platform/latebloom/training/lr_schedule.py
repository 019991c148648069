"""The learning-rate schedule, as a pure function of the step."""

import math
from collections.abc import Sequence

from latebloom.config.loop_settings import Segment


def multiplier(segments: Sequence[Segment], step: int, total_steps: int) -> float:
    """The factor on the optimizer's rate for the update that follows `step` earlier ones."""
    level, begin = 1.0, 0
    for index, segment in enumerate(segments):
        length = total_steps - begin if segment.steps is None else segment.steps
        # A first linear segment of a stated length is a warm-up from 0 to 1, unless it says otherwise.
        warm_up = index == 0 and segment.kind == "linear" and (segment.end == 1 or segment.end is None)
        warm_up = warm_up and segment.steps is not None
        start = segment.start if segment.start is not None else 0.0 if warm_up else level
        end = segment.end if segment.end is not None else 1.0 if warm_up and start < 1 else 0.0
        if step < begin + length or index == len(segments) - 1:
            return _within(segment.kind, start, end, step - begin, length, begin)
        level, begin = _within(segment.kind, start, end, length, length, begin), begin + length
    return level


def _within(kind: str, start: float, end: float, step: int, length: int, before: int) -> float:
    done = min(step / length, 1.0) if length > 0 else 1.0
    if kind == "linear":
        return start + (end - start) * done
    if kind == "cosine":
        return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
    if kind == "exponential":
        return start ** (1 - done) * end**done
    if kind == "inverse_sqrt":
        return start * math.sqrt(max(before, 1) / (max(before, 1) + step))
    return start
