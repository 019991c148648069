"""All that small builds of a model show about how it grows. It holds for any width."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.errors import SettingError
from latebloom.training.mup.attention import attention_note, has_growing_heads
from latebloom.training.mup.initial_weights import Scheme
from latebloom.training.mup.layouts import known_layouts
from latebloom.training.mup.probes import Example, Probe, require_same_layers
from latebloom.training.mup.tensor_growth import Pair, TensorGrowth, growth_of
from latebloom.training.mup.trace import Trace
from latebloom.training.mup.tying import Powers, find_carriers, readout_layers
from latebloom.training.mup.uses import Use, uses_in
from latebloom.training.mup.widths import Widths, outgrowing, shown
from latebloom.training.task import Task
from latebloom.training.weights import listed, uncompiled_name

Uses = Mapping[str, list[Use]]  # by parameter


@dataclass
class Survey:
    base_widths: Widths
    other_widths: Widths
    schemes: dict[str, Scheme]
    tensors: dict[str, TensorGrowth] = field(default_factory=dict)
    carriers: Powers | None = None  # of the factor on tied readouts, if any tensors can be
    readout_layers: dict[str, list[str]] = field(default_factory=dict)  # by tied matrix
    failure: str | None = None  # of the forward pass
    notes: dict[str, str] = field(default_factory=dict)  # by topic


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(". :")


class Surveyor:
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
        survey = Survey(base_widths, other.widths, _schemes(base, self._base(base_widths, -1), other))
        try:
            self._task.hp = self._hp
            example = Example.of(self._task, self._settings, self._device)
            traces = base.trace(example), other.trace(example)
            uses = uses_in(traces[0]), uses_in(traces[1])
        except Exception as error:
            survey.failure = f"a forward pass at {shown(base_widths)} or {shown(other.widths)} failed ({_said(error)})"
            survey.notes["mup_forward"] = (
                f"loop.mup goes by the types of the layers alone, as {survey.failure}. So it cannot see an attention "
                "scale, a factor that depends on the width, or an embedding that is used as a readout."
            )
            _read_tensors(survey, (base, other), ({}, {}))
            return survey
        _read_tensors(survey, (base, other), uses)
        _note_other_factors(survey, traces, uses)
        _read_ties(survey, base, example, traces[0], uses[0])
        note = attention_note(*traces)
        if not note and (leading := outgrowing(base_widths, widths)):  # as when the heads stay as they are at the base
            with suppress(Exception):
                uneven = self._probe(base_widths | {name: 2 * base_widths[name] for name in leading})
                note = attention_note(traces[0], uneven.trace(example))
        if note:
            survey.notes["mup_attention"] = note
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
        quadrupled = {name: 4 * width for name, width in base.widths.items()}
        outcome = f"every tensor has the same shape at {shown(doubled)}"
        for tried in (doubled, quadrupled, halved, widths):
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


def _schemes(base: Probe, mirrored: Probe, other: Probe) -> dict[str, Scheme]:
    return {
        name: Scheme.of(parameter, mirrored.parameters[name], other.parameters[name])
        for name, parameter in base.parameters.items()
        if parameter.numel() and (parameter.is_floating_point() or parameter.is_complex())
    }


def _read_tensors(survey: Survey, probes: Pair[Probe], uses: Pair[Uses]) -> None:
    layouts, other_layouts = (known_layouts(probe.model) for probe in probes)
    shapes, other_shapes = (probe.shapes() for probe in probes)
    for name, shape in shapes.items():
        survey.tensors[name] = growth_of(
            (shape, other_shapes[name]),
            (layouts[name], other_layouts[name]),
            (uses[0].get(name, []), uses[1].get(name, [])),
        )
    guessed = [f'"{uncompiled_name(name)}" (as {each.role})' for name, each in survey.tensors.items() if each.is_guess]
    if guessed:
        survey.notes["mup_roles"] = (
            f"loop.mup cannot tell the role of {listed(guessed)}, and guesses that it is laid out like the weight of "
            "an nn.Linear. Check it with `latebloom scale coords`, or use the tensor in a standard layer, or "
            "directly in F.linear, matmul or einsum."
        )


def _note_other_factors(survey: Survey, traces: Pair[Trace], uses: Pair[Uses]) -> None:
    unexplained = []
    for name, growth in survey.tensors.items():
        pairs = zip(uses[0][name], uses[1][name], strict=False)
        gains = [other.gain_after / use.gain_after for use, other in pairs if use.layout]
        is_allowed_for = growth.role != "hidden" and not growth.gain == growth.readout_gain == 1
        if not is_allowed_for and not all(math.isclose(gain, 1, rel_tol=1e-3) for gain in gains):
            unexplained.append(f'"{uncompiled_name(name)}"')
    if unexplained and not has_growing_heads(*traces):  # There it is likely to be the attention scale.
        survey.notes["mup_factors"] = (
            f"The model multiplies what comes of {listed(unexplained)} by a number that depends "
            "on the width, which loop.mup does not allow for. Use the number that it has at the base width."
        )


def _read_ties(survey: Survey, base: Probe, example: Example, trace: Trace, uses: Uses) -> None:
    tied = {name: growth.readout for name, growth in survey.tensors.items() if growth.is_tied}
    readouts = {name: [use for use in uses[name] if use.layout == tied[name]] for name in tied}
    inputs = {name: [use for use in uses[name] if use.layout != tied[name]] for name in tied}
    if tied and all(readouts.values()):
        survey.carriers = find_carriers(base.model, partial(base.run, example), readouts, inputs)
    survey.readout_layers = {name: readout_layers(base.model, trace, name, readouts[name]) for name in tied}
