"""The command that resumes a sweep with wider ranges, and with the trials and the budget to search them."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from latebloom.config.document import Document
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.overrides import as_notation
from latebloom.config.space import Choice, Dimension, Range
from latebloom.config.space_changes import is_under, space_of, value_at
from latebloom.config.space_notation import kinds_in
from latebloom.config.sweep import MAX_TRIALS
from latebloom.config.validation import check
from latebloom.errors import InputError
from latebloom.results.edges import Edge
from latebloom.results.formatting import listed, short_key
from latebloom.storage.state import SweepState

_FEWEST_NEW_TRIALS = 8
_FRACTION = re.compile(r"drop|momentum|prob|frac|ratio|beta|smooth|gamma|rho|subsample|(^|[._])p$")


def widening_advice(state: SweepState, edges: list[tuple[Dimension, Edge]]) -> str | None:
    """A sentence that ends in the command. None if no range can grow."""
    wider = [override for dimension, edge in edges if (override := _wider(state.sweep, dimension, edge))]
    if not wider:
        return None
    overrides = [*wider, *_more_compute(state, wider)]
    when = " once this search has ended" if state.status == "running" else ""
    names = listed([short_key(override.partition("=")[0]) for override in wider])
    return how_to_resume(state, overrides, f"To search further in {names}{when}, keeping every trial")


def how_to_resume(state: SweepState, overrides: list[str], purpose: str) -> str:
    """Ends in the command of the last run with these overrides added."""
    if not state.environment.arguments:
        return f"{purpose}, add to the overrides of lb.search: {overrides!r}"
    source, *earlier = state.environment.arguments
    replaced = [override.partition("=")[0] for override in overrides]
    kept = [override for override in earlier if not is_under(override.partition("=")[0], replaced)]
    options = ["--dir", str(state.folder.parent), *state.environment.options]
    words = ["latebloom", "run", source, *kept, *overrides, *options]
    return f"{purpose}:\n{shlex.join(words)}"


def split_off_command(text: str) -> tuple[str, str]:
    """The words of `how_to_resume`, and its command. Any other text comes back whole, with no command."""
    prose, found, rest = text.partition(":\nlatebloom run ")
    return (f"{prose}:", f"latebloom run {rest}") if found else (text, "")


def can_widen(state: SweepState, dimension: Dimension, edge: Edge) -> bool:
    return _wider(state.sweep, dimension, edge) is not None


def _wider(sweep: Mapping[str, Any], dimension: Dimension, edge: Edge) -> str | None:
    notation = value_at(sweep, dimension.key)
    distribution = dimension.distribution
    if not isinstance(notation, Mapping) or (isinstance(distribution, Range) and not distribution.is_bounded):
        return None
    notation = dict(notation)
    kind = kinds_in(notation)[0]
    is_fraction = bool(_FRACTION.search(dimension.key.lower()))
    if isinstance(distribution, Choice):
        value = _next_choice(sorted(set(distribution.values)), edge, is_fraction)
        if value is None:
            return None
        notation[kind] = [*notation[kind], value] if edge == "upper" else [value, *notation[kind]]
        if weights := notation.get("weights"):
            notation["weights"] = [*weights, min(weights)] if edge == "upper" else [min(weights), *weights]
    else:
        low, high = notation[kind]
        end = _next_end(Range(low, high, distribution.log, distribution.integer, distribution.step), edge, is_fraction)
        if end is None:
            return None
        notation[kind] = [low, end] if edge == "upper" else [end, high]
    override = f"{dimension.key}={as_notation(notation)}"
    return override if override.isprintable() and _is_valid(sweep, override, dimension.key) else None


def _next_choice(ordered: list[float], edge: Edge, is_fraction: bool) -> float | None:
    """The next in the series, which goes by a difference or by a factor."""
    if len(ordered) < 3:
        return None
    third, second, last = ordered[-3:] if edge == "upper" else ordered[2::-1]
    is_even = math.isclose(last - second, second - third)
    value = last + (last - second) if is_even or min(second, last) <= 0 else last * last / second
    value = _within_bounds(value, last, is_fraction and ordered[-1] <= 1, may_pass_one=not is_fraction)
    value = round(value) if all(type(each) is int for each in ordered) else _short(value)
    return None if value in ordered or value <= 0 < last else value


def _next_end(spread: Range, edge: Edge, is_fraction: bool) -> float | None:
    """Half as wide again or, on a log scale, up to ten times as far."""
    end = spread.high if edge == "upper" else spread.low
    direction = 1 if edge == "upper" else -1
    if spread.log:
        value = end * min(spread.high / spread.low, 10) ** direction
    else:
        value = end + direction * (spread.high - spread.low) / 2
    is_fraction = is_fraction and spread.high <= 1
    value = _within_bounds(value, end, is_fraction, may_pass_one=spread.log and not is_fraction)
    step = spread.step or (1 if spread.integer else None)
    if step is None:
        return None if direction * (_short(value) - end) <= 0 else _short(value)
    value = end + direction * step * max(math.floor(abs(value - end) / step + 1e-9), 1)
    if (end > 0 and value <= 0) or (is_fraction and value >= 1):
        return None
    return round(value) if spread.integer else float(f"{value:.12g}")


def _within_bounds(value: float, end: float, is_fraction: bool, may_pass_one: bool) -> float:
    """The record does not hold what a task accepts, but a size stays above 0, and a probability below 1."""
    if value <= 0 < end:
        return end / 2
    if value >= 1 and (is_fraction or (end < 1 and not may_pass_one)):
        return (end + 1) / 2
    return value


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def _is_valid(sweep: Mapping[str, Any], override: str, key: str) -> bool:
    document = Document("", {"params": sweep["params"], "loop": sweep["loop"]})
    try:
        document.override(override)
        space = space_of(document.values)
        for dimension in space.dimensions:
            activating = {other: allowed[0] for other, allowed in dimension.when.items() if allowed}
            for unit in (0, 1) if dimension.key == key else ():
                point = space.middle({**activating, key: dimension.distribution.at(unit)})
                check(LoopSettings, space.configuration(point)["loop"], "loop")
    except InputError:
        return False
    return True


def _more_compute(state: SweepState, wider: list[str]) -> list[str]:
    search = state.sweep["search"]
    budget = search.get("budget", {})
    overrides = []
    if budget.get("time"):
        overrides.append(f"search.budget.time={math.ceil(max(budget['time'], state.search_seconds) * 1.5)}")
    if budget.get("worker_hours"):
        hours = max(budget["worker_hours"], state.worker_seconds / 3600) * 1.5
        overrides.append(f"search.budget.worker_hours={hours:.3g}")
    cells = _grid_size(state.sweep, wider)
    if search.get("trials") or not (overrides or cells):
        count = sum(not trial.is_skipped for trial in state.searched_trials)
        more = max(count // 2, _FEWEST_NEW_TRIALS, cells - _grid_size(state.sweep, []))
        overrides.append(f"search.trials={min(max(count + more, search.get('trials') or 0), MAX_TRIALS)}")
    elif cells and not overrides and cells == _grid_size(state.sweep, []):  # A range beside the grid has grown.
        overrides.append(f"search.trials={min(len(state.searched_trials) + cells, MAX_TRIALS)}")
    return overrides


def _grid_size(sweep: Mapping[str, Any], overrides: list[str]) -> int:
    """At most, as conditions are left aside. 0 without a grid."""
    document = Document("", {"params": sweep["params"], "loop": sweep["loop"]})
    for override in overrides:
        document.override(override)
    distributions = [dimension.distribution for dimension in space_of(document.values).dimensions]
    if sweep["search"].get("sampler") != "grid":
        distributions = [each for each in distributions if isinstance(each, Choice) and each.grid]
    return math.prod(each.count or 1 for each in distributions) if distributions else 0
