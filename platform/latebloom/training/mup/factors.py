"""From a survey to each tensor's factors at one width."""

import math
from collections.abc import Mapping
from dataclasses import replace

from latebloom.errors import SettingError
from latebloom.training.mup.initial_weights import power_of
from latebloom.training.mup.rules import TensorScaling, role_of
from latebloom.training.mup.survey import Survey
from latebloom.training.mup.tensor_growth import Shape
from latebloom.training.mup.widths import Widths
from latebloom.training.weights import uncompiled_name


class Factors:
    def __init__(self, survey: Survey, widths: Widths, shapes: Mapping[str, Shape], groups: Mapping[str, int]) -> None:
        self._survey = survey
        self._widths = widths
        self._shapes = shapes
        self.tensors: dict[str, TensorScaling] = {}
        self.readouts: dict[str, float] = {}  # by module: a factor on its input that no tensor can take
        for name, growth in survey.tensors.items():
            fan_in, fan_out = growth.fans(shapes[name], groups[name])
            other_in, other_out = growth.other_fans
            role = growth.role
            if (fan_in != 1 and other_in == 1) or (fan_out != 1 and other_out == 1):  # The model rounds this size.
                role = role_of(fan_in != 1 or other_in != 1, fan_out != 1 or other_out != 1, len(shapes[name]) > 1)
            self.tensors[name] = TensorScaling(role, fan_in, fan_out)
        for name, growth in survey.tensors.items():
            self._multiply(name, self._extrapolated(name, growth.gain))
        self._scale_tied_readouts()

    def growths(self, name: str) -> list[tuple[float, float]]:
        """Sizes that a tensor's numbers may follow, the likeliest first: each at the other width and at this one."""
        survey = self._survey
        layer, _, own_name = name.rpartition(".")
        weight = f"{layer}.{own_name.replace('bias', 'weight')}".removeprefix(".")
        weight = weight if weight in survey.tensors else name
        growth = survey.tensors[weight]
        scaling = self.tensors[weight]
        sizes = list(zip(growth.other_fans, (scaling.fan_in, scaling.fan_out), strict=True))
        sizes += [
            (survey.other_widths[key] / base, self._widths[key] / base) for key, base in survey.base_widths.items()
        ]
        base_sum, other_sum, own_sum = (sum(shape[:2]) or 1 for shape in (*growth.shapes, self._shapes[weight]))
        sizes.append((other_sum / base_sum, own_sum / base_sum))  # Xavier's
        return [(other, own) for other, own in sizes if other != 1]

    def _extrapolated(self, name: str, gain: float) -> float:
        other, own = self.growths(name)[0]
        return own ** power_of(gain, other)

    def _multiply(self, name: str, multiplier: float) -> None:
        scaling = self.tensors[name]
        self.tensors[name] = replace(scaling, multiplier=scaling.multiplier * multiplier)

    def _scale_tied_readouts(self) -> None:
        survey = self._survey
        factors = {}
        for name, growth in survey.tensors.items():
            if growth.is_tied:
                scaling = self.tensors[name]
                factor = scaling.multiplier / (scaling.fan_out * self._extrapolated(name, growth.readout_gain))
                if not math.isclose(factor, 1):  # as it is where the model has the factor already
                    factors[name] = factor
        if not factors:
            return
        first = next(iter(factors.values()))
        tied = [name for name, growth in survey.tensors.items() if growth.is_tied]
        if survey.carriers and all(math.isclose(factors.get(name, 1), first) for name in tied):
            for name, power in survey.carriers.items():
                self._multiply(name, first**-power)
            return
        for name, factor in factors.items():
            if not survey.readout_layers.get(name):
                raise self._no_place_for_factor(name)
            self.readouts |= dict.fromkeys(survey.readout_layers[name], factor)

    def _no_place_for_factor(self, name: str) -> SettingError:
        cause = self._survey.failure or "no layer can take it"
        return SettingError(
            "loop.mup",
            f'"{uncompiled_name(name)}" is tied, so its readout needs a factor of base width / width, but {cause}. '
            "Put an nn.LayerNorm just before the readout, or make the readout an nn.Linear that shares the "
            "embedding's weight, or multiply the logits by that factor yourself, or untie it.",
        )
