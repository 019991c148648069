"""All that two small builds of a model show about how it grows. It holds for any width, and is kept between trials."""

import weakref
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import describe, parameters, watch_reads
from latebloom.errors import SettingError
from latebloom.training import rng
from latebloom.training.compiling import plain_attributes
from latebloom.training.mup.attention import attention_note
from latebloom.training.mup.initial_weights import Scheme
from latebloom.training.mup.layouts import known_layouts
from latebloom.training.mup.probes import Example, Probe, require_same_layers
from latebloom.training.mup.tensor_growth import TensorGrowth, growth_of
from latebloom.training.mup.trace import Trace
from latebloom.training.mup.tying import Powers, find_carriers
from latebloom.training.mup.uses import Use, uses_in
from latebloom.training.mup.widths import Widths, shown, widths_in, with_widths
from latebloom.training.task import Task, set_params
from latebloom.training.weights import listed, uncompiled_name


@dataclass
class Survey:
    base_widths: Widths
    other_widths: Widths
    tensors: dict[str, TensorGrowth] = field(default_factory=dict)
    schemes: dict[str, Scheme] = field(default_factory=dict)
    carriers: Powers | None = None  # of the factor on tied readouts, if any can be
    notes: dict[str, str] = field(default_factory=dict)  # by topic


@dataclass(frozen=True)
class _Kept:
    task: weakref.ref[Task]
    read: list[str]  # the parameters that it depends on
    key: str
    survey: Survey


_kept: list[_Kept] = []
_MOST_KEPT = 16


def survey_model(task: Task, params: Mapping[str, Any], settings: LoopSettings, device: torch.device) -> Survey:
    """Call it before the trial's own model is built, so that whatever `model` leaves in the task is the trial's."""
    base_widths: Widths = dict(settings.mup or {})
    described = describe(task.hp)
    widths = widths_in(described, base_widths)
    # A width may be a default of Params, or lie inside one.
    defaults = {
        name: value for name, value in described.items() if any(f"{key}.".startswith(f"{name}.") for key in widths)
    }
    given = defaults | dict(params)
    at_base = with_widths(describe(parameters(task.Params, params)), base_widths)

    def key(read: list[str]) -> str:
        return repr([base_widths, [at_base.get(name) for name in read], plain_attributes(task)])

    for kept in _kept:
        if kept.task() is task and kept.key == key(kept.read):
            return kept.survey
    with rng.fork(device=device), closing(watch_reads(task.Params, map(str, at_base))) as reads:
        try:
            survey = _Surveyor(task, given, settings, device).survey(base_widths, widths)
            read = reads.read()
        finally:
            set_params(task, params, device)
    _kept[:] = [_Kept(weakref.ref(task), read, key(read), survey), *_kept[: _MOST_KEPT - 1]]
    return survey


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(". :")


class _Surveyor:
    def __init__(self, task: Task, params: Mapping[str, Any], settings: LoopSettings, device: torch.device) -> None:
        self._task = task
        self._hp = task.hp
        self._settings = settings
        self._device = device
        self._probe = partial(Probe, task, params, device=device)

    def survey(self, base_widths: Widths, widths: Widths) -> Survey:
        base = self._base(base_widths, 1)
        base.require_widths_kept()
        other = self._other(base, widths)
        survey = Survey(base_widths, other.widths)
        mirrored = self._base(base_widths, -1).parameters
        for name, parameter in base.parameters.items():
            if parameter.is_floating_point() and parameter.numel():
                builds = (parameter, mirrored[name], other.parameters[name])
                survey.schemes[name] = Scheme.of(*(build.detach() for build in builds))
        del mirrored
        try:
            self._task.hp = self._hp
            example = Example.of(self._task, self._settings, self._device)
            traces = [self._trace(probe, example) for probe in (base, other)]
        except Exception as error:
            survey.notes["mup_forward"] = (
                f"loop.mup could not follow a forward pass at {shown(base_widths)} and {shown(other.widths)} "
                f"({_said(error)}). It goes by the types of the layers, and cannot see an attention scale, a factor "
                "that depends on the width, or an embedding that is used as a readout."
            )
            self._read_tensors(survey, base, other, {}, {})
            return survey
        uses = uses_in(traces[0])
        self._read_tensors(survey, base, other, uses, uses_in(traces[1]))
        if note := attention_note(*traces):
            survey.notes["mup_attention"] = note
        if tied := {name: growth.readout for name, growth in survey.tensors.items() if growth.is_tied}:
            readouts = {name: [use for use in uses[name] if use.layout == tied[name]] for name in tied}
            inputs = {name: [use for use in uses[name] if use.layout != tied[name]] for name in tied}
            survey.carriers = find_carriers(base.model, partial(base.run, example), readouts, inputs)
        return survey

    def _base(self, widths: Widths, sign: int) -> Probe:
        try:
            return self._probe(widths, sign=sign)
        except Exception as error:
            raise SettingError(
                "loop.mup",
                f"the model cannot be built at the base, {shown(widths)} ({_said(error)}). Choose a base that suits "
                "the other parameters, or give those their base values in loop.mup too.",
            ) from error

    def _other(self, base: Probe, widths: Widths) -> Probe:
        """Twice the base is cheap, and keeps whatever must divide the width. A model may round that away."""
        shapes = base.shapes()
        doubled = {name: 2 * width for name, width in base.widths.items()}
        halved = {name: max(width // 2, 1) for name, width in base.widths.items()}
        outcome = f"every tensor has the same shape at {shown(doubled)}"
        for tried in (doubled, widths, halved):
            if tried == base.widths:
                continue
            try:
                other = self._probe(tried)
            except Exception as error:
                if tried is doubled:
                    outcome = f"the model cannot be built at {shown(tried)} ({_said(error)})"
                continue
            require_same_layers(shapes, other.shapes(), base.widths, tried)
            if other.shapes() != shapes:
                return other
        raise SettingError(
            "loop.mup",
            f"no tensor is seen to grow from {shown(base.widths)}: {outcome}. Name the parameter that "
            f"{type(self._task).__name__}.model takes its width from.",
        )

    def _trace(self, probe: Probe, example: Example) -> Trace:
        trace = Trace(probe.model.to(self._device))
        probe.run(example, trace)
        return trace

    def _read_tensors(
        self,
        survey: Survey,
        base: Probe,
        other: Probe,
        uses: Mapping[str, list[Use]],
        other_uses: Mapping[str, list[Use]],
    ) -> None:
        layouts, other_layouts = known_layouts(base.model), known_layouts(other.model)
        other_shapes = other.shapes()
        for name, shape in base.shapes().items():
            survey.tensors[name] = growth_of(
                (shape, other_shapes[name]),
                (layouts[name], other_layouts[name]),
                (uses.get(name, []), other_uses.get(name, [])),
            )
        unclear = [
            f'"{uncompiled_name(name)}" (as {growth.role})'
            for name, growth in survey.tensors.items()
            if growth.is_guess
        ]
        if unclear:
            survey.notes["mup_roles"] = (
                f"loop.mup cannot tell which axes are inputs in {listed(unclear)}, and guesses a layout like "
                "nn.Linear's. Check it with `latebloom scale coords`, or use the tensor in a standard layer, or "
                "directly in F.linear, matmul or einsum."
            )
