"""muP for one trial's model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from latebloom.training.mup.factors import Factors
from latebloom.training.mup.initial_weights import refuse_rescaling, rescale
from latebloom.training.mup.layouts import known_layouts
from latebloom.training.mup.probes import require_same_layers, shapes_of
from latebloom.training.mup.readout_hooks import scale_readout
from latebloom.training.mup.survey import Survey
from latebloom.training.mup.widths import widths_in
from latebloom.training.parallel import DistributedContext
from latebloom.training.parallelism.base import Parallelism
from latebloom.training.weights import uncompiled_name


class Mup:
    def __init__(self, survey: Survey, model: nn.Module, params: Mapping[str, Any]) -> None:
        """Before the model is placed."""
        self._survey = survey
        self.base_widths = survey.base_widths
        self.widths = widths_in(params, survey.base_widths)
        shapes = shapes_of(model)
        base_shapes = {name: growth.shapes[0] for name, growth in survey.tensors.items()}
        require_same_layers(base_shapes, shapes, self.base_widths, self.widths)
        self.is_at_base = shapes == base_shapes

        # By the other width, so that a model is refused, and its notes are made, at the base width too.
        other_shapes = {name: growth.shapes[1] for name, growth in survey.tensors.items()}
        other_groups = {name: growth.layouts[1].groups for name, growth in survey.tensors.items()}
        at_other = Factors(survey, survey.other_widths, other_shapes, other_groups)
        for name, parameter in model.named_parameters():
            if scheme := survey.schemes.get(name):
                refuse_rescaling(uncompiled_name(name), not parameter.requires_grad, scheme, at_other.tensors[name])

        layouts = known_layouts(model)
        groups = {name: max((layout.groups for layout in layouts[name]), default=1) for name in shapes}
        self._factors = Factors(survey, self.base_widths if self.is_at_base else self.widths, shapes, groups)
        for path, factor in self._factors.readouts.items():
            scale_readout(model.get_submodule(path), factor)

        self.tensors = {uncompiled_name(name): scaling for name, scaling in self._factors.tensors.items()}
        """Each parameter's role and factors, by name."""
        self.notes = dict(survey.notes)
        """By topic: what could not be seen or set."""
        if at_other.readouts:
            self.notes["mup_hook"] = (
                f'No layer can take muP\'s factor on the tied readout "{uncompiled_name(min(at_other.readouts))}", so '
                "away from the base width a hook applies it in training. lb.fit, load_model and the export give a "
                "model with that readout untied and no hook, whose weights do not load into a new, tied model. "
                "With an nn.LayerNorm just before the readout, they would."
            )

    def initialize(self, model: nn.Module, parallelism: Parallelism, context: DistributedContext) -> None:
        """Call it on every rank, once the model has been placed."""
        if self.is_at_base:
            return

        def pooled(numbers: Sequence[float]) -> Sequence[float]:
            return context.sum(numbers) if context.is_sharded else numbers

        for name, parameter in model.named_parameters():
            if parameter.requires_grad and (scheme := self._survey.schemes.get(name)):
                values = parallelism.own_part(parameter.detach())
                rescale(values, scheme, self._factors.tensors[name], self._factors.growths(name), pooled)
