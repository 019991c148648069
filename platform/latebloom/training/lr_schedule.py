"""The learning-rate schedule, as a pure function of the step."""

import math
from collections.abc import Sequence

from latebloom.config.loop_settings import Segment


def multiplier(segments: Sequence[Segment], step: int, total_steps: int) -> float:
    """The factor on the optimizer's rate for the update that follows `step` earlier ones."""
    level = 1.0  # where the previous segment ended
    first_step = 0
    for index, segment in enumerate(segments):
        length = total_steps - first_step if segment.steps is None else segment.steps
        start, end = _endpoints(segment, level, is_first=index == 0)
        if step < first_step + length or index == len(segments) - 1:
            return _within(segment.kind, start, end, step - first_step, length, first_step)
        level = _within(segment.kind, start, end, length, length, first_step)
        first_step += length
    return level


def _endpoints(segment: Segment, level: float, is_first: bool) -> tuple[float, float]:
    # A first linear segment of a stated length is a warm-up from 0 to 1, unless it says otherwise.
    warm_up = is_first and segment.kind == "linear" and segment.steps is not None and segment.end in (1, None)
    start = segment.start
    if start is None:
        start = 0.0 if warm_up else level
    end = segment.end
    if end is None:
        end = 1.0 if warm_up and start < 1 else 0.0
    return start, end


def _within(kind: str, start: float, end: float, step: int, length: int, earlier_steps: int) -> float:
    done = min(step / length, 1.0) if length > 0 else 1.0
    if kind == "linear":
        return start + (end - start) * done
    if kind == "cosine":
        return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
    if kind == "exponential":
        return start ** (1 - done) * end**done
    if kind == "inverse_sqrt":
        return start * math.sqrt(max(earlier_steps, 1) / (max(earlier_steps, 1) + step))
    return start
