"""How large each step of a ladder is: in parameters and samples or, failing that, by the numbers that it sets."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space_changes import is_number
from latebloom.config.sweep import Sweep
from latebloom.ladder.measuring import Measurements

_LENGTH_KEYS = ("loop.epochs", "loop.steps_per_epoch", "loop.max_steps", "loop.max_seconds")
_AMOUNT_OF_DATA = re.compile(r"step|epoch|iter|token|sample|example|rows|data|train|frac|batch(es|_?size)?$")
_BATCH_SIZE = re.compile(r"batch(_?size)?$")
_STEPS = re.compile(r"step|iter|batches")
_NO_SCALE = re.compile(r"seed|warm|eval|log|save|worker|fold")


@dataclass(frozen=True)
class Axis:
    unit: str
    amounts: list[float]  # for each sweep


@dataclass(frozen=True)
class Scales:
    """Without a number that grows, there are no amounts, and the steps' order is the file's."""

    size: Axis
    data: Axis
    warnings: list[str]

    def of(self, index: int) -> tuple[float | None, float | None]:
        return (self.size.amounts[index], self.data.amounts[index]) if self.size.amounts else (None, None)


def find_scales(sweeps: Sequence[Sweep], measured: Measurements, has_target: bool) -> Scales:
    """`sweeps` are the steps and then any target."""
    varied = _varied_values(sweeps)
    size_keys = [key for key, values in varied.items() if _is_size(key, values)]
    data_keys = [key for key in varied if _is_data(key)]
    if not _counts_steps(sweeps[0]):  # An epoch has as many samples in batches of any size.
        data_keys = [key for key in data_keys if not _BATCH_SIZE.search(_name(key))]
    size = _product(size_keys, varied, len(sweeps))
    data = _product(data_keys, varied, len(sweeps))
    warnings = []
    if measured.samples:
        data = Axis("samples", list(map(float, measured.samples)))
    if len(set(measured.parameters)) == 1 and size_keys:
        warnings.append(
            f"The model has {measured.parameters[0]:,} parameters in every step, although the ladder changes "
            f"{size.unit}. If that should set its size, see that the task reads it under that name."
        )
    elif measured.parameters:
        size = Axis("parameters", list(map(float, measured.parameters)))
    if measured.obstacle:
        warnings.append(
            f"The model could not be built on the meta device to count its parameters ({measured.obstacle}), "
            "so the numbers that the steps set stand for their sizes."
        )
    if len(sweeps) > 1 and len(set(zip(size.amounts, data.amounts, strict=True))) == 1:
        warnings.append(
            "No number tells how much larger each step is, so they run in the file's order, each reuses the best "
            "values of the last, and nothing is forecast. Let the steps set a number, such as a width."
        )
        return Scales(Axis(size.unit, []), Axis(data.unit, []), warnings)
    work = [each * amount for each, amount in zip(size.amounts, data.amounts, strict=True)]
    if has_target and work[-1] <= max(work[:-1]):
        warnings.append("The target is no larger than the largest step. See that ladder.target sets every size.")
    if measured.samples and len(set(measured.samples)) == 1:
        warnings += _unheeded_lengths(varied)
    return Scales(size, data, warnings)


def _unheeded_lengths(varied: dict[str, list[Any]]) -> list[str]:
    return [
        f"Every step trains on as many samples, as a bare {name} is a parameter. To set the length, write loop.{name}."
        for name in (key.removeprefix("loop.") for key in _LENGTH_KEYS)
        if f"params.{name}" in varied
    ]


def _counts_steps(sweep: Sweep) -> bool:
    settings = flattened({**sweep.configuration(sweep.space.middle()), "task_args": sweep.task_args})
    return any(_STEPS.search(_name(key)) and _is_data(key) and value for key, value in settings.items())


def _varied_values(sweeps: Sequence[Sweep]) -> dict[str, list[Any]]:
    """The keys that are searched nowhere, and that are numbers above 0 which differ between the sweeps."""
    searched = {dimension.key for sweep in sweeps for dimension in sweep.space.dimensions}
    settings = [flattened({**each.configuration(each.space.middle()), "task_args": each.task_args}) for each in sweeps]
    varied = {}
    for key in settings[0]:
        values = [each.get(key) for each in settings]
        if key not in searched and all(is_number(value) and 0 < value < math.inf for value in values):
            varied[key] = values
    return {key: values for key, values in varied.items() if len(set(values)) > 1}


def _name(key: str) -> str:
    return key.partition(".")[2].lower()


def _is_data(key: str) -> bool:
    if key.startswith("loop."):
        return key in _LENGTH_KEYS
    return bool(_AMOUNT_OF_DATA.search(_name(key))) and not _NO_SCALE.search(_name(key))


def _is_size(key: str, values: list[Any]) -> bool:
    """A rate or a probability that the steps set is none."""
    if key.startswith("loop.") or _is_data(key) or _NO_SCALE.search(_name(key)):
        return False
    return max(values) > 1


def _product(keys: list[str], varied: dict[str, list[Any]], count: int) -> Axis:
    unit = " x ".join(key.removeprefix("params.") for key in keys) or "constant"
    return Axis(unit, [float(math.prod(varied[key][index] for key in keys)) for index in range(count)])
