"""Which configuration `check` tries: the middle one, unless the code skips it."""

from collections.abc import Callable
from typing import TypeVar

from latebloom.config.space import Point
from latebloom.config.sweep import Sweep
from latebloom.errors import RuledOut, SearchError, Skip
from latebloom.samplers.random import Random

Outcome = TypeVar("Outcome")

_MOST_TRIES = 30


def try_a_possible_point(sweep: Sweep, attempt: Callable[[Point], Outcome]) -> tuple[Outcome, str | None]:
    """Also gives a sentence on which point it was, if that is not the middle."""
    try:
        return attempt(sweep.space.middle()), None
    except (Skip, RuledOut) as ruling:
        why = str(ruling).rstrip(".")
    sampler = Random(sweep.space, sweep.search.seed)
    for index in range(_MOST_TRIES if sweep.space.dimensions else 0):
        point = sampler.sample(index, {}, [])
        try:
            outcome = attempt(point)
        except (Skip, RuledOut):
            continue
        values = ", ".join(f"{key.removeprefix('params.')}={value!r:.40}" for key, value in point.items())
        return outcome, f"The middle configuration is ruled out ({why}), so {values} stands in for it here."
    raise SearchError(f"every configuration that was tried is ruled out, such as the middle one ({why}).")
