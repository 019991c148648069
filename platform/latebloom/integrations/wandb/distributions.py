"""One of W&B's parameters, in the notation that draws the same values with the same chances."""

import math
from collections.abc import Mapping
from typing import Any

from latebloom.config.space_notation import as_constant
from latebloom.errors import SettingError, nearest
from latebloom.integrations.wandb.source import Source, as_number

_BOUNDS = ("min", "max")
# The keys that each distribution reads. The q_ forms also read q.
_KEYS = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_ROUNDABLE = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
_KEYS |= {f"q_{name}": (*_KEYS[name], "q") for name in _ROUNDABLE}
_IN_A_GRID = ("constant", "categorical", "categorical_w_probabilities", "int_uniform", "q_uniform")
_LARGEST_EXPONENT = 690


def convert_distribution(source: Source, key: str, given: Mapping[str, Any], is_grid: bool) -> Any:
    return _Parameter(source, key, given, is_grid).notation()


class _Parameter:
    def __init__(self, source: Source, key: str, given: Mapping[str, Any], is_grid: bool) -> None:
        self._source = source
        self._key = key
        self._given = given
        self._is_grid = is_grid

    def notation(self) -> Any:
        name = self._distribution()
        for extra in sorted(self._given.keys() - {"distribution", *_KEYS[name]}):
            self._source.note(f"{self._key}.{extra}", f"is left out, as {name} reads only {', '.join(_KEYS[name])}.")
        if self._is_grid and name not in _IN_A_GRID:
            raise SettingError(
                self._key, f"a grid cannot list {name}, in W&B or here. Give it values, or use method: random."
            )
        if name == "constant":
            return as_constant(self._required("value"))
        if name.startswith("categorical"):
            return self._choice()
        if name == "q_uniform" and self._is_grid:
            return self._grid_steps()
        drawn = self._numbers(name.removeprefix("q_"))
        if not name.startswith("q_"):
            return drawn
        step = self._positive("q")
        if isinstance(drawn, dict):
            return {**drawn, "round": step}
        return type(step)(drawn - math.remainder(drawn, step))

    def _distribution(self) -> str:
        name = self._given.get("distribution")
        if name is not None:
            if not isinstance(name, str) or name not in _KEYS:
                raise SettingError(f"{self._key}.distribution", f"W&B has no {name!r:.60}. {nearest(str(name), _KEYS)}")
            return name
        if "values" in self._given:
            return "categorical"
        if "value" in self._given:
            return "constant"
        if not self._given.keys() & _BOUNDS:
            raise SettingError(self._key, "needs value, values, min and max, a distribution, or nested parameters.")
        are_whole = [isinstance(self._number(end), int) for end in _BOUNDS]
        if all(are_whole):
            if self._number("max") - self._number("min") == 1 and not self._is_grid:
                self._source.note(self._key, "has whole bounds, so it takes just those two values, as in W&B.")
            return "int_uniform"
        if any(are_whole):
            self._source.note(self._key, "has only one whole bound, which W&B calls ambiguous. It is uniform here.")
        return "uniform"

    def _choice(self) -> Any:
        values = self._required("values")
        if not isinstance(values, list) or not values:
            raise SettingError(
                f"{self._key}.values", f"needs a list of one value or more, got {values!r:.80}. A constant is a value."
            )
        options = [as_constant(value) for value in values]
        given = self._given.get("probabilities")
        if given is None:
            return {"choice": options}
        key = f"{self._key}.probabilities"
        if self._is_grid:
            self._source.note(key, "is left out, as a grid tries every value.")
            return {"choice": options}
        weights = [as_number(each, key) for each in given] if isinstance(given, list) else []
        if len(weights) != len(values) or min(weights) < 0 or not any(weights):
            raise SettingError(key, f"needs a probability for each of the {len(values)} values, got {given!r:.80}.")
        if not math.isclose(sum(weights), 1, abs_tol=1e-5):
            self._source.note(key, f"they sum to {sum(weights):g}, not 1, so each counts as its part of that sum.")
        if not all(weights):
            self._source.note(key, "the values with a probability of 0 are left out.")
        drawn = [option for option, weight in zip(options, weights, strict=True) if weight]
        return {"choice": drawn, "weights": [weight for weight in weights if weight]}

    def _grid_steps(self) -> Any:
        """Unlike a draw from it, W&B's grid over q_uniform counts up from min and stops before max."""
        low, high = self._bounds()
        step = self._positive("q")
        is_whole = all(isinstance(number, int) for number in (low, high, step))
        if not math.isfinite((high - low) / step):
            raise SettingError(f"{self._key}.q", "gives too many values to list. Use a larger one.")
        count = max(math.ceil((high - low) / step), 1)
        last = low + (count - 1) * step
        last = last if is_whole else float(f"{last:.15g}")
        if last < high:
            self._source.note(self._key, f"ends at {last:g}, since W&B's grid leaves out max.")
        return {"int" if is_whole else "uniform": [low, last], "step": step} if count > 1 else last

    def _numbers(self, name: str) -> Any:
        if name == "beta":
            return {"uniform": [0, 1], "beta": [self._positive("a"), self._positive("b")]}
        if name in ("normal", "log_normal"):
            return {name.replace("_", ""): [self._number("mu", 0), self._positive("sigma")]}
        low, high = self._bounds()
        kind = {"int_uniform": "int", "uniform": "uniform"}.get(name, "loguniform")
        if name == "int_uniform":
            if low % 1 or high % 1:
                raise SettingError(self._key, f"int_uniform needs whole bounds, got {low} and {high}. Or use uniform.")
            low, high = int(low), int(high)
        elif name in ("log_uniform", "inv_log_uniform"):
            low, high = self._from_exponents(name, low, high)
        elif kind == "loguniform" and low <= 0:
            raise SettingError(f"{self._key}.min", f"{name} needs min > 0, got {low}. Try 1.0e-6.")
        if low == high:
            self._source.note(self._key, "min equals max, so it is a constant.")
            return low if kind == "int" else float(low)
        return {kind: [low, high]}

    def _from_exponents(self, name: str, low: float, high: float) -> tuple[float, float]:
        if max(abs(low), abs(high)) > _LARGEST_EXPONENT:
            raise SettingError(
                self._key, f"{name} takes its bounds as powers of e, and these overflow. For values use {name}_values."
            )
        ends = (math.exp(low), math.exp(high)) if name == "log_uniform" else (math.exp(-high), math.exp(-low))
        if low > 0:
            self._source.note(
                self._key,
                f"{name} takes its bounds as powers of e, so this runs from {ends[0]:.6g} to {ends[1]:.6g}, as in W&B. "
                f"If you meant the values themselves, write loguniform: [{low}, {high}].",
            )
        return ends

    def _bounds(self) -> tuple[float, float]:
        low, high = self._number("min"), self._number("max")
        if low > high:
            raise SettingError(self._key, f"has min {low} above max {high}. Swap them.")
        return low, high

    def _required(self, name: str) -> Any:
        if name not in self._given:
            raise SettingError(self._key, f"has no {name}, which its distribution needs. Add it.")
        return self._given[name]

    def _number(self, name: str, default: float | None = None) -> float:
        given = self._required(name) if default is None else self._given.get(name, default)
        return as_number(given, f"{self._key}.{name}")

    def _positive(self, name: str) -> float:
        number = self._number(name, 1)
        if number <= 0:
            raise SettingError(f"{self._key}.{name}", f"needs a number above 0, got {number}.")
        return number
