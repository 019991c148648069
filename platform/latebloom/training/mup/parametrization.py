"""muP for one trial's model: each tensor's factors at its width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from latebloom.errors import SettingError
from latebloom.training.mup.initial_weights import power_of, rescale
from latebloom.training.mup.layouts import known_layouts
from latebloom.training.mup.probes import require_same_layers, shapes_of
from latebloom.training.mup.rules import TensorScaling, role_of
from latebloom.training.mup.survey import Survey
from latebloom.training.mup.widths import widths_in
from latebloom.training.parallel import DistributedContext
from latebloom.training.parallelism.base import Parallelism
from latebloom.training.weights import uncompiled_name


class Mup:
    """`tensors` has each parameter's role and factors, by name. `notes` says, by topic, what could not be seen."""

    def __init__(self, survey: Survey, model: nn.Module, params: Mapping[str, Any]) -> None:
        self.base_widths = survey.base_widths
        self.widths = widths_in(params, survey.base_widths)
        self.notes = dict(survey.notes)
        self._survey = survey
        shapes = shapes_of(model)
        base_shapes = {name: growth.shapes[0] for name, growth in survey.tensors.items()}
        require_same_layers(base_shapes, shapes, self.base_widths, self.widths)
        self.is_at_base = shapes == base_shapes
        self._scalings: dict[str, TensorScaling] = {}
        layouts = known_layouts(model)
        for name, growth in survey.tensors.items():
            fan_in, fan_out = growth.fans(shapes[name], max((layout.groups for layout in layouts[name]), default=1))
            other_in, other_out = growth.other_fans
            role = growth.role
            if (fan_in != 1 and other_in == 1) or (fan_out != 1 and other_out == 1):  # The model rounds this size.
                role = role_of(fan_in != 1 or other_in != 1, fan_out != 1 or other_out != 1, len(shapes[name]) > 1)
            self._scalings[name] = TensorScaling(role, fan_in, fan_out)
        for name, growth in survey.tensors.items():
            self._multiply(name, self._extrapolated(name, growth.gain))
        self._scale_tied_readouts()
        self.tensors = {uncompiled_name(name): scaling for name, scaling in self._scalings.items()}

    def _growths(self, name: str) -> list[tuple[float, float]]:
        """Sizes that a tensor's numbers may follow, the likeliest first: each at the other width and at this one."""
        survey = self._survey
        layer, _, own_name = name.rpartition(".")
        weight = f"{layer}.{own_name.replace('bias', 'weight')}".removeprefix(".")
        weight = weight if weight in survey.tensors else name
        scaling = self._scalings[weight]
        fans = zip(survey.tensors[weight].other_fans, (scaling.fan_in, scaling.fan_out), strict=True)
        widths = [(survey.other_widths[key] / base, self.widths[key] / base) for key, base in self.base_widths.items()]
        return [(other, own) for other, own in (*fans, *widths) if other != 1]

    def _extrapolated(self, name: str, gain: float) -> float:
        other, own = self._growths(name)[0]
        return own ** power_of(gain, other)

    def _multiply(self, name: str, multiplier: float) -> None:
        scaling = self._scalings[name]
        self._scalings[name] = replace(scaling, multiplier=scaling.multiplier * multiplier)

    def _scale_tied_readouts(self) -> None:
        factors = {}
        for name, growth in self._survey.tensors.items():
            # What it lacks at the other width tells, even at the base, whether the model has seen to this by itself.
            if growth.is_tied and power_of(growth.gain / growth.readout_gain, growth.other_fans[1]) != 1:
                scaling = self._scalings[name]
                factors[name] = scaling.multiplier / (scaling.fan_out * self._extrapolated(name, growth.readout_gain))
        if not factors:
            return
        name, factor = next(iter(factors.items()))
        carriers = self._survey.carriers
        if carriers is None or not all(math.isclose(other, factor) for other in factors.values()):
            raise SettingError(
                "loop.mup",
                f'"{uncompiled_name(name)}" is tied, so its readout needs a factor of 1/width, and no other layer can '
                "take that. Put a norm with a gain, such as nn.LayerNorm, just before the readout; or multiply the "
                "logits by base width / width yourself; or untie it.",
            )
        for carrier, power in carriers.items():
            self._multiply(carrier, factor**-power)

    def initialize(self, model: nn.Module, parallelism: Parallelism, context: DistributedContext) -> None:
        """Call it on every rank, once the model has been placed."""
        if self.is_at_base:
            return

        def pooled(numbers: Sequence[float]) -> Sequence[float]:
            return context.sum(numbers) if context.is_sharded else numbers

        for name, parameter in model.named_parameters():
            if scheme := self._survey.schemes.get(name):
                own = parallelism.own_part(parameter.detach())
                is_frozen = not parameter.requires_grad
                rescale(
                    uncompiled_name(name), own, is_frozen, scheme, self._scalings[name], self._growths(name), pooled
                )
